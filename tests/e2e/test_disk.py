"""Disk limits. The slot has 40 MiB of disk, unless a case sets `request_disk`."""

from pathlib import Path

import pytest

from tests.node import disk_usage_check

from .cases import (
    EXCEED_DISK,
    assert_completes,
    assert_held,
    finish_jobs,
    make_cases,
    parametrize_job,
    parametrize_jobs,
    start_jobs,
)

pytestmark = pytest.mark.on("forky")
CONFIG = "SLOTGUARD_FILE_LIMIT = TARGET.TestFileLimit ?: undefined"

FALLOCATE = """
    import ctypes
    sizes = ctypes.c_long(0), ctypes.c_long(100 * MIB)
    assert not ctypes.CDLL(None).fallocate(write_file("excess", 0), {flags}, *sizes)
    sleep_until_held()
"""
WRITE_BY_MMAP = """
    fd = write_file("excess", 0)
    os.ftruncate(fd, 100 * MIB)
    pages = mmap.mmap(fd, 100 * MIB)
    os.close(fd)
    time.sleep(2)
    for offset in range(0, 100 * MIB, mmap.PAGESIZE):
        pages[offset] = 1
    sleep_until_held()
"""
DEEP_TREE = """
    for _ in range(100):
        os.mkdir("d" * 100)
        os.chdir("d" * 100)
    os.close(write_file("excess", 100))
    sleep_until_held()
"""
COMMON_INPUT_OPTIONS = {
    "setup_script": "fallocate -l 100M common",
    "request_disk": "140M",  # The job's slot gets 40 MiB of this.
    "CommonInputFiles": '"common"',
}
REPLACE_COMMON_INPUT = (
    "wait_for_disk_scan(); os.unlink('common'); write_file('excess', 100); sleep_until_held()"
)
UNREADABLE_DIRECTORIES = """
    for name in ("a", "b"):
        os.mkdir(name)
        os.close(write_file(os.fsencode(name) + b"/\\xff\\n", 30))
        os.chmod(name, 0)
    sleep_until_held()
"""


@parametrize_jobs(
    make_cases(
        "deleted",
        "write_file('excess', 0); os.unlink('excess'); write_file('/proc/self/fd/3', 100); "
        "sleep_until_held()",
    ),
    make_cases("fallocate", FALLOCATE.format(flags=0)),
    make_cases("fallocate-keep-size", FALLOCATE.format(flags=1)),
    make_cases("mmap", WRITE_BY_MMAP),
    make_cases("tmp", "write_file('/tmp/excess', 100); sleep_until_held()"),
    make_cases(
        "input", "sleep_until_held()", setup_script="fallocate -l 50M in", transfer_input_files="in"
    ),
    make_cases("tiny-files", "create_files(3000); sleep_until_held()", request_disk="4M"),
    make_cases("unreadable", UNREADABLE_DIRECTORIES),
    make_cases("deep-tree", DEEP_TREE),
    make_cases("replaced-common-input", REPLACE_COMMON_INPUT, ["condor"], **COMMON_INPUT_OPTIONS),
)
def test_job_over_disk_limit_is_held(job):
    assert "over its disk limit" in assert_held(job, 104)


# The second input is a FIFO, so the transfer never ends.
@parametrize_job(
    "sleep_until_held()",
    cgroup_modes=["own"],
    setup_script="fallocate -l 50M first; mkfifo second",
    transfer_input_files="first,second",
    JobPid=1,
)
def test_submitted_job_pid_does_not_exempt_oversize_input(job):
    assert job.wait_for_journal_event("exceeded")["action"] == "hold"
    job.pool.run_script(f"condor_rm {job.id}; : 3<> {job.directory}/second")


SPARSE_FILE_AND_LINKS = """
    os.close(write_file("data", 30))
    for index in range(20):
        os.mkdir(f"d{index}")
        os.link("data", f"d{index}/link")
    write_file("sparse", 0)
    os.truncate("sparse", 5 << 30)
    os.symlink("/usr", "outside")
    os.symlink("loop", "loop")
    wait_for_disk_scan()
"""
RENAME_CHURN = """
    wait_for_limits()
    os.makedirs("a/b")
    os.mkdir("z")
    os.close(write_file("a/b/persistent", 24))
    deadline = time.monotonic() + 8
    while time.monotonic() < deadline:
        os.close(write_file("a/temporary", 12))
        os.rename("a/temporary", "z/temporary")
        os.rename("a/b", "z/b")
        os.unlink("z/temporary")
        os.rename("z/b", "a/b")
"""
GLIDEIN = """
    os.makedirs(inner := f"execute/dir_{os.getppid()}")
    for ad in (".job.ad", ".machine.ad"):
        with open(f"{inner}/{ad}", "w") as file:
            file.write("Disk = 1\\nMemory = 1\\nClusterId = 1\\n")
    wait_for_disk_scan()
"""


@parametrize_jobs(
    make_cases("sparse-and-links", SPARSE_FILE_AND_LINKS),
    # XFS doubles its speculative preallocation each time, so this file occupies 127 MiB.
    make_cases("appending", "write_file('log', 65); wait_for_disk_scan()", request_disk="82M"),
    make_cases("churn", RENAME_CHURN),
    make_cases("glidein", GLIDEIN),
    make_cases(
        "common-input",
        "assert os.stat('common').st_nlink > 1; wait_for_disk_scan()",
        ["own"],
        **COMMON_INPUT_OPTIONS,
    ),
    make_cases(
        "no-request",
        "write_file('data', 100); wait_for_disk_scan()",
        ["own"],
        "trixie",
        request_disk=None,
    ),
)
def test_job_within_disk_limit_completes(job):
    assert_completes(job)
    assert len(job.read_journal("confined")) == 1


@parametrize_job("create_files(2000, size_bytes=0); sleep_until_held()", TestFileLimit=500)
def test_job_over_file_limit_is_held(job):
    assert "limit of 500 files" in assert_held(job, 104)
    assert job.wait_for_journal_event("exceeded")["resource"] == "files"


@pytest.mark.parametrize("scratch", ["/xfs", pytest.param("/ext4", marks=pytest.mark.soak)])
def test_measured_disk_usage_matches_ground_truth(pool, scratch):
    script = f"PYTHONPATH=/usr/share/slotguard python3 - {scratch} 4"
    assert "disk usage matches ground truth" in pool.run_script(
        script, stdin=Path(disk_usage_check.__file__).read_bytes()
    )


@pytest.mark.soak
def test_orphan_sandbox_is_logged_and_no_job_is_held(pool):
    (job, _) = jobs = start_jobs(pool)
    names = ["dir_999999", f"dir_{pool.run_script('pgrep -n condor_starter').strip()}"]
    for name in names:
        pool.run_script(f"cd /ext4/{'condor' if job.scratch == 'xfs' else 'own'}; mkdir {name}")
    for name in names:
        assert pool.wait_for_line("journalctl -f -n all SLOTGUARD_EVENT=orphan", name)
    finish_jobs(*jobs)
    pool.run_script("rmdir /ext4/*/dir_999999 /ext4/*/" + names[1] + " || true")


@pytest.mark.soak
def test_violation_after_exit_is_only_logged_and_output_is_transferred(pool):
    with pool.daemon_stopped():
        job = pool.submit_job(
            "write_file('result', 100); wait_for_trigger()", transfer_output_files="result"
        )
        # The output transfer blocks until the test reads from this FIFO.
        pool.run_script(f"cd {job.directory}; rm -f result; mkfifo result", user="alice")
        job.send_trigger()
        assert pool.wait_for_line(
            f"tail -n +1 -F {job.directory}/log", "Started transferring output"
        )
    assert job.wait_for_journal_event("exceeded")["action"] == "none"
    assert pool.run_script(f"wc -c < {job.directory}/result").strip() == str(100 << 20)
    assert job.wait_for_outcome().state == "exit 0"


def test_unbounded_writer_is_held_before_disk_fills_and_compliant_job_completes(pool):
    pool.remove_all_jobs()
    pool.run_script(
        "mkfs.ext4 -qF -m0 /dev/vde 400M; mount /dev/vde /ext4/own; chown condor /ext4/own"
    )
    try:
        rewrite_code = """
            print_line("ready")
            while not os.path.exists(os.environ["TEST_DIRECTORY"] + "/go"):
                os.close(write_file("data", 10))
                os.unlink("data")
                time.sleep(0.2)
        """
        compliant_job = pool.submit_job(rewrite_code, "own", "ext4")
        compliant_job.wait_for_output("ready")
        violating_job = pool.submit_job(
            "wait_for_limits(); write_file('excess', 1000)", "own", "ext4"
        )
        assert_held(violating_job, 104)
        assert not pool.read_journal("disk_shortage")

        pool.run_script(
            "fallocate -l $(($(df --output=avail /ext4/own | tail -1) - 16000))K /ext4/own/x"
        )
        assert pool.wait_for_line(
            "journalctl -f -n all SLOTGUARD_EVENT=disk_shortage", compliant_job.id
        )
        finish_jobs(compliant_job)
        assert len(pool.read_journal("disk_shortage")) == 1
    finally:
        pool.remove_all_jobs()
        pool.run_script("umount -l /ext4/own")


@pytest.mark.soak
def test_sandbox_on_tmpfs_is_measured(pool):
    pool.run_script("mount -t tmpfs -o uid=condor,mode=755 none /xfs/own")
    try:
        assert_held(pool.submit_job(EXCEED_DISK, "own", "xfs", request_memory="512M"), 104)
    finally:
        pool.remove_all_jobs()
        pool.run_script("umount -l /xfs/own")
