"""`slotguard report`, on records in place of the journal."""

import json

import classad2
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from slotguard.cli import main
from slotguard.cli.report import build_replay
from slotguard.condor.read_history import build_record
from slotguard.model.units import MIB
from slotguard.policy.expressions import Ads
from slotguard.policy.job_policy import JobPolicy
from slotguard.policy.settings import Definition, parse_settings
from slotguard.reporting.summary import MAX_ROW_COUNT, summarize_records
from slotguard.resources import SPECS


def make_record(disk_mib=10, exceeded=None, **attributes):
    return {
        **{"time": 1, "job": "1.0", "owner": "alice", "slot": "slot1", "limits": {}},
        "requested": {"memory": 128 * MIB, "disk": 40 * MIB, "cpu": 2},
        "peaks": {"memory": 32 * MIB, "disk": disk_mib * MIB, "cpu_time": 50, "wall_time": 100},
        "exceeded": exceeded or {},
        "attributes": {f"TARGET.{name}": value for name, value in attributes.items()},
    }


@pytest.fixture
def run_report(monkeypatch, tmp_path):
    def run(records, *arguments):
        monkeypatch.setattr("slotguard.cli.report.read_closing_records", lambda *_, **__: records)
        result = CliRunner().invoke(main, ["report", f"--directory={tmp_path}", *arguments])
        return (
            json.loads(result.output) if "--json" in arguments else " ".join(result.output.split())
        )

    return run


def test_conclusion_counts_runs_and_does_not_assume_dry_run(run_report):
    records = [make_record(41, {"disk": "hold"})] * 19 + [make_record(50, {"disk": "log"})]
    assert run_report(records).endswith(
        "19 of 20 runs were stopped. Enforcing the limits that were only logged would stop 1 of 20"
        " runs (5.0%): 1 for disk."
    )


def test_peak_of_job_that_htcondor_killed_is_lower_bound(run_report):
    assert "32M+" in run_report([make_record(exceeded={"memory": "htcondor"})])
    assert "+" not in run_report([make_record()])


def test_groups_have_cpu_efficiency_and_unused_requests(run_report):
    records = [
        make_record(10, AcctGroup="a\x1b"),
        make_record(30, AcctGroup="a\x1b"),
        make_record(),
    ]
    unset, group = run_report(records, "--by=group", "--json")["groups"]
    assert (unset["group"], group["group"], group["cpu_efficiency"]) == ("(none)", "a%1B", 0.25)
    assert (group["disk"]["unused"], group["memory"]["unused_ratio"]) == (20 * MIB, 0.75)


def test_row_count_is_bounded():
    records = (make_record(JobBatchName=str(index)) for index in range(2 * MAX_ROW_COUNT))
    assert len(summarize_records(records, SPECS, "batch")) == MAX_ROW_COUNT + 1


def test_replay_counts_by_resource_and_names_missing_attribute(run_report):
    records = [make_record(45), make_record(50, MaxRuntime=60), make_record(1, {"files": "log"})]
    del records[0]["attributes"]  # as in format 1
    settings = (
        "--set=SLOTGUARD_DISK_LIMIT_KB = (TARGET.Margin ?: 1.2) * Disk",
        "--set=SLOTGUARD_WALL_TIME_LIMIT = TARGET.MaxRuntime ?: undefined",
    )
    report = run_report(records, *settings, "--json")
    (row,) = report["owners"]
    assert (row["would_stop"], report["unresolved"]) == (2, ["margin"])
    assert row["would_stop_by_resource"] == {"disk": 1, "wall_time": 1, "files": 1}
    action = '--set=SLOTGUARD_ACTION = SlotguardResource == "disk" ? "hold" : "log"'
    assert run_report(records, *settings, action).endswith("1 of 3 runs (33.3%): 1 for disk.")
    assert "cannot be replayed" in run_report(records, "--set=SLOTGUARD_CPU_LIMIT = 1")


@given(
    st.sampled_from(["TARGET.X", "X ?: 90", "2 * X", 'Owner == "alice" ? X : 5', "min({X, 150})"]),
    st.one_of(st.none(), st.integers(-5, 300), st.sampled_from(["60", "x", True, 1.5])),
)
def test_replay_agrees_with_daemon(text, value):
    name, attributes = "SLOTGUARD_WALL_TIME_LIMIT", {} if value is None else {"X": value}
    ads = Ads(classad2.ClassAd(), classad2.ClassAd(attributes | {"Owner": "alice"}))
    policy = JobPolicy(parse_settings({name: Definition(text, "")}, SPECS), ads)
    expected = ["wall_time"] * (policy.get_amounts().get("wall_time", 1000) < 100)
    assert build_replay([f"{name} = {text}"]).find_violations(make_record(**attributes)) == expected


def test_history_ad_becomes_record_with_true_peak_first():
    ad = classad2.ClassAd("""[
        ClusterId = 3; ProcId = 0; Owner = "bob"; RequestMemory = 2 * 64; MemoryUsage = 5;
        SlotguardPeakMemoryUsage = 130; DiskUsage = 7; LastHoldReasonCode = 34; AcctGroup = {}
    ]""")
    record = build_record(ad, ["AcctGroup"])
    assert (record["job"], record["requested"]) == ("3.0", {"memory": 128 * MIB})
    assert (record["peaks"]["memory"], record["peaks"]["disk"]) == (130 * MIB, 7 * 1024)
    assert (record["exceeded"], record["attributes"]) == ({"memory": "htcondor"}, {})
