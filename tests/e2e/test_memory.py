import json

import pytest

from .cases import (
    assert_completes,
    assert_held_for_memory,
    finish_jobs,
    make_cases,
    parametrize_job,
    parametrize_jobs,
    start_jobs,
)

pytestmark = pytest.mark.quick_on("trixie")
CONFIG = """
SLOTGUARD_IO_READ_IOPS = TARGET.ReadIops ?: undefined
SLOTGUARD_SWAP_LIMIT_MB = TARGET.SwapMb ?: 0
"""

DAEMONISE = """
    def start_detached():
        os.setsid()
        code = "import time; buffer = b'x' * (300 << 20); time.sleep(600)"
        fork_child(lambda: os.execve(sys.executable, ["python3", "-IS", "-c", code], {}))
    os.waitpid(fork_child(start_detached), 0)
    sleep_until_held()
"""


@parametrize_jobs(
    make_cases("at-start", "allocate_memory(400); sleep_until_held()"),
    make_cases("after-limits", "wait_for_limits(); allocate_memory(400); sleep_until_held()"),
    make_cases(
        "populate",
        "wait_for_limits(); allocate_memory(400, mmap.MAP_PRIVATE | mmap.MAP_POPULATE); "
        "sleep_until_held()",
    ),
    make_cases("shm", "wait_for_limits(); write_file('/dev/shm/excess', 400); sleep_until_held()"),
    make_cases(
        "child",
        "fork_child(lambda: (allocate_memory(400), sleep_until_held())); sleep_until_held()",
    ),
    make_cases("daemonised", DAEMONISE),
)
def test_job_over_memory_limit_is_held_on_node_with_swap(job):
    outcome = assert_held_for_memory(job)
    if job.cgroup_mode == "own":
        assert outcome.code == (21, 102)
        assert "Set request_memory = " in outcome.reason


@parametrize_jobs(
    make_cases(
        "page-cache",
        """
        wait_for_limits()
        fd = write_file("data", 640)
        os.lseek(fd, 0, 0)
        while os.read(fd, MIB):
            pass
        """,
        request_disk="1G",
    ),
    make_cases(
        "slab",
        """
        wait_for_limits()
        allocate_memory(90)
        for index in range(100_000):
            os.access(f"/var/lib/jobs/{os.getpid()}-{index:0200}", os.F_OK)
        """,
    ),
    make_cases(
        "forks",
        """
        allocate_memory(77)
        for child in [fork_child(wait_for_disk_scan) for _ in range(4)]:
            os.waitpid(child, 0)
        wait_for_limits()
        """,
    ),
)
def test_shared_or_reclaimable_memory_causes_no_violation(job):
    assert_completes(job)


@parametrize_job(
    """
    root = get_limits_cgroup()
    def write_control(path, text):
        with open(f"{root}/{path}", "w") as file:
            file.write(text)
    os.mkdir(f"{root}/pilot")
    os.mkdir(f"{root}/payload")
    write_control("pilot/cgroup.procs", "0")
    write_control("cgroup.subtree_control", "+memory")
    write_control("payload/memory.max", str(256 * MIB * 95 // 100))
    write_control("payload/memory.swap.max", "0")
    write_control("payload/memory.oom.group", "1")
    payload = fork_child(lambda: (write_control("payload/cgroup.procs", "0"), allocate_memory(400)))
    print_line("payload wait status", os.waitpid(payload, 0)[1])
    time.sleep(5)
    print_line("pilot alive")
    wait_for_trigger()
    """,
    cgroup_modes=["condor"],
    request_memory="256M",
)
def test_oom_kill_at_pilot_sub_cgroup_limit_is_not_violation(job):
    # HTCondor 23.9 attributes the payload's OOM kill to the pilot, and requeues the job on exit.
    job.wait_for_output("pilot alive")
    assert "payload wait status 9" in job.read_output()
    assert job.read_journal("confined")
    assert not job.read_journal("exceeded")
    (status,) = json.loads(job.pool.run_script(f"slotguard explain --json {job.id}"))["jobs"]
    usage = {entry["path"]: entry["usage"] for entry in status["sub_cgroups"]}
    assert usage["pilot"]["memory"] > usage["payload"]["memory"]
    assert usage["payload"]["cpu_time"] > 0


@parametrize_job(
    """
    wait_for_limits()
    print_line(read_cgroup_file("memory.max"))
    """,
    request_memory="2T",
)
def test_memory_limit_of_2_tib_is_exact(job):
    assert_completes(job)
    assert job.read_output().split() == [str(2 << 40)]


@parametrize_job(
    """
    wait_for_limits()
    if not os.path.exists("checkpoint"):
        open("checkpoint", "w").close()
        sys.exit(85)
    print_line("restarted")
    allocate_memory(400)
    sleep_until_held()
    """,
    checkpoint_exit_code=85,
    transfer_checkpoint_files="checkpoint",
)
def test_limits_are_reapplied_after_checkpoint_restart(job):
    assert_held_for_memory(job)
    assert "restarted" in job.read_output()


SLOW_DISK = {"ReadIops": 50}


@parametrize_job(
    """
    wait_for_limits()
    pages = allocate_memory(137)
    for pass_index in range(10**9):
        for offset in range(0, len(pages), mmap.PAGESIZE):
            pages[offset] = 1
        if pass_index == 3:  # `memory.pressure` counts only waits for the working set.
            print_line("ready", get_limits_cgroup())
    """,
    SwapMb=16,
    marks=[pytest.mark.soak],
)
def test_job_that_thrashes_in_all_of_its_swap_is_held(job):
    job.wait_for_output()
    slow_swap = "$(cat /sys/block/vdd/dev) riops=50"
    job.pool.try_script(f"echo {slow_swap} > {job.read_output().split()[1]}/io.max")
    assert "stalled at its memory limit of 128" in assert_held_for_memory(job).reason


@parametrize_job(
    """
    wait_for_limits()
    fd = write_file("data", 30)
    os.fsync(fd)
    while int(read_cgroup_file("memory.stat").split()[1]) < 123 * MIB:
        allocate_memory(1)
    deadline = time.monotonic() + 25
    while time.monotonic() < deadline:
        if not os.read(fd, 1 << 16):
            os.lseek(fd, 0, 0)
    """,
    **SLOW_DISK,
)
def test_job_rereading_file_near_memory_limit_is_not_held(job):
    assert_completes(job)


READ_RANDOMLY = """
    import random
    wait_for_limits()
    os.fsync(fd := write_file("data", {size_mib}))
    pages = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
    pages.madvise(mmap.{advice})
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    while int(read_cgroup_file("memory.stat").split()[1]) < 124 * MIB:
        allocate_memory(1)
    deadline = time.monotonic() + 35
    while time.monotonic() < deadline:
        pages[random.randrange(len(pages))]
"""


@parametrize_jobs(
    *(
        make_cases(
            f"{advice}-{size_mib}",
            READ_RANDOMLY.format(advice=advice, size_mib=size_mib),
            marks=[pytest.mark.soak] * (size_mib == 6 or advice == "MADV_NORMAL"),
            request_disk="200M",
            **SLOW_DISK,
        )
        for advice in ("MADV_RANDOM", "MADV_NORMAL")
        for size_mib in (6, 100)
    )
)
def test_job_reading_mapped_file_randomly_near_memory_limit_is_not_held(job):
    assert_completes(job)


@pytest.mark.soak
@pytest.mark.on("forky")  # Its systemd has huge pages charged to cgroups.
def test_huge_pages_count_as_memory(pool):
    pool.run_script("echo 100 > /proc/sys/vm/nr_hugepages")
    code = """
        wait_for_limits()
        for _ in range(70):
            allocate_memory(2, mmap.MAP_PRIVATE | 0x40000)  # MAP_HUGETLB
        sleep_until_held()
    """
    try:
        assert "went over" in assert_held_for_memory(pool.submit_job(code, "own")).reason
    finally:
        pool.run_script("echo 0 > /proc/sys/vm/nr_hugepages")


@pytest.mark.soak
def test_global_oom_kill_is_not_violation_and_next_job_gets_own_limit(pool):
    pool.remove_all_jobs()
    code = """
        wait_for_limits()
        print_line("ready", os.getpid(), read_cgroup_file("memory.max"))
        wait_for_trigger()
    """
    killed_jobs = start_jobs(pool, code, request_memory="1G")
    for job in killed_jobs:
        pid = job.read_output().split()[1]
        pool.run_script(f"echo 1000 > /proc/{pid}/oom_score_adj; echo f > /proc/sysrq-trigger")
        job.wait_for_journal_event("finished")
        pool.try_script(f"condor_rm {job.id}")
        assert not job.read_journal("exceeded")
    assert int(pool.run_script("dmesg | grep -c 'Out of memory: Killed process'")) >= 2
    pool.remove_all_jobs()
    next_jobs = start_jobs(pool, code, request_memory="4G")
    assert [job.read_output().split()[2] for job in next_jobs] == [str(4 << 30)] * 2
    finish_jobs(*next_jobs)
