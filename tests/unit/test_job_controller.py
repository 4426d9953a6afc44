"""A job's life cycle and its error paths, on the simulated node."""

import json
import signal

import pytest

from slotguard.daemon.termination import JobTerminator
from slotguard.model.units import MIB

from .simulation import DEVICE, SLOT_MEMORY

BOTH_CGROUP_MODES = pytest.mark.parametrize("has_htcondor_cgroup", [False, True])


def pop_faults(node):
    faults = node.journal.find_entries("fault")
    node.journal.entries = [entry for entry in node.journal.entries if entry not in faults]
    return faults


def list_outcomes(node, job):
    return [(e["resource"], e["action"]) for e in node.journal.find_entries("exceeded", job)]


@BOTH_CGROUP_MODES
def test_compliant_job_is_limited_and_gets_one_closing_record(node, has_htcondor_cgroup):
    job = node.start_job(has_htcondor_cgroup)
    assert (job.read_file("memory.max"), job.read_file("memory.swap.max")) == (
        str(SLOT_MEMORY),
        "0",
    )
    job.use_memory(100 * MIB)
    job.use_disk(30 * MIB)
    node.advance_clock(30)
    assert (job.status.state, job.status.not_enforced) == ("running", [])
    job.end("completed")
    node.advance_clock(30)
    (entry,) = node.journal.find_entries("finished")
    assert (
        json.loads(entry["record"])["peaks"].items()
        >= {"memory": 100 * MIB, "disk": 30 * MIB}.items()
    )
    assert (node.store.list_record_keys(), node.filesystem.is_running) == ([], False)


@pytest.mark.parametrize(
    ("violate", "outcome", "reason"),
    [
        (lambda job: job.use_disk(41 * MIB), "held 104", "Set request_disk = 82M"),
        (lambda job: job.use_memory(129 * MIB), "held 102", "Set request_memory = 258M"),
        (lambda job: job.use_processes(51), "held 101", "limit of 50 processes"),
        (lambda job: (setattr(job, "file_count", 11), job.use_disk(0)), "held 104", "10 files"),
    ],
    ids=["disk", "memory", "processes", "files"],
)
def test_violating_job_is_frozen_and_held(node, violate, outcome, reason):
    node.set_settings(process_limit="50", file_limit="10")
    job = node.start_job()
    violate(job)
    node.advance_clock(1)
    assert (job.is_frozen, job.is_throttled, job.status.state) == (True, False, "holding")
    node.advance_clock(10)
    assert (job.outcome, job.hold_request) == (outcome, None)
    assert reason in job.hold_reason


def test_recommendation_fits_limit_with_grace(node):
    node.set_settings(disk_limit_kb="1.2 * RequestDisk")
    job = node.start_job()
    job.use_disk(47 * MIB)
    node.advance_clock(10)
    assert job.outcome is None
    job.use_disk(50 * MIB)
    node.advance_clock(10)
    assert "limit of 48 MiB" in job.hold_reason
    assert "request_disk = 100M" in job.hold_reason


def test_action_may_depend_on_job_and_resource(node):
    node.set_settings(action='AcctGroup =?= "low" && SlotguardResource == "memory" ? evict : hold')
    evicted, held = (node.start_job(attributes='AcctGroup = "low"') for _ in range(2))
    evicted.use_memory(200 * MIB)
    held.use_disk(50 * MIB)
    node.advance_clock(10)
    assert (evicted.outcome, held.outcome) == ("evicted", "held 104")


def test_invalid_attribute_warns_once_and_job_is_held(node):
    node.set_settings(action='TARGET.Action ?: "hold"')
    job = node.start_job(attributes='Action = "explode"')
    node.set_settings(action='TARGET.Action ?: "hold"')
    job.use_disk(50 * MIB)
    node.advance_clock(10)
    (warning,) = node.journal.find_entries("not_enforced")
    assert (job.outcome, "Action counts as unset" in warning["message"]) == ("held 104", True)


def test_job_over_cpu_time_is_not_frozen_unless_it_also_fills_disk(node):
    node.set_settings(cpu_time_limit="3")
    job = node.start_job()
    node.is_startd_running = False
    job.write_file("cpu.stat", "usage_usec 4000000")
    node.advance_clock(4)
    assert (job.status.state, job.is_frozen) == ("holding", False)
    job.use_disk(50 * MIB)
    node.advance_clock(1)
    assert job.is_frozen
    node.is_startd_running = True
    node.advance_clock(10)
    assert (job.outcome, list_outcomes(node, job)) == ("held 103", [("cpu_time", "hold")])


def test_suspended_time_is_not_wall_time(node):
    node.set_settings(wall_time_limit="20")
    job = node.start_job()
    job.slot_attributes = 'Activity = "Suspended"'
    node.advance_clock(40)
    job.slot_attributes = 'Activity = "Busy"; TotalJobSuspendTime = 39'
    node.advance_clock(15)
    assert list_outcomes(node, job) == []
    node.advance_clock(15)
    assert job.outcome == "held 103"


def test_job_that_outlasts_its_grace_period_is_evicted(node):
    node.set_settings(wall_time_limit="3", hold_via="startd")
    node.has_drop_in = False
    job = node.start_job()
    job.slot_attributes = 'State = "Preempting"'
    node.advance_clock(15)
    assert job.signals == []
    node.advance_clock(5)
    assert job.signals == [signal.SIGQUIT]


def test_oom_kill_at_htcondors_limit_is_left_to_htcondor(node):
    job = node.start_job(has_htcondor_cgroup=True)
    job.write_file("memory.events.local", "oom 1")
    node.end_process(job.payload)
    node.advance_clock(10)
    assert (list_outcomes(node, job), job.outcome) == ([("memory", "htcondor")], None)


def test_violation_after_exit_is_recorded_until_usage_doubles(node):
    job = node.start_job()
    job.exit_payload()
    node.advance_clock(1)
    job.use_disk(50 * MIB)
    node.advance_clock(10)
    assert (list_outcomes(node, job), job.status.state) == ([("disk", "none")], "exited")
    job.use_disk(101 * MIB)
    node.advance_clock(10)
    assert job.outcome == "held 104"


@pytest.mark.parametrize(
    ("submitted", "later", "outcome"),
    [("", "", "hold"), ("JobPid = 1", "JobPid = 1", "hold"), ("", "JobPid = 7", "none")],
)
def test_only_starters_job_pid_shows_that_job_has_run(node, submitted, later, outcome):
    job = node.submit_job(attributes=submitted)
    node.advance_clock(1)
    job.attributes = later
    job.use_disk(50 * MIB)
    node.advance_clock(1)
    assert list_outcomes(node, job) == [("disk", outcome)]


@BOTH_CGROUP_MODES
def test_limits_return_after_checkpoint_restart(node, has_htcondor_cgroup):
    job = node.start_job(has_htcondor_cgroup)
    job.exit_payload()
    node.advance_clock(1)
    job.spawn()
    node.advance_clock(1)
    assert job.read_file("memory.swap.max") == "0"
    assert len(node.journal.find_entries("confined")) == 1


def test_data_slot_has_no_limit(node):
    node.is_startd_running = False
    job = node.submit_job()
    job.slot_attributes, node.is_startd_running = "IsDataSlot = true", True
    job.use_disk(100 * MIB)
    node.advance_clock(20)
    assert (job.status.state, job.outcome) == ("unguarded", None)


@pytest.mark.parametrize(
    ("has_drop_in", "schedd_holds", "outcome"),
    [(False, True, "held by schedd 104"), (False, False, "evicted")],
)
def test_hold_falls_back_to_schedd_and_then_eviction(node, has_drop_in, schedd_holds, outcome):
    node.set_settings(hold_timeout="30")
    node.has_drop_in, node.schedd_holds = has_drop_in, schedd_holds
    job = node.start_job()
    job.use_disk(50 * MIB)
    node.advance_clock(31)
    assert (job.outcome, job.signals) == (outcome, [signal.SIGQUIT])
    assert len(node.journal.find_entries("hold_failed")) == (not schedd_holds)


def test_slow_startd_gets_four_fifths_of_hold_timeout(node):
    node.set_settings(hold_timeout="100")
    job = node.start_job()
    node.is_startd_running = False
    job.use_disk(50 * MIB)
    node.advance_clock(79)
    assert job.outcome is None
    node.advance_clock(2)
    assert job.outcome == "held by schedd 104"


# Failures.


@pytest.mark.parametrize("operation", ["mkdir", "cgroup.procs", "memory.high", "monitor"])
def test_failed_limit_is_reported_as_not_enforced_and_retried(node, operation):
    node.failing_operations = {operation}
    job = node.start_job()
    missing = "disk" if operation == "monitor" else "memory"
    assert job.status.not_enforced
    assert missing not in job.status.limits
    assert node.journal.find_entries("not_enforced")
    assert all(missing not in entry["message"] for entry in node.journal.find_entries("confined"))
    if operation in ("memory.high", "monitor"):
        assert job.read_file("pids.max") != "max"
    node.failing_operations = set()
    node.advance_clock(5)
    assert (job.status.not_enforced, job.read_file("memory.max")) == ([], str(SLOT_MEMORY))
    assert "memory 128 MiB, swap 0 B, disk" in node.journal.find_entries("confined")[-1]["message"]


def test_missing_controller_is_logged_for_one_job(node):
    node.set_settings(io_write_mbps="5")
    jobs = [node.submit_job(has_htcondor_cgroup=True).spawn() for _ in range(2)]
    for job in jobs:
        (job.payload.cgroup_path / "io.max").unlink()
    node.advance_clock(1)
    assert len(node.journal.find_entries("not_enforced")) == 1
    assert all("enable the io controller" in job.status.not_enforced[0] for job in jobs)


@pytest.mark.parametrize("operation", ["feed", "cgroup.freeze", "terminator"])
def test_failed_hold_is_retried_and_job_stays_stopped(node, monkeypatch, operation):
    job = node.start_job()
    node.failing_operations, node.is_startd_running = {operation}, False
    terminate_job = JobTerminator.terminate_job

    def terminate_or_fail(terminator):
        if "terminator" in node.failing_operations:
            raise RuntimeError("injected failure")
        terminate_job(terminator)

    monkeypatch.setattr(JobTerminator, "terminate_job", terminate_or_fail)
    job.use_disk(50 * MIB)
    node.advance_clock(3)
    assert job.is_throttled if operation == "cgroup.freeze" else job.is_frozen
    node.failing_operations, node.is_startd_running = set(), True
    node.advance_clock(15)
    assert (job.outcome, len(pop_faults(node))) == ("held 104", 1)


def test_job_is_not_left_throttled_when_daemon_ends(node):
    job = node.start_job()
    job.use_disk(50 * MIB)
    assert job.is_throttled
    node.crash_daemon()
    assert job.read_file("cpu.max") == "max 100000"


def test_failed_identification_is_retried(node):
    node.failing_operations = {"query"}
    job = node.start_job()
    node.failing_operations = set()
    node.advance_clock(5)
    assert (job.status.state, len(pop_faults(node))) == ("running", 1)


def test_failed_cleanup_affects_only_its_job(node, monkeypatch):
    failing, other = node.start_job(), node.start_job()
    monkeypatch.setattr(failing.controller.view.logger, "log_closing_record", lambda: 1 / 0)
    failing.end("completed")
    other.use_disk(50 * MIB)
    node.advance_clock(10)
    assert (other.outcome, node.controllers, len(pop_faults(node))) == ("held 104", {}, 1)


def test_disk_callback_after_close_logs_nothing(node):
    job = node.start_job()
    job.end("completed")
    node.advance_clock(1)
    job.disk_bytes = 50 * MIB
    job.monitor.request_scan()
    node.advance_clock(30)
    assert (len(node.journal.find_entries("finished")), list_outcomes(node, job)) == (1, [])
    assert node.store.list_record_keys() == []


# Limits that are not slotguard's.

SITE_LIMITS = {
    "memory.high": "5000000",
    "cpu.max": "50000 100000",
    "pids.max": "77",
    "io.max": f"{DEVICE} rbps=9 wbps=max riops=max wiops=max",
}
ALL_LIMITS = {"memory_limit_mb": "100", "cpu_limit": "0.1", "io_write_mbps": "1"}


def start_job_with_site_limits(node):
    job = node.submit_job(has_htcondor_cgroup=True).spawn()
    for name, value in SITE_LIMITS.items():
        job.write_file(name, value)
    node.advance_clock(1)
    return job


def test_log_action_leaves_cgroup_untouched(node):
    node.set_settings(action="log", **ALL_LIMITS)
    job = start_job_with_site_limits(node)
    job.use_memory(110 * MIB)
    job.use_disk(50 * MIB)
    node.advance_clock(30)
    assert sorted(list_outcomes(node, job)) == [("disk", "log"), ("memory", "log")]
    node.crash_daemon()
    assert {name: job.read_file(name) for name in SITE_LIMITS} == SITE_LIMITS


def test_removed_limits_restore_original_values_after_restart(node):
    node.set_settings(**ALL_LIMITS)
    job = start_job_with_site_limits(node)
    assert job.read_file("io.max") == f"{DEVICE} rbps=9 wbps={MIB} riops=max wiops=max"
    node.crash_daemon()
    node.set_settings(action="log")
    node.start_daemon().advance_clock(1)
    assert {name: job.read_file(name) for name in SITE_LIMITS} == SITE_LIMITS
    assert job.read_file("memory.max") == str(SLOT_MEMORY)


def test_format_1_cgroup_attributes_are_migrated(node):
    node.crash_daemon()
    job = node.submit_job(has_htcondor_cgroup=True).spawn()
    attributes = {
        "found-with": str(SLOT_MEMORY),
        "swap": "max",
        "frozen": "1",
        "carried-cpu": "2.5",
    }
    node.xattrs[job.payload.cgroup_path] = attributes
    old_limits = {
        "memory.max": "1",
        "memory.swap.max": "0",
        "pids.max": "8193",
        "cgroup.freeze": "1",
    }
    for name, value in old_limits.items():
        job.write_file(name, value)
    node.set_settings(action="log")
    node.start_daemon().crash_daemon()
    node.start_daemon().advance_clock(1)
    assert [job.read_file(name) for name in old_limits] == [str(SLOT_MEMORY), "max", "max", "0"]
    assert job.status.usage["cpu_time"] == 2.5
