"""Limits from the sandbox's ads, and their verification, on the simulated node."""

import json
import os

import pytest

from slotguard.condor.config import Config
from slotguard.daemon.claim_batcher import BATCH_DELAY_SECONDS
from slotguard.daemon.spawn_watcher import MAX_EVENTS_PER_WINDOW
from slotguard.linux.process_events import PROC_EVENT_UID
from slotguard.model.units import GIB, MIB
from slotguard.policy.settings import Definition

from .simulation import SLOT_DISK, SLOT_MEMORY


def submit_unspawned_job(node, **forged_values):
    """Return a job whose ads the daemon has read before its spawn."""
    job = node.submit_job()
    if forged_values:
        job.write_ads(**{"disk_bytes": SLOT_DISK} | forged_values)
    node.advance_clock(0.01)
    return job


def start_unverified_job(node, **forged_values):
    job = submit_unspawned_job(node, **forged_values).spawn()
    node.advance_clock(0)
    return job


def test_job_has_all_limits_at_its_spawn_without_startd(node):
    node.set_settings(cpu_limit="0.5", io_write_mbps="1")
    node.is_startd_running = False
    job = start_unverified_job(node)
    assert (job.read_file("memory.max"), job.read_file("cpu.max")) == (
        str(SLOT_MEMORY),
        "50000 100000",
    )
    assert f"wbps={MIB}" in job.read_file("io.max")
    assert (job.status.job, job.status.state, job.status.not_enforced) == ("1.0", "running", [])
    node.advance_clock(60)
    assert job.status.not_enforced == ["waits for the startd"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_ads_are_read_when_starter_closes_them(node, is_nested):
    if is_nested and os.geteuid():
        pytest.skip("only root can create the nested layout")
    job = node.submit_job()
    for name in (".job.ad", ".machine.ad"):
        (job.sandbox_path / name).unlink()
    node.advance_clock(1)
    if is_nested:
        (job.sandbox_path / "scratch").mkdir()
        os.chown(job.sandbox_path / "scratch", 64001, 64001)
        job.sandbox_path /= "scratch"
        node.advance_clock(0)
    job.write_ads(SLOT_DISK)
    job.sandbox_path = job.sandbox_path.parent if is_nested else job.sandbox_path
    node.advance_clock(0)
    assert (job.status.limits["disk"], node.query_times) == (SLOT_DISK, [])


def test_short_jobs_get_closing_records_without_any_query(node):
    for _ in range(24):
        start_unverified_job(node).end("completed")
    node.advance_clock(60)
    records = [json.loads(entry["record"]) for entry in node.journal.find_entries("finished")]
    assert [(r["owner"], r["verified"]) for r in records] == [("alice", False)] * 24
    assert node.query_times == []


def test_steady_starts_share_queries_and_each_job_is_logged_once(node):
    jobs = []
    for _ in range(30):
        jobs.append(start_unverified_job(node))
        node.advance_clock(1)
    node.advance_clock(BATCH_DELAY_SECONDS)
    assert len(node.query_times) == 3
    assert all(job.controller.view.is_verified for job in jobs)
    assert len(node.journal.find_entries("confined")) == 30


@pytest.mark.parametrize(
    ("violate", "outcome"),
    [
        (lambda job: job.use_disk(50 * MIB), "held 104"),
        (lambda job: job.use_memory(130 * MIB), "held 102"),
        (lambda job: job.use_processes(9000), "held 101"),
    ],
    ids=["disk", "memory", "processes"],
)
def test_unverified_violation_stays_throttled_and_is_held_after_answer(node, violate, outcome):
    node.is_startd_running = False
    violate(job := start_unverified_job(node))
    node.advance_clock(1000)
    assert (job.is_throttled, job.is_frozen, job.hold_request) == (True, False, None)
    assert "is paused" in node.journal.find_entries("startd_silent", job)[0]["message"]
    node.is_startd_running, states = True, set()
    node.on_cgroup_write = lambda: states.add(job.is_throttled or job.is_frozen or not job.payload)
    node.advance_clock(10)
    assert (job.outcome, states) == (outcome, {True})


def test_understated_ads_only_throttle_job_until_answer(node):
    node.is_startd_running = False
    job = start_unverified_job(node, disk_bytes=MIB)
    job.use_disk(30 * MIB)
    node.advance_clock(40)
    assert (job.is_throttled, job.is_frozen) == (True, False)
    node.is_startd_running = True
    node.advance_clock(10)
    assert (job.outcome, job.is_throttled, job.status.exceeded) == (None, False, {})


def test_failed_load_of_verified_policy_holds_nothing_on_forged_limit(node, monkeypatch):
    job = start_unverified_job(node, disk_bytes=MIB)
    with monkeypatch.context() as patch:
        patch.setattr("slotguard.daemon.job_resources.JobPolicy", lambda *_: 1 / 0)
        node.advance_clock(BATCH_DELAY_SECONDS + 1)
        job.use_disk(30 * MIB)
        node.advance_clock(20)
    node.advance_clock(60)
    assert (job.outcome, job.is_throttled) == (None, False)
    node.journal.entries.clear()


def test_overstated_ads_last_until_batch(node):
    job = start_unverified_job(node, disk_bytes=10 * GIB, owner="bob")
    job.use_disk(100 * MIB)
    node.advance_clock(BATCH_DELAY_SECONDS - 1)
    assert job.hold_request is None
    node.advance_clock(2)
    assert job.is_frozen or job.outcome
    entries = node.journal.find_entries("confined")
    assert [(e["owner"], e.get("verified")) for e in entries[:1]] == [("bob", "false")]
    assert [e["owner"] for e in node.journal.find_entries("exceeded")] == ["alice"]


@pytest.mark.parametrize(
    "grow", [lambda job: job.use_disk(GIB + MIB), lambda job: job.use_memory(GIB + MIB)]
)
def test_unverified_job_is_verified_when_it_passes_one_gib(node, grow):
    job = start_unverified_job(node, disk_bytes=10 * GIB, memory_mib=10_000)
    node.advance_clock(2)
    assert node.query_times == []
    grow(job)
    node.advance_clock(1.5)
    assert job.is_frozen or job.outcome


def test_ads_that_job_could_have_written_name_no_job(node):
    node.is_startd_running = False
    job = node.submit_job().spawn()
    node.now += 1
    job.write_ads(SLOT_DISK, owner="bob")
    node.advance_clock(1)
    assert (job.read_file("memory.max"), job.status.owner) == (str(SLOT_MEMORY), None)
    node.is_startd_running = True
    node.advance_clock(0)
    assert [e["owner"] for e in node.journal.find_entries("confined")] == ["alice"]


@pytest.mark.parametrize(
    ("before_read", "after_read"),
    [
        (lambda job: (job.sandbox_path / ".job.ad").unlink(), None),
        (lambda job: job.write_ads(SLOT_DISK, extra_slot_lines='Name = "slot9@node"\n'), None),
        (lambda job: job.write_ads(SLOT_DISK, extra_slot_lines='Disk = eval("1")\n'), None),
        (None, lambda job: job.write_ads(100 * SLOT_DISK)),
    ],
    ids=["missing", "other-slot", "unsafe-function", "changed"],
)
def test_missing_invalid_or_changed_ads_are_verified_at_once(node, before_read, after_read):
    job = node.submit_job()
    for step in (before_read, after_read):
        if step:
            step(job)
        node.advance_clock(0.01)
    job.spawn()
    node.advance_clock(1.1)
    assert (job.controller.view.is_verified, job.status.limits["disk"]) == (True, SLOT_DISK)


def test_restarted_daemon_keeps_first_ads_of_unverified_job(node):
    node.is_startd_running = False
    job = start_unverified_job(node)
    node.crash_daemon()
    job.write_ads(100 * SLOT_DISK)
    node.start_daemon().advance_clock(1)
    assert (job.status.limits["disk"], job.controller.view.is_verified) == (SLOT_DISK, False)


def test_spawn_is_found_after_lost_events_and_flood_is_rate_limited(node):
    job, listener = submit_unspawned_job(node), node.listeners[PROC_EVENT_UID]
    for _ in range(10 * MAX_EVENTS_PER_WINDOW):
        node.send_process_event(PROC_EVENT_UID, 1)
    job.spawn()
    listener.has_overflowed = True
    node.advance_clock(0)
    assert job.read_file("memory.max") == str(SLOT_MEMORY)
    assert len(listener.events) > 8 * MAX_EVENTS_PER_WINDOW


def test_spawns_and_forks_are_polled_without_process_connector(node):
    node.crash_daemon()
    node.failing_operations = {"connector"}
    job = submit_unspawned_job(node.start_daemon()).spawn()
    node.advance_clock(5)
    job.use_processes(9000)
    node.advance_clock(10)
    assert job.outcome == "held 101"
    assert "process connector" in node.journal.find_entries("not_enforced")[0]["message"]


def test_data_slot_over_limit_of_its_own_ads_is_not_reported_as_job(node):
    job = submit_unspawned_job(node)
    job.slot_attributes = "IsDataSlot = true"
    job.use_disk(100 * MIB)
    node.advance_clock(20)
    job.end("completed")
    node.advance_clock(1)
    assert [entry["event"] for entry in node.journal.entries] == ["not_enforced"]


@pytest.mark.parametrize(("program", "is_job"), [(b"/bin/job", True), (b"/bin/prepare", False)])
def test_child_is_told_from_hook_only_after_its_exec(node, program, is_job):
    hook = {"SITE_HOOK_PREPARE_JOB": Definition("/bin/prepare", "site.conf")}
    node.daemon.apply_config(Config(node.config.definitions | hook))
    job = submit_unspawned_job(node).spawn()
    node.advance_clock(0.01)  # During an exec the command line is empty.
    assert not job.controller.view.has_spawned
    job.payload.files["cmdline"] = program + b"\0"
    node.advance_clock(1)
    assert job.controller.view.has_spawned == is_job


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_different_disk_is_reported_only_for_dynamic_slot(node, is_dynamic):
    job = start_unverified_job(node, disk_bytes=SLOT_DISK + MIB)
    job.slot_attributes = f"DynamicSlot = {is_dynamic}"
    node.advance_clock(BATCH_DELAY_SECONDS + 1)
    assert len(node.journal.find_entries("ads_differ")) == is_dynamic


def test_unverified_job_that_ran_unseen_is_not_held_for_its_output(node):
    node.crash_daemon()
    job = node.submit_job(attributes="JobPid = 7")
    job.use_disk(100 * MIB)
    node.now += 1
    node.is_startd_running = False
    node.start_daemon().advance_clock(1)
    job.monitor.request_scan()
    node.is_startd_running = True
    node.executor.run_pending()
    node.is_startd_running = False  # The second query is slower than the next scan.
    node.advance_clock(1)
    node.is_startd_running = True
    node.advance_clock(20)
    assert (job.outcome, [e["action"] for e in node.journal.find_entries("exceeded")]) == (
        None,
        ["none"],
    )


def test_understated_swap_allowance_causes_no_hold(node):
    node.set_settings(swap_limit_mb="MY.SwapMB ?: 0")
    node.meminfo["SwapFree"] = GIB
    job = start_unverified_job(node)
    job.slot_attributes = "SwapMB = 100"
    job.use_memory(150 * MIB)
    node.advance_clock(20)
    assert (job.outcome, job.is_frozen, job.is_throttled) == (None, False, False)
