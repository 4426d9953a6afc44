import pytest

from .cases import (
    EXCEED_DISK,
    EXCEED_MEMORY,
    assert_completes,
    assert_held,
    assert_held_for_memory,
    parametrize_job,
)

pytestmark = pytest.mark.quick_on("forky")
CONFIG = """
    SLOTGUARD_MEMORY_LIMIT_MB = TARGET.TestMemory ?: Memory
    SLOTGUARD_SWAP_LIMIT_MB = TARGET.TestSwap ?: 0
    SLOTGUARD_DISK_LIMIT_KB = TARGET.TestDisk ?: Disk
"""


@parametrize_job(
    "wait_for_limits(); allocate_memory(110); wait_for_disk_scan()",
    request_memory="ifThenElse(Cpus > 0, 70, 1)",
)
def test_memory_limit_is_slot_size_after_request_rounding(job):
    assert_completes(job)
    assert "memory 128 MiB" in job.wait_for_journal_event("confined")["message"]


@parametrize_job(EXCEED_MEMORY, cgroup_modes=["condor"], request_memory="512M", TestMemory=100)
def test_limit_below_slot_size_gives_slotguard_hold_code(job):
    assert assert_held_for_memory(job, 100).code == (21, 102)


USE_SWAP = """
    wait_until(lambda: read_cgroup_file("memory.swap.max") == str(100 * MIB))
    allocate_memory(170)
    wait_for_disk_scan()
    print_line("swapped", int(read_cgroup_file("memory.swap.current")) > 0)
    wait_for_trigger()
    allocate_memory(200)
    sleep_until_held()
"""


@parametrize_job(USE_SWAP, TestSwap=100)
def test_job_with_swap_limit_is_held_only_after_exceeding_it(job):
    job.wait_for_output("swapped True")
    assert not job.read_journal("exceeded")
    job.send_trigger()
    assert_held_for_memory(job)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("SLOTGUARD_DISK_LIMT_KB = 1", "did you mean SLOTGUARD_DISK_LIMIT_KB"),
        ("SLOTGUARD_DISK_LIMIT_KB = 2G", "not a ClassAd expression"),
    ],
)
def test_invalid_setting_is_reported_with_its_file(pool, line, problem):
    with pool.override_config(line, "61-bad.conf") as reload_message:
        assert f"{line} (/etc/condor/config.d/61-bad.conf" in reload_message
        assert problem in reload_message


@pytest.mark.on("trixie")
def test_last_valid_settings_persist_across_reload_and_reboot(pool):
    with pool.override_config("SLOTGUARD_DISK_LIMIT_KB = (", "61-bad.conf"):
        # As after a reboot, which clears /run.
        pool.run_script("rm /run/slotguard/settings; systemctl restart slotguard")
        job = pool.submit_job(EXCEED_DISK, request_disk="1G", TestDisk=10240)
        assert "limit of 10 MiB" in assert_held(job, 104)
