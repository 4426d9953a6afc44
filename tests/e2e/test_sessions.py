"""`condor_ssh_to_job` and interactive jobs."""

import json
import shlex
from contextlib import nullcontext

import pytest

from tests.node.guest import wait_until

from .cases import CGROUP_MODES, WITHIN_LIMITS, assert_held, assert_held_for_memory, finish_jobs
from .every_limit import EVERY_LIMIT_CONFIG, assert_has_rate_limits_and_is_frozen_at_file_limit

CONFIG = EVERY_LIMIT_CONFIG
PYTHON = "PYTHONPATH=/usr/local/lib/jobs TEST_TIMEOUT_SECONDS=180 python3 -sS -c"
# HTCondor 23.9 leaves the job's empty cgroup, `condor_*`, and removes it before the next job.
LIST_CGROUP_XATTRS = """python3 -c "
import os
for path, _, _ in os.walk('/sys/fs/cgroup'):
    if 'trusted.slotguard.format' in os.listxattr(path) and '/condor_' not in path:
        print(path)"
"""


def start_session(pool, job, code):
    """Run Python `code` in an ssh session, with its output in the job's file `session`."""
    command = f"{PYTHON} {shlex.quote(f'from job_helpers import *; {code}')}"
    ssh = f"condor_ssh_to_job -auto-retry {job.id} {shlex.quote(command)}"
    pool.run_script(f"{ssh} >{job.directory}/session 2>&1 </dev/null &", user="alice")


def wait_for_session_line(pool, job, pattern):
    path = f"{job.directory}/session"
    assert pool.wait_for_line(f"tail -n +1 -F {path}", pattern), pool.run_script(f"cat {path}")
    return pool.run_script(f"cat {path}")


@pytest.mark.parametrize(
    ("cgroup_mode", "has_pid_namespace"),
    [
        pytest.param("condor", False, marks=pytest.mark.quick_on("forky")),
        pytest.param("own", False, marks=pytest.mark.soak),
        pytest.param("own", True, marks=pytest.mark.soak),
        # HTCondor 23.9 cannot start a job in both a PID namespace and its own cgroup.
        pytest.param("condor", True, marks=[pytest.mark.soak, pytest.mark.on("forky")]),
    ],
)
def test_job_and_session_share_limits_and_are_frozen_together(pool, cgroup_mode, has_pid_namespace):
    setting = pool.override_config("USE_PID_NAMESPACES = true", "61-test.conf")
    with setting if has_pid_namespace else nullcontext():
        code = f"[fork_child(sleep_until_held) for _ in range(35)]; {WITHIN_LIMITS}"
        job = pool.submit_job(code, cgroup_mode)
        job.wait_for_output(match_count=36)
        pool.wait_for_verification()
        with pool.startd_stopped() as stop_startd:
            start_session(
                pool,
                job,
                f"wait_for_limits(); print_line('started'); os.environ['TEST_DIRECTORY'] = "
                f"'{job.directory}'; wait_for_trigger('fork'); "
                "[fork_child(sleep_until_held) for _ in range(35)]; sleep_until_held()",
            )
            wait_for_session_line(pool, job, "^started")
            stop_startd()
            job.send_trigger("fork")
            assert job.wait_for_journal_event("exceeded")["resource"] == "processes"
            script = (
                "for pid in $(pgrep -u alice '^(python3|sshd)'); do"
                " cat /sys/fs/cgroup$(cut -d: -f3 /proc/$pid/cgroup)/cgroup.events; done"
            )
            wait_until(lambda: "frozen 0" not in pool.run_script(script), "all to be frozen")
        assert_held(job, 101)
        pool.remove_all_jobs()
    wait_until(lambda: not pool.run_script(LIST_CGROUP_XATTRS), "the slot to have no limit left")


@pytest.mark.soak
@pytest.mark.parametrize("cgroup_mode", CGROUP_MODES)
def test_memory_of_job_and_session_is_summed(pool, cgroup_mode):
    job = pool.submit_job("allocate_memory(75); sleep_until_held()", cgroup_mode)
    job.wait_for_output()
    start_session(pool, job, "wait_for_limits(); allocate_memory(75); sleep_until_held()")
    assert_held_for_memory(job)
    pool.remove_all_jobs()


@pytest.mark.soak
@pytest.mark.parametrize("cgroup_mode", CGROUP_MODES)
def test_interactive_job_is_not_charged_for_previous_job_in_slot(pool, cgroup_mode):
    def start_interactive_job(code, cpu_seconds):
        options = {"executable": "/bin/sleep", "arguments": 180, "InteractiveJob": "true"}
        job = pool.submit_job("", cgroup_mode, CpuSeconds=cpu_seconds, **options)
        job.wait_for_journal_event("confined")
        start_session(pool, job, code)
        return job

    first = start_interactive_job("consume_cpu(30)", 12)
    assert_held(first, 103)
    pool.remove_all_jobs()
    second = start_interactive_job("time.sleep(3); consume_cpu(2); print_line('done')", 11)
    wait_for_session_line(pool, second, "^done")
    assert second.wait_for_outcome().state != "held"
    record = json.loads(second.wait_for_journal_event("finished")["record"])
    assert record["slot"] == first.wait_for_journal_event("finished")["slot"]
    assert (record["exceeded"], 2 <= record["peaks"]["cpu_time"] < 11) == ({}, True)
    if cgroup_mode == "condor":  # HTCondor still sees the session's usage.
        assert float(second.query_attribute("RemoteUserCpu + RemoteSysCpu")) >= 1


@pytest.mark.soak
def test_deleted_file_of_session_counts_and_wall_time_ends_session(pool):
    writer, sleeper = (pool.submit_job(WITHIN_LIMITS, MaxRuntime=limit) for limit in (None, 30))
    for job in (writer, sleeper):
        job.wait_for_output()
    code = "fd = write_file('x', 0); os.unlink('x'); os.posix_fallocate(fd, 0, 100 << 20)"
    start_session(pool, writer, f"{code}; sleep_until_held()")
    start_session(pool, sleeper, "sleep_until_held()")
    for job, subcode in ((writer, 104), (sleeper, 103)):
        assert_held(job, subcode)
        job.wait_for_journal_event("finished")
    assert pool.try_script("pgrep -u alice -x python3").returncode


@pytest.mark.soak
def test_session_can_explain_its_own_job_and_no_other(pool):
    other, job = (pool.submit_job(WITHIN_LIMITS) for _ in range(2))
    for started in (other, job):
        started.wait_for_output()
    commands = f"slotguard explain --json; slotguard explain {other.id}; echo done"
    start_session(pool, job, f"wait_for_limits(); os.system({commands!r})")
    own, refusal, _ = wait_for_session_line(pool, job, "^done").splitlines()[-3:]
    assert [entry["job"] for entry in json.loads(own)["jobs"]] == [job.id]
    assert "only root, and a process of the job itself" in refusal
    finish_jobs(other, job)


@pytest.mark.soak
@pytest.mark.parametrize("cgroup_mode", CGROUP_MODES)
def test_session_has_rate_limits_and_file_limit_of_its_job(pool, cgroup_mode):
    def submit_session(script, **submit_commands):
        job = pool.submit_job(WITHIN_LIMITS, cgroup_mode, **submit_commands)
        job.wait_for_output()
        start_session(pool, job, f"wait_for_limits(); os.system({script!r})")
        return job

    assert_has_rate_limits_and_is_frozen_at_file_limit(pool, submit_session)
