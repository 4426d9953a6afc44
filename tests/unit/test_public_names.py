"""Pins every public name, and stored format 1, as of commit 692c73a.

The expected values are literals: add to them, but never change or remove one. A refactoring
changes only the adapters. tests/e2e/test_upgrade.py checks the same keys on a running daemon.
"""

import json
import os
import re
from dataclasses import fields

import click
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from slotguard.cli import main
from slotguard.model.resources import Outcome
from slotguard.model.status import JobExplanation, JobStatus, NodeStatus, PublicState
from slotguard.resources import SPECS

# Stored format 1, as written by commit 692c73a.

JOB_RECORD = """{
  "claim": {
    "slot": "slot1_1@node", "job_id": "12.0", "started": 1799359562, "owner": "alice",
    "schedd": "submit", "startd_holds": true, "held_run": "12.0@1799359562",
    "slot_ad": "[ Cpus = 1; Disk = 41984; Memory = 128 ]",
    "job_ad": "[ RequestCpus = 1; RequestDisk = 40960; RequestMemory = 128 ]"
  },
  "VIOLATION_KEY": {
    "resource": "disk", "limit": 42991616.0, "usage": 104857600.0,
    "reason": "Job went over its disk limit of 41 MiB."
  },
  "action": "evict",
  "exceeded": {"disk": "evict"},
  "peaks": {
    "memory": 3685744.0, "disk": 104857600.0, "files": 9.0, "swap": 0.0, "processes": 1.0,
    "wall_time": 15.42, "cpu_time": 0.9, "cpu": 0.61
  },
  "spawned": 121.89,
  "cpu_seconds": {"2466": 0.9},
  "said": [
    "ads checked", "CONFINED is confined: memory 128 MiB, swap 0 B, disk 41 MiB, processes 8192"
  ],
  "inherited": {"small_bytes": 4096, "large": {"131": 8388608}},
  "limits": {"memory": 134217728.0, "swap": 0.0, "disk": 42991616.0, "processes": 8192.0}
}""".replace("VIOLATION_KEY", "verdict")  # stored name
STORED_SETTINGS = r"""{
  "SLOTGUARD_MEMORY_LIMIT_MB": "Memory + 1", "SLOTGUARD_SWAP_LIMIT_MB": "0",
  "SLOTGUARD_DISK_LIMIT_KB": "RequestDisk", "SLOTGUARD_FILE_LIMIT": "100000",
  "SLOTGUARD_IO_READ_MBPS": "50", "SLOTGUARD_IO_WRITE_MBPS": "40",
  "SLOTGUARD_IO_READ_IOPS": "3000", "SLOTGUARD_IO_WRITE_IOPS": "2000",
  "SLOTGUARD_CPU_LIMIT": "Cpus", "SLOTGUARD_PROCESS_LIMIT": "512",
  "SLOTGUARD_CPU_TIME_LIMIT": "7200", "SLOTGUARD_WALL_TIME_LIMIT": "3600",
  "SLOTGUARD_ACTION": "\"evict\"", "SLOTGUARD_BURST": "true",
  "SLOTGUARD_METRICS_FILE": "/var/lib/slotguard.prom",
  "SLOTGUARD_HOLD_VIA": "schedd", "SLOTGUARD_HOLD_TIMEOUT": 120
}"""
EXCEEDED_RECORD = (
    '{"time":1799359750,"job":"12.0","owner":"alice","slot":"slot1_1@node","resource":"disk",'
    '"action":"evict","limit":42991616.0,"usage":104857600.0,'
    '"reason":"Job went over its disk limit of 41 MiB."}'
)
FINISHED_RECORD = (
    '{"time":1799359750,"job":"12.0","owner":"alice","slot":"slot1_1@node",'
    '"requested":{"memory":134217728,"disk":41943040,"cpu":1.0},'
    '"limits":{"memory":134217728,"disk":42991616,"processes":8192,"swap":0},'
    '"peaks":{"memory":3685744,"disk":104857600,"files":9,"processes":1,"cpu_time":0.9,'
    '"wall_time":15.42,"swap":0},"exceeded":{"disk":"evict"}}'
)
RECORD_TIME = 1799359750
JOB_KEY = "741-12031"

MESSAGE_IDS = {
    "started": "9d5ba4ae6d244b45b0edd9f520e1ea1c",
    "reloaded": "9967a544800d4d84a5f40257c597997e",
    "bad_settings": "be897a9272bc4e489b1a998905c9ea0a",
    "confined": "763c9453cbca4b658214b78321e9b6d7",
    "not_enforced": "269dbc581c8d40699cc1bbb5eafa664a",
    "ads_differ": "5779126d5bcc42ea8a195fd970de8546",
    "orphan": "5e8e4e32bfdc41a7b243a7731c55ce9a",
    "startd_silent": "94764ffd7ac3441e8f9b974fef36f6e3",
    "warning": "b7c1e0a45d2f4f6c8e93a1d07c6b52e4",
    "exceeded": "1a8422e4f00a4a3f8186b4700cc49f21",
    "bursting": "0c1f6f0d3b7e4c52a1d98e6b5f427a3c",
    "hold_sent": "4a8a6e3241db47768f352b08c9ffd54c",
    "hold_failed": "2eb94d78564c409eae857e2ddbb18a28",
    "finished": "2932abdc7eca4603af888c58b9975f52",
    "disk_shortage": "6d7199d1ce724fbb88883162f7f6624b",
    "fault": "a88d67dbcbc24697b1eb290d3f7748e4",
}
SUBCODES = {
    "processes": 101,
    "memory": 102,
    "cpu_time": 103,
    "wall_time": 103,
    "disk": 104,
    "files": 104,
}
JOB_STATES = {"unguarded", "starting", "running", "bursting", "holding", "evicting", "exited"}
VIOLATION_ACTIONS = {"hold", "evict", "log", "none", "htcondor"}
JOB_STATUS = JobStatus(
    *("12.0", "alice", "slot1_1@node", "running"),
    requested={"memory": 128 << 20},
    limits={"memory": 128 << 20, "disk": 40 << 20},
    usage={"memory": 64 << 20, "disk": 10 << 20},
    only_logged=[],
    verified=True,
    exceeded={},
    not_enforced=[],
)

# Adapters: all use of internal modules.


@pytest.fixture(autouse=True)
def isolate_from_host(monkeypatch, tmp_path):
    """Redirects the run directory, the sockets, the cgroup root and PATH to `tmp_path`."""
    monkeypatch.setattr("slotguard.cli.client.ROOT_SOCKET", tmp_path / "root-socket")
    monkeypatch.setattr("slotguard.cli.client.PUBLIC_SOCKET", tmp_path / "socket")
    monkeypatch.setattr("slotguard.linux.cgroup.ROOT", tmp_path / "cgroup")
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def state_store(tmp_path):
    from slotguard.daemon.state_store import StateStore

    yield (store := StateStore(tmp_path, tmp_path / "persistent", 0))
    store.close()


@pytest.fixture
def job_record(state_store, tmp_path):
    (tmp_path / "jobs" / JOB_KEY).write_text(JOB_RECORD)
    return state_store.load_record(JOB_KEY)


def save_job_record(state_store, key, record):
    state_store.save_record(key, record)


def reload_and_save_settings(state_store, path):
    settings = state_store.load_settings(SPECS)
    path.unlink()
    state_store.save_settings(settings)


def list_setting_names():
    from slotguard.policy import settings

    return settings.list_setting_names(SPECS)


def log_all_events(journal):
    from slotguard.model.events import Event

    for event in Event:
        journal.log(event, "message")


def log_violation(journal, record, action):
    from slotguard.daemon import job_events

    job_events.log_violation(journal, record.claim, record.violation, Outcome(action))


def log_job_end(journal, record):
    from slotguard.daemon.job_events import log_closing_record
    from slotguard.policy.settings import parse_settings

    log_closing_record(journal, record, parse_settings({}, SPECS))


def capture_journal(log_function, *arguments):
    """Returns the entries that `log_function(journal, *arguments)` sends to systemd."""
    from slotguard.reporting.journal import Journal

    entries, stderr = [], os.fstat(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("slotguard.reporting.journal.send_entry", entries.append)
        patch.setenv("JOURNAL_STREAM", f"{stderr.st_dev}:{stderr.st_ino}")
        patch.setattr("time.time", lambda: RECORD_TIME)
        journal = Journal()
        log_function(journal, *arguments)
        journal.flush()
    return entries


def write_metrics_file(path):
    from slotguard.reporting.metrics import write_metrics

    totals = {key: 0 for key, spec in SPECS.items() if spec.is_cumulative}
    write_metrics(str(path), SPECS, NodeStatus("1.0", None, [JOB_STATUS], []), totals, {}, {})


def send_job_attributes(feed):
    from slotguard.reporting.slot_attributes import build_slot_attributes

    feed.send_slot_attributes("slot1_1@node", build_slot_attributes(SPECS, JOB_STATUS), "12.0")


def send_health(feed):
    feed.send_health(0, (), {}, update_collector=False)


def send_hold(feed, record, resource_key):
    feed.send_hold(record.claim, "The reason.", SPECS[resource_key].subcode)


def capture_feed(directory, send_function, *arguments):
    """Returns the attributes that `send_function(feed, *arguments)` writes for the startd."""
    from slotguard.condor.feed import StartdFeed

    path = directory / "feed"
    path.touch()  # A regular file keeps what is written, and needs no reader.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.chown", lambda *_: None)
        send_function(StartdFeed(path, os.getuid()), *arguments)
    return dict(re.findall(r"^(Slotguard\w+) = (.*)$", path.read_text(), re.MULTILINE))


# Helpers that use only public interfaces.


def install_stub(directory, name, output):
    """The program prints `output`, and writes its arguments to NAME.arguments."""
    path = directory / name
    path.write_text(f"#!/bin/sh\necho \"$@\" > '{path}.arguments'\nprintf %s '{output}'\n")
    path.chmod(0o755)
    return directory / f"{name}.arguments"


def run_json_command(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.stdout.startswith("{"), result.output
    return json.loads(result.stdout)


def explain_offline(directory, settings):
    (directory / "slot.ad").write_text("Memory = 128\nDisk = 41984\nCpus = 2\n")
    (directory / "job.ad").write_text("RequestDisk = 40960\n")
    files = ["--machine-ad", directory / "slot.ad", "--job-ad", directory / "job.ad"]
    return run_json_command("explain", *files, *(f"--set={n} = {v}" for n, v in settings.items()))


def list_parameters(command):
    return {
        name if isinstance(parameter, click.Option) else parameter.metavar
        for parameter in command.params
        for name in parameter.opts
    }


def read_metric_labels(directory):
    """Returns the values of each label, by metric name and type."""
    write_metrics_file(path := directory / "slotguard.prom")
    metrics = {}
    for family in text_string_to_metric_families(path.read_text()):
        for sample in family.samples:
            labels = metrics.setdefault((sample.name, family.type), {})
            for name, value in sample.labels.items():
                labels.setdefault(name, set()).add(value)
    return metrics


def assert_contains(actual, expected):
    """A stored object may gain keys, and must keep the others with their values."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        assert sorted(actual) == sorted(expected)
    else:
        assert actual == expected


# Settings and commands.


def test_setting_names():
    assert set(list_setting_names()) == {
        *("SLOTGUARD_MEMORY_LIMIT_MB", "SLOTGUARD_SWAP_LIMIT_MB", "SLOTGUARD_DISK_LIMIT_KB"),
        *("SLOTGUARD_FILE_LIMIT", "SLOTGUARD_PROCESS_LIMIT", "SLOTGUARD_CPU_LIMIT"),
        *("SLOTGUARD_CPU_TIME_LIMIT", "SLOTGUARD_WALL_TIME_LIMIT"),
        *("SLOTGUARD_IO_READ_MBPS", "SLOTGUARD_IO_WRITE_MBPS"),
        *("SLOTGUARD_IO_READ_IOPS", "SLOTGUARD_IO_WRITE_IOPS"),
        *("SLOTGUARD_ACTION", "SLOTGUARD_BURST", "SLOTGUARD_METRICS_FILE"),
        *("SLOTGUARD_HOLD_VIA", "SLOTGUARD_HOLD_TIMEOUT", "SLOTGUARD_WARNING_PERCENT"),
    }


def test_resource_keys_with_their_settings_and_units(tmp_path):
    policy = explain_offline(tmp_path, json.loads(STORED_SETTINGS))["jobs"][0]["policy"]
    assert {key: (limit["setting"], limit["limit"]) for key, limit in policy.items()} == {
        "memory": ("SLOTGUARD_MEMORY_LIMIT_MB", 129 << 20),
        "swap": ("SLOTGUARD_SWAP_LIMIT_MB", 0),
        "disk": ("SLOTGUARD_DISK_LIMIT_KB", 40960 << 10),
        "files": ("SLOTGUARD_FILE_LIMIT", 100000),
        "io_read": ("SLOTGUARD_IO_READ_MBPS", 50 << 20),
        "io_write": ("SLOTGUARD_IO_WRITE_MBPS", 40 << 20),
        "io_read_ops": ("SLOTGUARD_IO_READ_IOPS", 3000),
        "io_write_ops": ("SLOTGUARD_IO_WRITE_IOPS", 2000),
        "cpu": ("SLOTGUARD_CPU_LIMIT", 2),
        "processes": ("SLOTGUARD_PROCESS_LIMIT", 512),
        "cpu_time": ("SLOTGUARD_CPU_TIME_LIMIT", 7200),
        "wall_time": ("SLOTGUARD_WALL_TIME_LIMIT", 3600),
    }


@pytest.mark.parametrize(
    ("action", "route"), [("hold", "auto"), ("evict", "startd"), ("log", "schedd")]
)
def test_setting_keywords_and_slotguard_resource_attribute(action, route, tmp_path):
    settings = {
        "SLOTGUARD_ACTION": f'SlotguardResource == "disk" ? "{action}" : "log"',
        "SLOTGUARD_HOLD_VIA": route,
    }
    policy = explain_offline(tmp_path, settings)["jobs"][0]["policy"]
    assert (policy["disk"]["action"], policy["memory"]["action"]) == (action, "log")


def test_commands_and_options():
    context = click.Context(main, **main.context_settings)
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    assert list_parameters(main) == {"--version"}
    assert set(main.get_help_option_names(context)) == {"-h", "--help"}
    assert {name: list_parameters(command) for name, command in commands.items()} == {
        "status": {"--watch", "--pool", "--json", "--sort"},
        "explain": {"[JOB|SLOT]", "--machine-ad", "--job-ad", "--set", "--json"},
        "doctor": {"--json", "--fail-on"},
        "history": {"[JOB|SLOT]", "--resource", "--owner", "--since", "--directory", "--json"},
        "report": {"--owner", "--since", "--directory", "--json", "--by", "--set", "--pool"},
        "validate": {None},
        "reload": set(),
        "daemon": set(),
        "release": {"--for-good"},
        "install": set(),
        "uninstall": set(),
    }
    (option,) = (p for p in commands["history"].params if "--resource" in p.opts)
    assert set(option.type.choices) == set(SUBCODES)


# JSON output.


def test_offline_explain_keys(tmp_path):
    output = explain_offline(tmp_path, {})
    assert set(output) == {"jobs"}
    assert set(output["jobs"][0]) == {"policy", "not_enforced"}
    assert set(output["jobs"][0]["policy"]["disk"]) == {
        *("limit", "setting", "expression", "origin", "reads", "action", "may_burst", "problem"),
        "unresolved",
    }


def test_pool_status_keys_and_queried_attributes(tmp_path):
    rows = [
        "a\t1.0\tok\ttrue\t1\t2\t3\t4\n",
        "b\t1.0\tstale\tfalse\t0\t0\t0\t0\n",
        "c\tundefined\tabsent\tfalse\t0\t0\t0\t0\n",
        "d\t1.0\tunhealthy\tfalse\t0\t0\t0\t0\n",
        "d\t1.0\tok\tfalse\t0\t0\t0\t0\n",
    ]
    arguments = install_stub(tmp_path, "condor_status", "".join(rows))
    nodes = run_json_command("status", "--pool")["nodes"]
    assert [node["health"] for node in nodes] == ["ok", "stale", "absent", "unhealthy"]
    assert nodes[0] == {
        **{"node": "a", "health": "ok", "version": "1.0", "jobs": 1},
        "usage": {"memory": 1 << 20, "disk": 3 << 10},
        "limits": {"memory": 2 << 20, "disk": 4 << 10},
    }
    assert set(re.findall(r"Slotguard\w+", arguments.read_text())) == {
        *("SlotguardHealthy", "SlotguardVersion", "SlotguardJobId", "SlotguardHealthyUntil"),
        *("SlotguardMemoryLimit", "SlotguardMemoryUsage"),
        *("SlotguardDiskLimit", "SlotguardDiskUsage"),
    }


def test_doctor_keys_check_names_and_levels(tmp_path, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    config = f"STARTD_ADDRESS_FILE = {tmp_path}/missing\n # at: site.conf, line 1\n"
    install_stub(tmp_path, "condor_config_val", config)
    output = run_json_command("doctor")
    assert set(output) == {"checks", "findings"}
    assert set(output["checks"]) == {
        *("cgroups", "io-device", "service", "settings", "drop-in", "hold-route"),
        *("site-holds", "slot-disk", "overcommit", "tmp", "orphans"),
        *("pressure", "metrics", "memory-policy"),
    }
    assert set(output["findings"][0]) == {"check", "level", "problem", "fix", "slot_type"}
    assert {finding["level"] for finding in output["findings"]} == {"error", "warning"}


def test_history_reads_format_1_exceeded_record(tmp_path):
    arguments = install_stub(tmp_path, "journalctl", EXCEEDED_RECORD)
    output = run_json_command("history", "--directory", tmp_path)
    assert output == {"violations": [json.loads(EXCEEDED_RECORD)]}
    assert f"MESSAGE_ID={MESSAGE_IDS['exceeded']}" in arguments.read_text()


def test_report_reads_format_1_finished_record(tmp_path):
    arguments = install_stub(tmp_path, "journalctl", FINISHED_RECORD)
    unknown = {"is_lower_bound": True, "unused": None, "unused_ratio": None}
    assert run_json_command("report", "--directory", tmp_path) == {
        "owners": [
            {
                **{"owner": "alice", "jobs": 1, "stopped": 1, "would_stop": 0},
                **{"would_stop_by_resource": {}, "cpu_efficiency": 0.058},
                "memory": {"requested": 134217728, "used": 3685744, "fits_95": 3685744} | unknown,
                "disk": {"requested": 41943040, "used": 104857600, "fits_95": 104857600} | unknown,
            }
        ],
        "silent_schedds": {},
        "unresolved": [],
    }
    assert f"MESSAGE_ID={MESSAGE_IDS['finished']}" in arguments.read_text()


def test_job_states():
    assert set(PublicState) == JOB_STATES


def test_status_and_explain_keys():
    status = NodeStatus("1.0", None, [JOB_STATUS], []).to_json()
    assert set(status) == {"version", "settings_problem", "jobs", "health_errors"}
    assert set(status["jobs"][0]) == {
        *("job", "owner", "slot", "state", "limits", "usage"),
        *("only_logged", "exceeded", "not_enforced", "verified", "requested"),
    }
    assert {field.name for field in fields(JobExplanation)} - set(status["jobs"][0]) == {
        *("sandbox", "policy", "reason", "largest_files", "largest_processes", "sub_cgroups")
    }


# The journal.


def test_event_names_and_message_ids():
    entries = capture_journal(log_all_events)
    assert {entry["SLOTGUARD_EVENT"]: entry["MESSAGE_ID"] for entry in entries} == MESSAGE_IDS
    assert {entry["SYSLOG_IDENTIFIER"] for entry in entries} == {"slotguard"}


@pytest.mark.parametrize("action", sorted(VIOLATION_ACTIONS))
def test_exceeded_entry_fields_and_record(job_record, action):
    (entry,) = capture_journal(log_violation, job_record, action)
    record = json.loads(entry.pop("SLOTGUARD_RECORD"))
    assert_contains(record, json.loads(EXCEEDED_RECORD) | {"action": action})
    assert {name: value for name, value in entry.items() if name.startswith("SLOTGUARD_")} == {
        "SLOTGUARD_EVENT": "exceeded",
        "SLOTGUARD_JOB": "12.0",
        "SLOTGUARD_OWNER": "alice",
        "SLOTGUARD_SLOT": "slot1_1@node",
        "SLOTGUARD_RESOURCE": "disk",
        "SLOTGUARD_ACTION": action,
        "SLOTGUARD_LIMIT": "42991616",
        "SLOTGUARD_USAGE": "104857600",
    }


def test_finished_entry_fields_and_record(job_record):
    (entry,) = capture_journal(log_job_end, job_record)
    assert_contains(json.loads(entry.pop("SLOTGUARD_RECORD")), json.loads(FINISHED_RECORD))
    assert {name: value for name, value in entry.items() if name.startswith("SLOTGUARD_")} == {
        "SLOTGUARD_EVENT": "finished",
        "SLOTGUARD_JOB": "12.0",
        "SLOTGUARD_OWNER": "alice",
        "SLOTGUARD_SLOT": "slot1_1@node",
    }


# Metrics and slot attributes.


def test_metric_names_types_and_labels(tmp_path):
    assert read_metric_labels(tmp_path) == {
        ("slotguard_info", "gauge"): {"version": {"1.0"}},
        ("slotguard_heartbeat_timestamp_seconds", "gauge"): {},
        ("slotguard_settings_valid", "gauge"): {},
        ("slotguard_jobs_not_enforced", "gauge"): {},
        ("slotguard_jobs", "gauge"): {"state": JOB_STATES},
        ("slotguard_limit_bytes", "gauge"): {"resource": {"memory", "swap", "disk"}},
        ("slotguard_usage_bytes", "gauge"): {"resource": {"memory", "swap", "disk"}},
        ("slotguard_requested_bytes", "gauge"): {"resource": {"memory", "swap", "disk"}},
        **{(f"slotguard_{n}_cores", "gauge"): {} for n in ("requested", "limit", "usage")},
        ("slotguard_healthy", "gauge"): {},
        ("slotguard_io_bytes_per_second", "gauge"): {"resource": {"io_read", "io_write"}},
        ("slotguard_used_bytes_total", "counter"): {"resource": {"remote_read", "remote_write"}},
        ("slotguard_used_seconds_total", "counter"): {"resource": {"cpu_time"}},
        ("slotguard_violations_total", "counter"): {
            "resource": set(SUBCODES),
            "action": VIOLATION_ACTIONS,
        },
        ("slotguard_troubles_total", "counter"): {
            "event": {"hold_failed", "startd_silent", "disk_shortage", "fault"}
        },
    }


def test_job_slot_attributes_and_units(tmp_path):
    assert capture_feed(tmp_path, send_job_attributes) == {
        "SlotguardJobId": '"12.0"',
        "SlotguardState": '"running"',
        "SlotguardMemoryLimit": "128",
        "SlotguardMemoryUsage": "64",
        "SlotguardDiskLimit": "40960",
        "SlotguardDiskUsage": "10240",
    }


def test_health_slot_attributes(tmp_path):
    assert set(capture_feed(tmp_path, send_health)) == {"SlotguardVersion", "SlotguardHealthyUntil"}


@pytest.mark.parametrize(("resource_key", "subcode"), SUBCODES.items())
def test_hold_attributes_and_subcodes(job_record, resource_key, subcode, tmp_path):
    assert capture_feed(tmp_path, send_hold, job_record, resource_key) == {
        "SlotguardHeldRun": '"12.0@1799359562"',
        "SlotguardHoldReason": '"The reason."',
        "SlotguardHoldSubCode": str(subcode),
        "SlotguardHoldSuspends": "False",
    }


# Files under /run/slotguard.


def test_format_1_job_record_loads_completely(state_store, job_record, tmp_path):
    save_job_record(state_store, "1-1", job_record)
    assert_contains(json.loads((tmp_path / "jobs/1-1").read_text()), json.loads(JOB_RECORD))


def test_format_1_settings_load_completely(state_store, tmp_path):
    (path := tmp_path / "settings").write_text(STORED_SETTINGS)
    reload_and_save_settings(state_store, path)
    assert_contains(json.loads(path.read_text()), json.loads(STORED_SETTINGS))
