"""The recipes of docs/recipes.md."""

import pytest

from tests.node.guest import wait_until
from tests.node.pool import EVICTED, HELD, SUSPENDED

from .cases import (
    EXCEED_DISK,
    EXCEED_MEMORY,
    assert_completes,
    assert_held,
    assert_held_for_memory,
    make_cases,
    parametrize_job,
    parametrize_jobs,
)

pytestmark = pytest.mark.quick_on("trixie")
CONFIG = """
    SLOTGUARD_CPU_TIME_LIMIT = ifThenElse(TARGET.JobPrio == -10, 3, undefined)
    SLOTGUARD_WALL_TIME_LIMIT = TARGET.MaxRuntime ?: undefined
    SLOTGUARD_CPU_LIMIT = TARGET.Cores ?: undefined
    SLOTGUARD_PROCESS_LIMIT = 50 * Cpus
    SLOTGUARD_MEMORY_LIMIT_MB = ifThenElse(TARGET.AboveSlot =?= true, Memory + 1, RequestMemory)
    SLOTGUARD_DISK_LIMIT_KB = 1.2 * RequestDisk
    SLOTGUARD_ACTION @=end
        ifThenElse(Owner == "bob", "log",
        ifThenElse(AcctGroup =?= "backfill" && SlotguardResource == "memory", "evict", "hold"))
    @end
"""
SAVE_ON_SIGTERM = """
    def save_state(*_):
        time.sleep(5)
        open(os.environ["TEST_DIRECTORY"] + "/saved", "w").close()
    signal.signal(signal.SIGTERM, save_state)
    wait_for_limits()
    {work}
    time.sleep(600)
"""
CONSUME_CPU_IN_CHILDREN = "[os.waitpid(fork_child(lambda: consume_cpu(0.5)), 0) for _ in range(8)]"


@parametrize_jobs(
    make_cases("cpu", SAVE_ON_SIGTERM.format(work=CONSUME_CPU_IN_CHILDREN), priority=-10),
    make_cases("wall", SAVE_ON_SIGTERM.format(work=""), MaxRuntime='"3"'),
)
def test_job_over_time_limit_is_held_and_can_handle_sigterm(job):
    assert "used up its 3 s of" in assert_held(job, 103)
    job.wait_for_journal_event("finished")
    job.pool.run_script(f"test -e {job.directory}/saved")


@pytest.mark.soak
def test_job_not_killed_by_startd_after_grace_period_is_evicted(pool):
    with pool.override_config("KILL = false", "zzz-test.conf"):
        job = pool.submit_job("ignore_sigterm(); time.sleep(3600)", MaxRuntime=3)
        assert_held(job, 103)
        job.wait_for_journal_event("finished")


@parametrize_job(
    """
    wait_for_limits()
    start_time = time.monotonic()
    consume_cpu(1)
    print_line(1 / (time.monotonic() - start_time), read_cgroup_file("cpu.max"))
    """,
    Cores=0.1,
)
def test_cpu_limit_throttles_job(job):
    assert_completes(job)
    cpu_ratio, *cpu_max = job.read_output().split()
    assert cpu_max == ["10000", "100000"]
    assert float(cpu_ratio) < 0.12


@parametrize_job(
    """
    wait_for_limits()
    while True:
        try:
            fork_child(sleep_until_held)
        except BlockingIOError:
            time.sleep(1)
    """
)
def test_job_over_process_limit_is_held(job):
    assert "limit of 50 processes and threads. Most common: python3" in assert_held(job, 101)


@parametrize_job(
    """
    wait_for_limits()
    try:
        while True:
            fork_child(sleep_until_held)
    except BlockingIOError:
        os._exit(1)
    """
)
def test_job_that_exits_at_first_refused_fork_is_held(job):
    assert_held(job, 101)
    assert [entry["action"] for entry in job.read_journal("exceeded")] == ["hold"]


@parametrize_job(
    """
    wait_for_limits()
    os.mkdir(leaf := f"{get_limits_cgroup()}/leaf")
    os.write(os.open(f"{leaf}/cgroup.procs", os.O_WRONLY), b"0")
    os.write(os.open(f"{leaf}/../cgroup.subtree_control", os.O_WRONLY), b"+pids")
    for _ in range(60):
        fork_child(sleep_until_held)
    sleep_until_held()
    """,
    cgroup_modes=["condor"],
    marks=[pytest.mark.soak],
)
def test_processes_in_sub_cgroup_with_pids_controller_count(job):
    assert_held(job, 101)


@parametrize_jobs(
    make_cases("docker", "sleep_until_held()", ["own"], WantDocker="TARGET.Memory > 0"),
    make_cases(
        "vm",
        "sleep_until_held()",
        ["own"],
        JobUniverse="ifThenElse(isUndefined(TARGET.Memory), 5, 13)",
    ),
)
def test_job_that_claims_external_runtime_gets_all_limits(job):
    message = job.wait_for_journal_event("confined")["message"]
    assert "memory 128 MiB, swap 0 B, disk 48 MiB, processes 50" in message
    job.pool.run_script(f"condor_rm {job.id}")


@parametrize_jobs(
    make_cases("failing-group", EXCEED_DISK, ["own"], AcctGroup='regexp("a", "b")'),
    make_cases("zero-request", EXCEED_DISK, ["condor"], request_disk=0),
)
def test_invalid_attribute_does_not_remove_disk_limit(job):
    assert_held(job, 104)


@parametrize_jobs(
    make_cases("request", EXCEED_MEMORY, request_memory="100M"),
    make_cases("above-the-slot", EXCEED_MEMORY, ["condor"], AboveSlot="true"),
)
def test_held_job_memory_usage_is_at_least_its_limit(job):
    limit = 129 if job.query_attribute("AboveSlot") == "true" else 100
    assert_held_for_memory(job, limit)
    job.wait_for_journal_event("finished")
    assert int(job.query_attribute("MemoryUsage")) >= limit


EXCEED_MEMORY_AND_DISK = """
    allocate_memory(200)
    write_file("excess", 100)
    wait_for_trigger()
    print_line(*map(read_cgroup_file, ("memory.high", "memory.swap.max", "pids.max")))
"""


@parametrize_jobs(
    make_cases("", EXCEED_MEMORY_AND_DISK, ["own"], user="bob"),
    # Later releases of HTCondor would hold it themselves.
    make_cases("", EXCEED_MEMORY_AND_DISK, ["condor"], "trixie", user="bob"),
)
def test_dry_run_applies_no_limits_and_logs_each_violation_once(job):
    wait_until(lambda: len(job.read_journal("exceeded")) > 1, "both violations", interval_seconds=1)
    job.send_trigger()
    assert job.wait_for_outcome().state == "exit 0"
    assert job.read_output().split() == ["max"] * 3
    entries = [(entry["resource"], entry["action"]) for entry in job.read_journal("exceeded")]
    assert sorted(entries) == [("disk", "log"), ("memory", "log")]


@parametrize_jobs(
    make_cases(
        "memory", EXCEED_MEMORY, accounting_group="backfill", periodic_remove="NumJobStarts > 1"
    ),
)
def test_evict_action_requeues_job(job):
    assert job.wait_for_journal_event("exceeded")["action"] == "evict"
    assert job.wait_for_event(EVICTED, HELD)[0] == EVICTED
    job.pool.try_script(f"condor_rm {job.id}")
    assert not job.read_events(HELD)


@pytest.mark.soak
def test_wall_time_excludes_suspension(pool):
    job = pool.submit_job("sleep_until_held()", MaxRuntime=10)
    job.wait_for_output("ready")
    pool.run_script(f"condor_suspend {job.id}")
    job.wait_for_event(SUSPENDED)
    reference_job = pool.submit_job("sleep_until_held()", MaxRuntime=10)
    reference_job.wait_for_journal_event("exceeded")
    assert not job.read_journal("exceeded")
    pool.run_script(f"condor_continue {job.id}")
    assert_held(job, 103)


@parametrize_job(
    """
    script = 'trap "exit 85" TERM; sleep 600 & wait'
    os.execv("/bin/sh", ["sh", "-c", script])
    """,
    checkpoint_exit_code=85,
    MaxRuntime=5,
    marks=[pytest.mark.soak],
)
def test_slot_is_freed_when_job_checkpoints_at_its_time_limit(job):
    assert_held(job, 103)
    job.wait_for_journal_event("finished")  # HTCondor alone would wait for 10 minutes.
