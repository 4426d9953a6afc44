"""Run the disk monitor on a temporary directory, with a simulated clock."""

import os
from unittest.mock import Mock

import pytest

from slotguard.disk import tree_scanner
from slotguard.disk.filesystem import Totals
from slotguard.disk.scan_schedule import DiskLimits, ScanSchedule
from slotguard.disk.usage_estimator import DiskUsage
from slotguard.model.units import GIB, MIB
from tests.node.disk_guarantee_check import BOUND_SECONDS, Job, check_guarantee, open_timeline


@pytest.fixture
def timeline(tmp_path):
    with open_timeline(tmp_path) as timeline:
        yield timeline


def add_throttle(job):
    throttle = Mock()
    job.get_throttle = lambda: throttle
    return throttle


@pytest.mark.parametrize("seed", [*range(7), 27, 34])
def test_random_programs_meet_guarantee(timeline, tmp_path, seed):
    check_guarantee(timeline, tmp_path, seed)


def test_idle_sandboxes_are_not_scanned(timeline, tmp_path):
    limits = DiskLimits(1000 * GIB)  # Other programs may write to this file system.
    jobs = [Job(timeline, tmp_path / str(index), limits, pids=[]) for index in range(8)]
    timeline.advance_clock(600)
    assert [job.monitor.scan_count for job in jobs] == [1] * 8
    assert timeline.monitor.run_next_step() == float("inf")


def test_violation_beside_255_jobs_is_reported_within_bound(timeline, tmp_path):
    *neighbours, job = (Job(timeline, tmp_path / str(index), pids=[]) for index in range(256))
    for index in range(1000):
        (job.root / str(index)).touch()
    timeline.advance_clock(10)
    for neighbour in neighbours:
        (neighbour.root / "log").touch()
    (job.root / "data").write_bytes(bytes(20 * MIB))
    timeline.advance_clock(BOUND_SECONDS)
    assert job.violation
    assert not any(neighbour.violation for neighbour in neighbours)


def test_growth_in_unwatched_directory_is_reported(timeline, tmp_path, monkeypatch):
    monkeypatch.setattr(tree_scanner, "MAX_CACHED_DIRECTORY_COUNT", 1)
    (path := tmp_path / "job/a/b").mkdir(parents=True)
    job = Job(timeline, tmp_path / "job")
    timeline.advance_clock(10)
    (path / "data").write_bytes(bytes(20 * MIB))
    timeline.advance_clock(BOUND_SECONDS)
    assert job.violation


def test_growth_through_outside_link_is_found_by_full_scan(timeline, tmp_path):
    job = Job(timeline, tmp_path / "job")
    (job.root / "data").touch()
    timeline.advance_clock(1)
    (link := tmp_path / "link").hardlink_to(job.root / "data")
    link.write_bytes(bytes(20 * MIB))
    link.unlink()
    timeline.advance_clock(30)
    assert job.violation


def test_job_that_keeps_moving_directory_is_throttled_and_reported(timeline, tmp_path, monkeypatch):
    def move_and_open(name, *arguments):
        if not throttle.acquire.called:
            os.rename(job.root / name, job.root / f"{name}x")
        return open_directory(name, *arguments)

    open_directory = tree_scanner.open_directory
    monkeypatch.setattr(tree_scanner, "open_directory", move_and_open)
    (tmp_path / "job/d").mkdir(parents=True)
    (tmp_path / "job/d/data").write_bytes(bytes(20 * MIB))
    throttle = add_throttle(job := Job(timeline, tmp_path / "job"))
    timeline.advance_clock(BOUND_SECONDS)
    assert job.violation
    assert throttle.release.call_count == throttle.acquire.call_count


def test_writer_is_throttled_before_end_of_long_scan(timeline, tmp_path, monkeypatch):
    def scan_forever(*_):
        while True:
            yield

    throttle = add_throttle(job := Job(timeline, tmp_path / "job"))
    monkeypatch.setattr(tree_scanner.TreeScanner, "scan_tree", scan_forever)
    with (job.root / "data").open("wb", buffering=0) as file:
        file.write(bytes(8 * MIB))
        timeline.advance_clock(0.15)
        assert not throttle.acquire.called
        file.write(bytes(12 * MIB))
        timeline.advance_clock(0.5)
    assert throttle.acquire.called
    assert not throttle.release.called


@pytest.mark.parametrize("total_mib", [15, 40], ids=["compliant", "violating"])
def test_steady_writer_is_stopped_at_its_limit_or_released(timeline, tmp_path, total_mib):
    throttle = add_throttle(job := Job(timeline, tmp_path / "job"))
    with (job.root / "data").open("wb", buffering=0) as file:
        while file.tell() < total_mib * MIB and not job.violation:
            if not job.monitor.held_throttle:
                file.write(bytes(MIB // 4))
            timeline.advance_clock(0.001)
        timeline.advance_clock(BOUND_SECONDS)
        assert file.tell() <= 17 * MIB
    assert bool(job.violation) == (total_mib > 16)
    assert throttle.release.call_count == throttle.acquire.call_count


def test_scan_that_hung_does_not_postpone_next_full_scan():
    schedule = ScanSchedule()
    schedule.record_scan(DiskUsage(MIB, 10), 100, 0, Totals())
    schedule.record_full_scan(100, cost_seconds=60, turnover=Totals())
    assert schedule.get_full_scan_time(Totals(), True, False, 1) == 105


def test_logging_job_is_rarely_searched_and_its_deleted_file_is_found(timeline, tmp_path):
    def append_to_log(seconds):
        for _ in range(round(seconds / 0.1)):
            log.write(b"line")
            timeline.advance_clock(0.1)

    job = Job(timeline, tmp_path / "job", DiskLimits(1000 * GIB), pids=[os.getpid()])
    job.list_pids = Mock(wraps=job.list_pids)
    with open(job.root / "log", "ab", buffering=0) as log:
        append_to_log(5)
        job.list_pids.reset_mock()
        append_to_log(20)
        assert job.list_pids.call_count <= 6
        job.monitor.set_limits(DiskLimits(10 * MIB), DiskLimits(10 * MIB))
        with open(job.root / "hidden", "wb", buffering=0) as file:
            os.unlink(file.name)
            file.write(bytes(20 * MIB))
            append_to_log(BOUND_SECONDS)
    assert job.violation


def test_full_scans_for_outside_writes_share_one_budget(timeline, tmp_path):
    limits, job_count, file_count, seconds = DiskLimits(GIB), 64, 1000, 600
    jobs = [Job(timeline, tmp_path / str(index), limits, pids=[]) for index in range(job_count)]
    for index in range(file_count):
        (jobs[0].root / str(index)).touch()
    timeline.advance_clock(1)
    schedule = jobs[0].monitor.schedule
    schedule.record_full_scan = Mock(wraps=schedule.record_full_scan)
    for _ in range(seconds // 10):
        timeline.monitor.filesystem.add_turnover(2 * GIB, 0)
        timeline.advance_clock(10)
    # A budget for each sandbox would allow one in 30 s.
    assert 1 <= schedule.record_full_scan.call_count <= 6
