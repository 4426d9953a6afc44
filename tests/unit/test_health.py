"""The heartbeat: health, free capacity and reconfigs, on the simulated node."""

import os
from types import SimpleNamespace

import pytest

from slotguard.condor.config import Config
from slotguard.daemon.heartbeat import Heartbeat
from slotguard.doctor import node as node_checks
from slotguard.doctor import policy as policy_checks
from slotguard.model.units import MIB
from slotguard.policy.settings import Definition

from .helpers import make_ads
from .simulation import DROP_IN_CONFIG


def start_heartbeat(node, on_reconfig=lambda: None):
    Heartbeat(node.daemon, node.controllers.values(), on_reconfig).start()
    node.advance_clock(1)


def is_healthy(node):
    expiry_time, slot_types, _ = node.fed_attributes["health"]
    assert bool(node.daemon.health_errors) == bool(slot_types or not expiry_time)
    return not node.daemon.health_errors


def make_config(**values):
    return Config({name: Definition(value, "site.conf") for name, value in values.items()})


@pytest.mark.parametrize(
    ("override", "slot_types"), [("SLOT_TYPE_2_WANT_HOLD", [2]), ("PREEMPT", [])]
)
def test_policy_that_prevents_holds_is_unhealthy_and_updates_collector(node, override, slot_types):
    start_heartbeat(node)
    node.advance_clock(15)
    assert (is_healthy(node), node.fed_attributes["health"][2]) == (True, False)
    node.extra_config = DROP_IN_CONFIG | {override: "false"}
    node.set_settings()
    node.advance_clock(5)
    assert (is_healthy(node), node.fed_attributes["health"][1:]) == (False, (slot_types, True))
    assert "site.conf" in node.journal.find_entries("not_enforced")[0]["message"]


def test_failing_queries_and_unread_feed_are_unhealthy_until_they_recover(node, monkeypatch):
    monkeypatch.setattr(node.daemon, "log_exception", lambda _: None)
    start_heartbeat(node)
    for operation in ("query", "feed"):
        node.failing_operations.add(operation)
        node.daemon.claims.request_claim("", lambda _: None, is_urgent=True)
        node.advance_clock(45)
        assert [finding.check for finding in node.daemon.health_errors] == ["hold-route"]
        node.failing_operations.clear()
        node.advance_clock(45)
        assert is_healthy(node)


def test_purged_configuration_keeps_last_settings(node):
    node.set_settings(action='"log"')
    node.extra_config = {}
    node.set_settings()
    node.crash_daemon()
    job = node.start_daemon().start_job()
    assert ("disk" in job.status.only_logged, bool(node.daemon.health_errors)) == (True, True)


def test_rewritten_address_file_is_a_reconfig(node):
    (path := node.directory / "address").touch()
    node.extra_config = DROP_IN_CONFIG | {"STARTD_ADDRESS_FILE": str(path)}
    node.set_settings()
    reconfig_times = []
    start_heartbeat(node, lambda: reconfig_times.append(node.now))
    node.advance_clock(60)
    os.utime(path, (1, 1))
    node.advance_clock(60)
    assert len(reconfig_times) == 1


@pytest.mark.parametrize(
    ("start_seconds", "unread_seconds", "expected_count"), [(15, 15, 0), (100, 60, 1)]
)
def test_unread_feed_is_logged_only_after_startd_has_had_time_to_start(
    node, start_seconds, unread_seconds, expected_count
):
    path = node.directory / "address"
    node.extra_config = DROP_IN_CONFIG | {"STARTD_ADDRESS_FILE": str(path)}
    node.set_settings()
    node.failing_operations.add("feed")
    start_heartbeat(node)
    node.advance_clock(start_seconds)
    path.touch()
    node.advance_clock(unread_seconds)
    node.failing_operations.clear()
    node.advance_clock(60)
    assert len(node.journal.find_entries("not_enforced")) == expected_count


def test_late_heartbeat_is_no_sign_of_unread_feed(node):
    (path := node.directory / "address").touch()
    node.extra_config = DROP_IN_CONFIG | {"STARTD_ADDRESS_FILE": str(path)}
    node.set_settings()
    start_heartbeat(node)
    node.now += 30
    node.advance_clock(1)
    assert not node.journal.find_entries("not_enforced")


def test_available_disk_is_free_space_less_what_jobs_may_still_use(node, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100 * MIB))
    node.extra_config = DROP_IN_CONFIG | {"SLOT2_EXECUTE": str(node.directory / "missing")}
    node.set_settings()
    node.start_job(), node.start_job().use_disk(30 * MIB)
    node.advance_clock(2)
    start_heartbeat(node)
    text = str(node.fed_attributes["node"]["SlotguardDiskAvailable"])
    values = [make_ads(f"SlotID = {slot_id}").evaluate(text) for slot_id in (1, 2)]
    assert values == [50 * 1024, None]


def test_doctor_finds_soft_memory_policy_and_disk_usage_hold():
    config = make_config(BASE_CGROUP="htcondor", CGROUP_MEMORY_LIMIT_POLICY="soft")
    (finding,) = policy_checks.check_memory_policy(config)
    assert "SLOTGUARD_BURST" in finding.fix
    config = make_config(WANT_HOLD="DiskUsage > Disk", PREEMPT="DiskUsage > Disk")
    (finding,) = policy_checks.check_site_holds(config)
    assert "sparse" in finding.problem


def test_doctor_finds_missing_pressure_file_and_unwritable_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr(node_checks, "PRESSURE_PATH", tmp_path / "missing")
    assert "psi=1" in next(node_checks.check_pressure()).fix
    paths = (f"{tmp_path}/a.prom", f"{tmp_path}/missing/a.prom", "/etc/a.prom")
    configs = (make_config(SLOTGUARD_METRICS_FILE=path) for path in paths)
    assert [len([*node_checks.check_metrics(config)]) for config in configs] == [0, 1, 1]
