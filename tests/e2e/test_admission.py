"""A job has its limits from its spawn on, whatever the startd and the daemon were doing."""

import json
import re
from contextlib import contextmanager

import pytest

from tests.node.guest import wait_until

from .cases import MIB, assert_completes, assert_held, assert_held_for_memory

# Stops the startd as soon as a new starter has a sandbox. Exits when it has.
STOP_STARTD_AT_ACTIVATION = """
    systemd-run -q --unit stop-startd --collect sh -c '
        until ls /*/*/dir_*/.machine.ad /*/*/dir_*/scratch/.machine.ad 2>/dev/null | grep -q .
        do sleep 0.05; done; pkill -STOP -x condor_startd'
"""


@contextmanager
def stop_startd_at_activation(pool):
    pool.remove_all_jobs()
    pool.run_script(STOP_STARTD_AT_ACTIVATION)
    try:
        yield
    finally:
        pool.run_script("systemctl stop stop-startd || true; pkill -CONT -x condor_startd")


def wait_for_pause(job):
    def is_paused():
        return any("is paused" in entry["message"] for entry in job.read_journal("startd_silent"))

    wait_until(is_paused, "the job to be throttled", interval_seconds=1)


@pytest.mark.quick_on("trixie")
def test_job_stalls_at_memory_limit_while_startd_is_stopped_and_is_then_held(pool):
    with stop_startd_at_activation(pool):
        code = "time.sleep(2); allocate_memory(600); sleep_until_held()"
        wait_for_pause(job := pool.submit_job(code, "own"))
        usage = pool.run_script("cat /sys/fs/cgroup/*/slotguard-jobs.service/jobs/memory.current")
        assert 120 * MIB < int(usage) < 160 * MIB
        assert not job.read_journal("hold_sent")
    assert assert_held_for_memory(job).code == (21, 102)


@pytest.mark.quick_on("forky")
def test_writer_is_stopped_once_while_startd_is_stopped_and_is_then_held(pool):
    with stop_startd_at_activation(pool):
        job = pool.submit_job(
            "write_file('excess', 2000)", request_disk="200M", request_memory="1G"
        )
        wait_for_pause(job)
    assert re.search(r"usage: 2\d\d(\.\d+)? MiB", assert_held(job, 104))
    assert len(job.read_journal("exceeded")) == 1


@pytest.mark.quick_on("forky")
@pytest.mark.parametrize("job_count", [6, pytest.param(24, marks=pytest.mark.soak)])
def test_each_job_that_exits_at_once_gets_closing_record(pool, job_count):
    options = {"executable": "/bin/true", "requirements": "true", "stream_output": None}
    cluster_id = pool.submit_job("", job_count=job_count, **options).id.partition(".")[0]
    script = f"condor_q {cluster_id} -af ProcId | grep -q . || pgrep -x condor_starter"
    wait_until(lambda: pool.try_script(script).returncode, "the jobs to exit", interval_seconds=3)

    def list_proc_ids():
        job_ids = (json.loads(entry["record"])["job"] for entry in pool.read_journal("finished"))
        pairs = (job_id.split(".") for job_id in job_ids)
        return sorted(int(proc_id) for cluster, proc_id in pairs if cluster == cluster_id)

    wait_until(lambda: len(list_proc_ids()) >= job_count, "the records", 30, interval_seconds=1)
    assert list_proc_ids() == list(range(job_count))


@pytest.mark.quick_on("trixie")
def test_shared_memory_written_while_daemon_is_stopped_is_counted(pool):
    code = "write_file('/dev/shm/data', {}); print_line('ready'); wait_for_trigger()"
    with pool.daemon_stopped():
        violating_job, compliant_job = (pool.submit_job(code.format(n), "own") for n in (400, 100))
        for job in (violating_job, compliant_job):
            job.wait_for_output("ready")
    assert "usage: 40" in assert_held_for_memory(violating_job).reason
    compliant_job.wait_for_journal_event("confined")
    statuses = json.loads(pool.run_script("slotguard status --json"))["jobs"]
    (status,) = (status for status in statuses if status["job"] == compliant_job.id)
    assert 100 * MIB <= status["usage"]["memory"] < 128 * MIB
    compliant_job.send_trigger()
    assert_completes(compliant_job)


@pytest.mark.soak
def test_hook_that_runs_as_jobs_user_is_not_taken_for_job(pool):
    pool.write_file("/usr/local/bin/prepare", "#!/bin/sh\ncat >/dev/null; sleep 8\n", mode="755")
    config = """
        STARTER_JOB_HOOK_KEYWORD = SITE
        SITE_HOOK_PREPARE_JOB = /usr/local/bin/prepare
        MOUNT_UNDER_SCRATCH =
        MOUNT_PRIVATE_DEV_SHM = false
        SLOTGUARD_WALL_TIME_LIMIT = 7
    """
    with pool.override_config(config):
        assert_completes(pool.submit_job("wait_for_limits()", "own"))
