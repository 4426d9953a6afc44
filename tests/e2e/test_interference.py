"""A job without an established violation is never frozen, so no system call is interrupted."""

import pytest

from .cases import assert_completes, make_cases, parametrize_jobs

pytestmark = pytest.mark.quick_on("forky")
CONFIG = """
    SLOTGUARD_FILE_LIMIT = 100000
    SLOTGUARD_BURST = TARGET.Burst =?= true
    SLOTGUARD_ACTION = ifThenElse(TARGET.LogDisk =?= true && SlotguardResource == "disk", log, hold)
"""
REPLACE_FILE = """
    report_interruptions()
    wait_for_limits()
    for _ in range(12):
        os.system("dd if=/dev/urandom of=t bs=8M count=4 status=none")
        assert os.stat("t").st_size == 32 * MIB, "short file"
        os.unlink("t")
"""
REWRITE_FILE = """
    report_interruptions()
    wait_for_limits()
    os.close(write_file("persistent", 83))
    print_line("ready")
    for _ in range(60):
        os.close(write_file("rewritten", 10))
        os.unlink("rewritten")
        time.sleep(0.1)
"""
GROW_IN_SMALL_FILES = """
    for batch in range(400):
        create_files(8, 512 << 10, f"{batch}-")
        time.sleep(0.1)
    wait_for_trigger()
"""
EXCEED_DISK_ONCE = (
    "report_interruptions(); wait_for_limits(); write_file('data', 100); wait_for_trigger()"
)


def assert_uninterrupted(job):
    assert job.wait_for_outcome().state == "exit 0", job.wait_for_outcome()
    assert "interrupted" not in job.read_output()


@parametrize_jobs(make_cases("", REPLACE_FILE))
def test_job_that_replaces_large_file_is_not_interrupted(job):
    assert_uninterrupted(job)
    assert_completes(job)


@parametrize_jobs(
    make_cases("log", EXCEED_DISK_ONCE, ["own"], LogDisk="true"),
    make_cases("burst", EXCEED_DISK_ONCE, ["condor"], Burst="true"),
)
def test_job_that_may_exceed_its_disk_limit_is_not_interrupted(job):
    job.wait_for_journal_event("exceeded" if job.cgroup_mode == "own" else "bursting")
    job.send_trigger()
    assert_uninterrupted(job)


def test_nearly_full_job_is_not_interrupted_by_growth_of_another_job(pool):
    job = pool.submit_job(REWRITE_FILE, scratch="ext4", request_disk="100M")
    pool.submit_job(GROW_IN_SMALL_FILES, scratch="ext4", request_disk="2G")
    assert_uninterrupted(job)
    assert_completes(job)
    pool.remove_all_jobs()


@pytest.mark.soak
@pytest.mark.on("forky")
def test_scan_for_common_input_does_not_interrupt_job(pool):
    code = (
        "assert os.stat('common').st_nlink > 1; report_interruptions(); print_line('ready'); "
        "wait_for_disk_scan()"
    )
    with pool.daemon_stopped():  # The first scan then runs after report_interruptions().
        job = pool.submit_job(
            code,
            setup_script="fallocate -l 100M common",
            request_disk="140M",
            CommonInputFiles='"common"',
        )
        job.wait_for_output("ready")
    assert_uninterrupted(job)
    assert_completes(job)
