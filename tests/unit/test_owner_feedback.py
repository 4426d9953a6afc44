"""Warnings, and the peaks in `.update.ad`, on the simulated node."""

import os
import signal

import classad2
import pytest
from asyncinotify import Inotify, Mask
from hypothesis import given
from hypothesis import strategies as st

from slotguard.condor.update_ad import create_update_ad, write_attributes
from slotguard.daemon.job_warnings import parse_signal
from slotguard.model.units import MIB

WARNED = 'SlotguardWarningSignal = "SIGUSR1"'
CATCHES_SIGUSR1 = b"SigCgt:\t0000000000000200\n"


def list_warnings(node):
    return [entry["resource"] for entry in node.journal.find_entries("warning")]


def read_peaks(job):
    ad = classad2.parseOne((job.sandbox_path / ".update.ad").read_text(), classad2.Parser.Old)
    return ad["SlotguardPeakMemoryUsage"], ad["SlotguardPeakDiskUsage"] // 1024


def test_each_limit_warns_once_and_only_job_that_asks_gets_signal(node):
    node.set_settings(file_limit="100", wall_time_limit="100", cpu_time_limit="100")
    job, other = node.start_job(attributes=WARNED), node.start_job()
    job.payload.files["status"] = other.payload.files["status"] = CATCHES_SIGUSR1
    for _ in range(2):
        job.file_count = 91
        job.write_file("cpu.stat", "usage_usec 91000000")
        job.use_memory(120 * MIB, raises_event=False)
        job.use_disk(37 * MIB)
        node.advance_clock(46)
        node.crash_daemon()
        node.start_daemon()
    assert sorted(list_warnings(node)) == [
        *("cpu_time", "disk", "files", "memory", "wall_time", "wall_time")
    ]
    assert set(node.sent_signals) == {(job.payload.stat.pid, signal.SIGUSR1)}


@pytest.mark.parametrize(("percent", "expected"), [("undefined", []), ("50", ["disk"])])
def test_warning_percent_is_a_setting(node, percent, expected):
    node.set_settings(warning_percent=percent)
    node.start_job().use_disk(39 * MIB if percent == "undefined" else 21 * MIB)
    node.advance_clock(1)
    assert list_warnings(node) == expected


def test_signal_waits_for_job_to_start_and_install_its_handler(node):
    job = node.submit_job(attributes=WARNED)
    node.advance_clock(1)
    job.use_disk(37 * MIB)
    node.advance_clock(20)
    job.spawn()
    node.advance_clock(3)
    assert (list_warnings(node), node.sent_signals) == (["disk"], [])
    job.payload.files["status"] = CATCHES_SIGUSR1
    node.advance_clock(1)
    assert len(node.sent_signals) == 1


def test_dry_run_sends_no_signal(node):
    node.set_settings(action='"log"')
    node.start_job(attributes=WARNED).use_disk(37 * MIB)
    node.advance_clock(30)
    assert (list_warnings(node), node.sent_signals) == (["disk"], [])


@pytest.mark.parametrize("value", ["SIGUSR1", "usr1", " SigUsr1 ", 10, "10"])
def test_signal_is_parsed_as_people_type_it(value):
    assert parse_signal(value) is signal.SIGUSR1


@given(st.one_of(st.text(), st.integers(), st.sampled_from(["KILL", "SIGSTOP", 9, None, "²"])))
def test_no_value_gives_signal_that_cannot_be_caught(value):
    assert parse_signal(value) in {None, *signal.Signals} - {signal.SIGKILL, signal.SIGSTOP}


def test_one_second_spike_is_in_update_ad_which_startd_has_replaced(node):
    job = node.start_job()
    node.advance_clock(100)
    job.use_memory(60 * MIB, raises_event=False)
    node.advance_clock(1)
    job.use_memory(MIB, raises_event=False)
    node.advance_clock(5)
    assert read_peaks(job) == (60, 0)
    (job.sandbox_path / ".update.ad").write_text("Cpus = 1\n")
    job.use_disk(30 * MIB)
    job.exit_payload()
    node.advance_clock(0)
    assert read_peaks(job) == (60, 30)
    assert (job.sandbox_path / ".update.ad").read_text().count("\n") == 3


@pytest.mark.parametrize("phase_seconds", [0.1, 0.4, 0.7])
def test_samples_of_running_job_leave_margin_for_late_daemon(node, phase_seconds):
    job = node.start_job()
    node.advance_clock(100)
    for size_mib, seconds in ((2, 1), (3, phase_seconds), (60, 0.55), (1, 1)):
        for _ in range(round(20 * seconds)):
            job.use_memory(size_mib * MIB, raises_event=False)
            node.advance_clock(0.05)
    assert read_peaks(job) == (60, 0)


def test_spike_just_after_write_of_update_ad_is_published_before_exit(node):
    job = node.start_job()
    node.advance_clock(100)
    job.use_memory(60 * MIB, raises_event=False)
    node.advance_clock(1)
    job.use_memory(80 * MIB, raises_event=False)
    node.advance_clock(1)
    assert read_peaks(job) == (80, 0)


def test_unchanged_peaks_raise_no_event_that_would_cause_disk_scan(tmp_path):
    create_update_ad(path := str(tmp_path / ".update.ad"))
    write_attributes(path, {"Usage": 1})
    with Inotify(sync_timeout=0) as inotify:
        inotify.add_watch(tmp_path, Mask.CLOSE_WRITE | Mask.MODIFY)
        write_attributes(path, {"Usage": 1})
        assert not list(inotify)
        write_attributes(path, {"Usage": 2})
        assert list(inotify)


@pytest.mark.parametrize(
    "plant",
    [os.symlink, os.link, lambda _, path: os.mkfifo(path), lambda t, p: os.symlink(f"{t}2", p)],
    ids=["symlink", "hard-link", "fifo", "dangling"],
)
def test_job_cannot_redirect_write_of_update_ad(tmp_path, plant):
    (target := tmp_path / "target").write_text("unchanged")
    plant(target, path := str(tmp_path / ".update.ad"))
    create_update_ad(path)
    write_attributes(path, {"Usage": 1})
    assert (target.read_text(), len(os.listdir(tmp_path))) == ("unchanged", 2)


@pytest.mark.parametrize(("version", "has_retry"), [("25.0.13", False), ("25.14.1", True)])
def test_reason_names_retry_command_if_submitter_has_it(node, version, has_retry):
    job = node.start_job(attributes=f'CondorVersion = "$CondorVersion: {version} $"')
    job.use_disk(50 * MIB)
    node.advance_clock(10)
    assert ("retry_request_disk = 100M" in job.hold_reason) == has_retry


@pytest.mark.parametrize(
    ("file_count", "has_drop_in", "suspends"),
    [(1000, True, True), (1_000_000, True, False), (1000, False, False)],
)
def test_job_is_suspended_only_for_quick_report_before_startds_hold(
    node, file_count, has_drop_in, suspends
):
    node.has_drop_in = has_drop_in
    job = node.start_job()
    job.file_count = file_count
    job.use_disk(50 * MIB)
    node.advance_clock(10)
    assert (job.outcome[:4], set(node.suspension_requests)) == ("held", {suspends})
