import pytest

from .cases import assert_completes, parametrize_job

pytestmark = pytest.mark.on("forky")
WRAPPER = "/usr/bin/slotguard-wrapper"
CONFIG = f"USER_JOB_WRAPPER = {WRAPPER}\nSLOTGUARD_IO_WRITE_MBPS = 7"
PRINT_LIMITS = """
    print_line(*map(read_cgroup_file, ("pids.max", "memory.swap.max", "io.max")))
"""
PRINT_SIGNAL_MASKS = {"executable": "/bin/grep", "arguments": "-E ^Sig(Ign|Blk) /proc/self/status"}


@parametrize_job(PRINT_LIMITS)
def test_limits_apply_before_first_instruction(job):
    assert_completes(job)
    assert job.read_output().split()[:2] == ["24576", "0"]
    assert f"wbps={7 << 20}" in job.read_output()


@parametrize_job("os.kill(os.getpid(), signal.SIGUSR1)", cgroup_modes=["own"])
def test_termination_signal_is_propagated(job):
    assert job.wait_for_outcome().state == "signal 10"


@pytest.mark.soak
def test_site_wrapper_can_be_chained_and_signal_masks_are_unchanged(pool):
    pool.write_file(
        "/usr/local/bin/site", f'#!/bin/sh\necho site\nexec {WRAPPER} "$@"\n', mode="755"
    )
    outputs = []
    for wrapper in ("/usr/local/bin/site", ""):
        with pool.override_config(f"USER_JOB_WRAPPER = {wrapper}", "61-test.conf"):
            job = pool.submit_job("", **PRINT_SIGNAL_MASKS)
            assert job.wait_for_outcome().state == "exit 0"
            outputs.append(job.read_output())
    assert outputs[0] == f"site\n{outputs[1]}"


@pytest.mark.soak
def test_job_starts_while_daemon_is_stopped(pool):
    with pool.daemon_stopped():
        job = pool.submit_job(PRINT_LIMITS)
        assert job.wait_for_outcome().state == "exit 0"
        assert job.read_output().split()[0] == "max"
