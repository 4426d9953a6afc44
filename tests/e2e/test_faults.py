"""Fault injection into the daemon, HTCondor and the node while jobs are running."""

import re

import pytest

from tests.node.guest import wait_until
from tests.node.pool import HELD

from .cases import (
    AFTER_TRIGGER,
    CGROUP_MODES,
    EXCEED_DISK,
    EXCEED_MEMORY,
    assert_held,
    finish_jobs,
    start_jobs,
)

pytestmark = pytest.mark.on("forky")
KILL_DAEMON = "systemctl kill -s KILL --kill-whom=main slotguard"
QUERY_STARTD = "condor_status -direct $(head -1 /var/log/condor/.startd_address)"
CGROUP_ROOT = "/sys/fs/cgroup/system.slice"


def read_job_cgroup_values(pool, name):
    script = f"find {CGROUP_ROOT} -path '*slot[1-4]_*' -name {name} -exec cat {{}} +"
    return set(pool.run_script(script).split())


def send_signal(pool, name, daemon):
    pool.run_script(f"pkill -{name} -x {daemon}")


def trigger_jobs(jobs, event=None):
    for job in jobs:
        job.send_trigger()
    for job in jobs if event else ():
        job.wait_for_journal_event(event)


def assert_held_once(job, subcode):
    assert_held(job, subcode)
    job.wait_for_journal_event("finished")
    assert len(job.read_events(HELD)) == len(job.read_journal("exceeded")) == 1


def assert_no_leaked_state(pool):
    pool.remove_all_jobs()
    script = (
        f"ls /run/slotguard/jobs {CGROUP_ROOT}/slotguard-jobs.service/jobs | grep '[0-9]-[0-9]'"
    )
    wait_until(
        lambda: pool.try_script(script).returncode,
        "records and cgroups to be removed",
        interval_seconds=1,
    )
    script = "ls -l /proc/$(systemctl show -P MainPID slotguard)/fd | grep -E '/dir_|slot[1-4]_'"
    wait_until(
        lambda: pool.try_script(script).returncode,
        "job descriptors to be closed",
        interval_seconds=1,
    )
    assert 'SlotguardHeldRun = "' not in pool.run_script(f"{QUERY_STARTD} -snapshot -long")


@pytest.fixture(scope="module", autouse=True)
def compliant_jobs(pool):
    """Start jobs that must survive every fault injected before the test that finishes them."""
    return start_jobs(
        pool,
        "wait_for_limits(); allocate_memory(90); write_file('data', 30); "
        "print_line('ready'); wait_for_trigger()",
    )


def test_jobs_are_held_once_despite_daemon_kills_and_stopped_startd(pool):
    violating_jobs = [
        pool.submit_job(AFTER_TRIGGER + EXCEED_DISK, cgroup_mode) for cgroup_mode in CGROUP_MODES
    ]
    violating_jobs.append(pool.submit_job(AFTER_TRIGGER + EXCEED_MEMORY, "own"))
    pool.run_script(KILL_DAEMON)
    for job in violating_jobs:
        job.wait_for_output("ready")
    pool.run_script(KILL_DAEMON)
    pool.wait_for_verification()
    # While the startd is stopped, the jobs remain frozen and not yet held.
    send_signal(pool, "STOP", "condor_startd")
    try:
        trigger_jobs(violating_jobs, "exceeded")
        assert "1" in read_job_cgroup_values(pool, "cgroup.freeze")
        pool.run_script(f"{KILL_DAEMON}; systemctl stop slotguard")
        assert read_job_cgroup_values(pool, "cgroup.freeze") == {"0"}
        high_limits = read_job_cgroup_values(pool, "memory.high") - {"max"}
        assert all(int(limit) > 128 << 20 for limit in high_limits)
        pool.start_daemon()
        wait_until(
            lambda: "1" in read_job_cgroup_values(pool, "cgroup.freeze"),
            "the violating jobs to be frozen again",
        )
    finally:
        send_signal(pool, "CONT", "condor_startd")
    for job, subcode in zip(violating_jobs, (104, 104, 102), strict=True):
        assert_held_once(job, subcode)


@pytest.mark.soak
def test_hold_survives_upgrade_reload_clock_step_full_run_and_stopped_schedd(pool):
    violating_jobs = start_jobs(pool, AFTER_TRIGGER + EXCEED_DISK)
    pool.run_script("dpkg -i /root/slotguard.deb; systemctl daemon-reload; condor_reconfig")
    assert "24576" in read_job_cgroup_values(pool, "pids.max")
    pool.run_script("date -s '-20 seconds'; cat /dev/zero > /run/filler || true")
    send_signal(pool, "STOP", "condor_schedd")
    try:
        trigger_jobs(violating_jobs, "exceeded")
    finally:
        send_signal(pool, "CONT", "condor_schedd")
        pool.run_script("rm /run/filler; date -s '+20 seconds'")
    for job in violating_jobs:
        assert_held_once(job, 104)


@pytest.mark.soak
def test_job_that_exits_while_daemon_is_stopped_gets_finished_event(pool):
    job = pool.submit_job("wait_for_trigger()")
    job.wait_for_journal_event("confined")
    with pool.daemon_stopped():
        job.send_trigger()
        assert job.wait_for_outcome().state == "exit 0"
        wait_until(
            lambda: job.id not in pool.run_script(f"{QUERY_STARTD} -af JobId").split(),
            "the starter to exit",
        )
    assert "Requested: memory 128 MiB" in job.wait_for_journal_event("finished")["message"]


@pytest.mark.soak
def test_slow_startd_query_is_not_restarted(pool):
    with pool.daemon_stopped():
        job = pool.submit_job("print_line('ready'); wait_for_trigger()")
        job.wait_for_output("ready")
        send_signal(pool, "STOP", "condor_startd")
    try:
        query_pids = wait_until(
            lambda: pool.try_script("pgrep -x condor_status").stdout, "the startd query"
        )
        assert pool.wait_for_line("journalctl -f -n 0 SLOTGUARD_EVENT=startd_silent", "no answer")
        assert pool.run_script("pgrep -x condor_status") == query_pids
    finally:
        send_signal(pool, "CONT", "condor_startd")
    job.wait_for_journal_event("confined")
    finish_jobs(job)


@pytest.mark.soak
def test_unverified_writer_is_throttled_and_held_only_by_limits_from_startd(pool):
    def list_throttled_sandboxes():
        messages = [entry["message"] for entry in pool.read_journal("startd_silent")]
        return set(re.findall(r"(dir_\d+) is paused", "\n".join(messages)))

    code = (
        "{}; print_line(os.getcwd(), 'ready'); wait_for_trigger('write'); "
        "write_file('data', {}); wait_for_trigger()"
    )
    understate_disk = "os.unlink('.machine.ad'); os.system('echo Disk = 1024 > .machine.ad')"
    with pool.override_config('SLOTGUARD_ACTION = TARGET.Action ?: "hold"'):
        with pool.daemon_stopped():
            violating_jobs = [
                pool.submit_job(code.format("pass", 100), cgroup_mode)
                for cgroup_mode in CGROUP_MODES
            ]
            understated_job = pool.submit_job(code.format(understate_disk, 30))
            log_only_job = pool.submit_job(code.format("pass", 100), Action='"log"')
            jobs = [log_only_job, understated_job, *violating_jobs]
            for job in jobs:
                job.wait_for_output("ready")
            sandboxes = [re.search(r"dir_\d+", job.read_output())[0] for job in jobs]
            send_signal(pool, "STOP", "condor_startd")
        try:
            for job in jobs:
                job.send_trigger("write")
            wait_until(
                lambda: list_throttled_sandboxes() >= set(sandboxes[1:]),
                "three throttled jobs",
                interval_seconds=1,
            )
            assert read_job_cgroup_values(pool, "cgroup.freeze") == {"0"}
            assert "1000000" in read_job_cgroup_values(pool, "cpu.max")
            pool.run_script(f"{KILL_DAEMON}; systemctl stop slotguard")
            assert "1000000" not in read_job_cgroup_values(pool, "cpu.max")
            pool.start_daemon()
        finally:
            send_signal(pool, "CONT", "condor_startd")
        for job in violating_jobs:
            assert_held_once(job, 104)
        understated_job.wait_for_journal_event("confined")
        finish_jobs(understated_job)
        log_only_job.send_trigger()
        assert log_only_job.wait_for_outcome().state == "exit 0"
        assert sandboxes[0] not in list_throttled_sandboxes()


@pytest.mark.soak
def test_schedd_hold_is_not_requested_while_startd_hold_is_pending(pool):
    with pool.override_config("SLOTGUARD_HOLD_TIMEOUT = 100"):
        violating_jobs = start_jobs(pool, AFTER_TRIGGER + EXCEED_DISK)
        pool.wait_for_verification()
        send_signal(pool, "STOP", "condor_startd")
        try:
            trigger_jobs(violating_jobs, "exceeded")
            wait_until(lambda: pool.try_script("pgrep -x condor_status").stdout, "the startd query")
        finally:
            send_signal(pool, "CONT", "condor_startd")
        for job in violating_jobs:
            assert_held_once(job, 104)
            assert not any("schedd" in entry["message"] for entry in job.read_journal("hold_sent"))


@pytest.mark.soak
def test_full_execute_disk_holds_only_violating_job(pool):
    violating_job = pool.submit_job(
        "write_file('data', 30); " + AFTER_TRIGGER + EXCEED_DISK, scratch="ext4"
    )
    violating_job.wait_for_output("ready")
    try:
        pool.try_script("fallocate -l 1T /ext4/filler || cat /dev/zero >> /ext4/filler")
        assert pool.wait_for_line(
            "journalctl -f -n all SLOTGUARD_EVENT=disk_shortage", violating_job.id
        )
        assert not violating_job.read_journal("exceeded")
    finally:
        pool.run_script("rm /ext4/filler")
    violating_job.send_trigger()
    assert_held_once(violating_job, 104)


def test_compliant_jobs_survive_faults_and_no_state_leaks(pool, compliant_jobs):
    finish_jobs(*compliant_jobs)
    assert_no_leaked_state(pool)


@pytest.mark.soak
@pytest.mark.parametrize(
    "restart_command", ["pkill -KILL -x condor_startd", "condor_restart -fast -startd"]
)
def test_restarted_startd_reads_feed_and_holds_job(pool, restart_command):
    previous_pid = pool.run_script("pgrep -x condor_startd")
    pool.run_script(restart_command)
    wait_until(
        lambda: pool.try_script("pgrep -x condor_startd").stdout not in ("", previous_pid),
        "a new startd",
    )
    assert_held(pool.submit_job(EXCEED_DISK), 104)


@pytest.mark.soak
def test_job_is_held_under_memory_pressure_with_full_journal_disk(pool):
    violating_jobs = start_jobs(pool, AFTER_TRIGGER + EXCEED_DISK)
    pressure_code = (
        "m = bytearray(5600 << 20)\nprint('full', flush=True)\nwhile 1: m[::4096] = m[::4096]"
    )
    pool.run_script(f'systemd-run --unit pressure python3 -c "{pressure_code}"')
    try:
        assert pool.wait_for_line("journalctl -f -n all -u pressure -o cat", "^full")
        pool.run_script(
            "mount -t tmpfs -o size=4k none /var/log/journal; journalctl --rotate || true"
        )
        trigger_jobs(violating_jobs)
        for job in violating_jobs:
            assert_held(job, 104)
    finally:
        pool.try_script("systemctl stop pressure; umount -l /var/log/journal")
        pool.run_script("systemctl restart systemd-journald")


@pytest.mark.soak
def test_health_expires_when_daemon_stops(pool):
    script = f"{QUERY_STARTD} -af SlotguardHealthy"
    wait_until(lambda: "true" in pool.run_script(script), "SlotguardHealthy to be true")
    with pool.daemon_stopped():
        wait_until(
            lambda: "true" not in pool.run_script(script), "health to expire", interval_seconds=5
        )
