import json
import math
import re
from unittest.mock import Mock

import click
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from slotguard import SlotguardError, TemporaryError
from slotguard.cli import COMMAND_NAMES, client, main
from slotguard.condor.config import Config
from slotguard.condor.tools import run_command
from slotguard.doctor.policy import check_slot_disk
from slotguard.model.events import Event
from slotguard.policy.settings import list_setting_names
from slotguard.reporting.summary import LogHistogram
from slotguard.resources import SPECS
from tests.node.image import PROJECT

from .helpers import make_ads


def run_cli(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_command_help_contains_example(command):
    assert "Example" in run_cli(command, "--help").output


def test_offline_explain_applies_setting_override(tmp_path):
    (tmp_path / "slot").write_text("Memory = 2048\nDisk = 4278313.0\nCpus = 1\n")
    (tmp_path / "job").write_text("RequestDisk = 1000\n")
    files = ("--machine-ad", str(tmp_path / "slot"), "--job-ad", str(tmp_path / "job"))
    result = run_cli(
        "explain", *files, "--set", "SLOTGUARD_DISK_LIMIT_KB = 2 * RequestDisk", "--json"
    )
    disk = json.loads(result.output)["jobs"][0]["policy"]["disk"]
    assert (disk["limit"], disk["reads"]) == (2_048_000, {"TARGET.RequestDisk": "1000"})


def test_explain_names_attribute_that_neither_ad_has(tmp_path):
    (tmp_path / "ad").write_text("Memory = 2048\nMaxRuntime = 60\n")
    files = ("--machine-ad", str(tmp_path / "ad"), "--job-ad", str(tmp_path / "ad"))
    setting = "--set=SLOTGUARD_WALL_TIME_LIMIT = TARGET.MaxRunitme ?: undefined"
    assert "so undefined: TARGET.MaxRunitme" in run_cli("explain", *files, setting).output


@pytest.mark.parametrize(("error_type", "status"), [(SlotguardError, 78), (TemporaryError, 75)])
def test_daemon_exits_78_only_if_retry_cannot_help(monkeypatch, error_type, status):
    monkeypatch.setattr("slotguard.daemon.main.run_daemon", Mock(side_effect=error_type("cause")))
    assert run_cli("daemon").exit_code == status


def test_tool_timeout_is_temporary():
    with pytest.raises(TemporaryError, match="sleep gave no answer in 0 s"):
        run_command("sleep", "60", timeout_seconds=0)


def test_status_fits_100_columns_and_respects_no_color(monkeypatch):
    limits = dict.fromkeys(SPECS, 1000 * 2**20) | {"wall_time": 80 * 3600, "cpu": 16}
    job = {"job": "1234567.123", "owner": "a" * 30, "slot": "slot1_256@node", "state": "bursting"}
    job |= {"limits": limits, "usage": limits, "only_logged": [], "exceeded": {}, "verified": True}
    response = {
        "jobs": [job | {"not_enforced": ["x " * 99], "requested": {}}],
        "health_errors": [],
        "settings_problem": None,
        "version": "1",
    }
    monkeypatch.setattr(client, "send_request", lambda _: response)
    colored_output = run_cli("status", color=True).output
    assert max(map(len, click.unstyle(colored_output).splitlines())) <= 100
    assert run_cli("status", color=True, env={"NO_COLOR": "1"}).output == click.unstyle(
        colored_output
    )
    assert colored_output != click.unstyle(colored_output)


@given(st.lists(st.integers(0, 2**50), min_size=1))
def test_histogram_quantile_is_upper_bound_within_one_percent(amounts):
    histogram = LogHistogram()
    for amount in amounts:
        histogram.add_value(amount)
    exact_quantile = sorted(amounts)[math.ceil(0.95 * len(amounts)) - 1]
    assert exact_quantile <= histogram.get_quantile(0.95) <= exact_quantile * 1.011


def test_doctor_reports_negative_disk_and_oversized_slots():
    rounding = "MODIFY_REQUEST_EXPR_REQUESTDISK = quantize(RequestDisk, {80000})\n # at: site\n"
    slots = [
        make_ads('Name = "slot1@node"; Disk = -25210961', ""),
        make_ads('Name = "slot1_1@node"; DynamicSlot = true; Disk = 4278313', "RequestDisk = 1"),
    ]
    negative, oversized = check_slot_disk(Config.parse(rounding), slots)
    assert "slot1@node has a negative Disk" in negative.problem
    assert "has 4.1 GiB for 78.1 MiB" in oversized.problem


def test_every_event_and_setting_is_documented():
    catalog = (PROJECT / "systemd/slotguard.catalog").read_text()
    assert re.findall(r"^-- (\w+)", catalog, re.MULTILINE) == [event.message_id for event in Event]
    for page in ("docs/settings.md", "config/50-slotguard.conf"):
        assert set(re.findall(r"SLOTGUARD_\w+", (PROJECT / page).read_text())) == set(
            list_setting_names(SPECS)
        )


def test_carriage_return_in_output_does_not_start_line():
    assert run_command("printf", r"a\rb\n") == "a\rb\n"
