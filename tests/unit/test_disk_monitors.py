"""Run `FilesystemMonitor` and `SandboxMonitor` on a temporary directory, with a fake job."""

import errno
import gc
import os
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from slotguard.disk.directory import Directory
from slotguard.disk.filesystem_monitor import FilesystemMonitor
from slotguard.disk.monitor_threads import MonitorThreads
from slotguard.disk.scan_schedule import DiskLimits
from slotguard.disk.tree_scanner import TreeScanner
from slotguard.model.units import MIB

TIMEOUT_SECONDS = 20
LIMITS = DiskLimits(max_bytes=4 * MIB)
NO_LIMITS = DiskLimits()


class FakeThrottle:
    def __init__(self):
        self.holders = set()
        self.acquire_count = self.refill_count = 0

    def refill_quota(self):
        self.refill_count += 1

    def acquire(self, holder):
        self.holders.add(holder)
        self.acquire_count += 1

    def release(self, holder):
        was_held = holder in self.holders
        self.holders.discard(holder)
        return was_held


class FakeJob:
    """A job whose only process is this one. Each scan under its throttle calls `scan_hook`."""

    def __init__(self, path):
        self.path = path
        self.throttle = FakeThrottle()
        self.violations, self.errors = [], []
        self.was_throttled_at_violation = False
        self.scan_hook = lambda: None

    def list_pids(self):
        return [os.getpid()]

    def get_owner_uid(self):
        return os.getuid()

    def get_throttle(self):
        return self.throttle

    def on_violation(self, usage):
        self.was_throttled_at_violation = bool(self.throttle.holders)
        self.violations.append(usage)

    def on_error(self, error):
        self.errors.append(error)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"condition is false after {TIMEOUT_SECONDS} s"
        time.sleep(0.002)


def wait_until_idle(monitor):
    wait_until(lambda: monitor.get_due_time() > time.monotonic() + 1 and not monitor.held_throttle)


def wait_for_scan(monitor):
    scan_count = monitor.scan_count
    monitor.request_scan()
    wait_until(lambda: monitor.scan_count > scan_count)


def list_descriptors():
    """Return the open descriptors, as (number, target)."""
    descriptors = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            descriptors.add((int(name), os.readlink(f"/proc/self/fd/{name}")))
    return descriptors


def is_open(path):
    return any(target == str(path) for _, target in list_descriptors())


def count_directory_records():
    return sum(type(instance) is Directory for instance in gc.get_objects())


@contextmanager
def open_directory(path):
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def block_scans(job):
    """Simulate a hung file system. Yield an event that is set once a scan blocks."""
    blocked, resumed = threading.Event(), threading.Event()

    def block_scan():
        blocked.set()
        resumed.wait()

    job.scan_hook = block_scan
    try:
        yield blocked
    finally:
        resumed.set()


def create_filesystem_monitor(path):
    with open_directory(path) as fd:
        monitor = FilesystemMonitor(fd, lambda event: None)
    monitor.threads = MonitorThreads(monitor)
    return monitor


def add_job(filesystem_monitor, job, used_bytes=0):
    """Return the monitor of `job`, after its first scan has found a file of `used_bytes`."""
    (job.path / "data").write_bytes(bytes(used_bytes))
    with open_directory(job.path) as fd:
        monitor = filesystem_monitor.add(fd, job)
    wait_until(lambda: monitor.scan_count)
    wait_until_idle(monitor)
    return monitor


@pytest.fixture(autouse=True)
def check_for_leaks():
    """Disable garbage collection, and require each test to leave no descriptor or thread."""
    gc.disable()
    descriptors, threads = list_descriptors(), set(threading.enumerate())
    try:
        yield
        wait_until(lambda: set(threading.enumerate()) <= threads)
        assert list_descriptors() <= descriptors
    finally:
        gc.enable()


@pytest.fixture
def job(tmp_path, monkeypatch):
    def call_hook_and_scan(scanner, full_scan):
        if job.throttle.holders:
            job.scan_hook()
        return scan_tree(scanner, full_scan)

    (path := tmp_path / "sandbox").mkdir()
    job, scan_tree = FakeJob(path), TreeScanner.scan_tree
    monkeypatch.setattr(TreeScanner, "scan_tree", call_hook_and_scan)
    return job


@pytest.fixture
def filesystem_monitor(tmp_path):
    monitor = create_filesystem_monitor(tmp_path)
    yield monitor
    monitor.close()


def test_violation_is_reported_once(filesystem_monitor, job):
    monitor = add_job(filesystem_monitor, job)
    monitor.set_limits(LIMITS, LIMITS)
    with (job.path / "output").open("wb", buffering=0) as file:
        file.write(bytes(8 * MIB))
        wait_until(lambda: job.violations)
        file.write(bytes(8 * MIB))
        wait_until(lambda: monitor.usage.total_bytes >= 16 * MIB)
        wait_until_idle(monitor)
    (usage,) = job.violations
    assert LIMITS.max_bytes < usage.total_bytes <= monitor.peak_bytes
    assert not job.errors


@pytest.mark.parametrize("limits", [LIMITS, DiskLimits(max_files=1)], ids=["bytes", "files"])
@pytest.mark.parametrize("is_enforced", [True, False], ids=["enforced", "logged"])
def test_only_enforced_limit_throttles_job(filesystem_monitor, job, limits, is_enforced):
    monitor = add_job(filesystem_monitor, job, 8 * MIB)
    monitor.set_limits(limits, limits if is_enforced else NO_LIMITS)
    wait_until(lambda: job.violations)
    wait_until_idle(monitor)
    assert job.was_throttled_at_violation == bool(job.throttle.acquire_count) == is_enforced
    assert not job.throttle.holders


def test_scan_that_raises_releases_throttle_and_is_repeated(filesystem_monitor, job):
    monitor = add_job(filesystem_monitor, job, 8 * MIB)
    error = OSError("simulated scan failure")

    def raise_error():
        job.scan_hook = lambda: None
        raise error

    job.scan_hook = raise_error
    limits = DiskLimits(max_files=1)
    monitor.set_limits(limits, limits)
    wait_until(lambda: job.errors)
    assert job.errors == [error]
    wait_until(lambda: job.violations and not job.throttle.holders)


@pytest.mark.parametrize("operation", ["remove", "close"])
def test_removal_during_hung_scan_releases_throttle_and_defers_close(
    filesystem_monitor, job, operation
):
    monitor = add_job(filesystem_monitor, job, 8 * MIB)
    limits = DiskLimits(max_files=1)
    with block_scans(job) as blocked:
        monitor.set_limits(limits, limits)
        assert blocked.wait(TIMEOUT_SECONDS)
        assert job.throttle.holders
        if operation == "remove":
            filesystem_monitor.remove(monitor)
        else:
            filesystem_monitor.close()
        assert not job.throttle.holders
        assert is_open(job.path)
    wait_until(lambda: not is_open(job.path))
    assert (job.throttle.acquire_count, job.violations, job.errors) == (1, [], [])


def test_replacing_large_file_within_limit_is_not_reported(filesystem_monitor, job):
    monitor = add_job(filesystem_monitor, job, 3 * MIB)
    for _ in range(5):
        with (job.path / "replacement").open("wb", buffering=0) as file:
            (job.path / "replacement").rename(job.path / "data")
            file.write(bytes(3 * MIB))
            monitor.set_limits(LIMITS, LIMITS)
            wait_for_scan(monitor)
    wait_until(lambda: not job.throttle.holders)
    assert (job.violations, job.errors) == ([], [])


def test_monitor_keeps_last_usage_after_removal(filesystem_monitor, job):
    monitor = add_job(filesystem_monitor, job, 2 * MIB)
    expected_usage = monitor.usage
    filesystem_monitor.remove(monitor)
    filesystem_monitor.remove(monitor)
    wait_until(lambda: not is_open(job.path))
    monitor.request_scan()
    assert (monitor.usage, expected_usage.file_count) == (expected_usage, 2)


def test_add_after_close_raises(filesystem_monitor, job):
    assert filesystem_monitor.threads.is_running
    filesystem_monitor.close()
    wait_until(lambda: not filesystem_monitor.threads.is_running)
    with open_directory(job.path) as fd, pytest.raises(RuntimeError, match="closed"):
        filesystem_monitor.add(fd, job)


@pytest.mark.parametrize("is_removed", [True, False], ids=["removed", "not_removed"])
def test_close_leaves_no_descriptor_or_thread(tmp_path, job, is_removed):
    descriptors, threads = list_descriptors(), set(threading.enumerate())
    filesystem_monitor = create_filesystem_monitor(tmp_path)
    monitor = add_job(filesystem_monitor, job, 8 * MIB)
    monitor.set_limits(LIMITS, LIMITS)
    wait_until(lambda: job.violations)
    if is_removed:
        filesystem_monitor.remove(monitor)
    filesystem_monitor.close()
    wait_until(lambda: list_descriptors() <= descriptors)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_removal_frees_directory_records(filesystem_monitor, job):
    initial_count = count_directory_records()
    (job.path / "a" / "b").mkdir(parents=True)
    filesystem_monitor.remove(add_job(filesystem_monitor, job, 2 * MIB))
    wait_until(lambda: count_directory_records() <= initial_count)


def test_throttled_job_may_run_while_scan_is_blocked(filesystem_monitor, job, monkeypatch):
    monitor = add_job(filesystem_monitor, job, used_bytes=8 * MIB)
    monkeypatch.setattr("slotguard.linux.process.is_thread_blocked", lambda _: True)
    with block_scans(job):
        monitor.set_limits(LIMITS, LIMITS)
        wait_until(lambda: job.throttle.refill_count)
    wait_until(lambda: job.violations and not job.throttle.holders)


def test_blocked_scan_does_not_block_other_sandboxes(filesystem_monitor, job, tmp_path):
    (other_path := tmp_path / "other").mkdir()
    other_monitor = add_job(filesystem_monitor, other_job := FakeJob(other_path), 8 * MIB)
    monitor = add_job(filesystem_monitor, job, 8 * MIB)
    with block_scans(job) as blocked:
        monitor.set_limits(LIMITS, LIMITS)
        assert blocked.wait(TIMEOUT_SECONDS)
        job.scan_hook = lambda: None
        other_monitor.set_limits(LIMITS, LIMITS)
        wait_until(lambda: other_job.violations)
        assert not job.violations
    wait_until(lambda: job.violations)


def test_unwatched_sandbox_is_scanned_again_after_its_full_scan_fails(tmp_path, monkeypatch):
    def fail_once(*_):
        monkeypatch.setattr(TreeScanner, "_traverse", traverse)
        raise OSError(errno.ESTALE, "injected failure")

    monkeypatch.setattr("slotguard.disk.filesystem.LOCAL_FILESYSTEM_TYPES", ())  # as on NFS
    monkeypatch.setattr("slotguard.disk.scan_schedule.UNWATCHED_INTERVAL", (1.5, 1))
    filesystem_monitor, traverse = create_filesystem_monitor(tmp_path), TreeScanner._traverse
    monitor = add_job(filesystem_monitor, job := FakeJob(tmp_path))
    monitor.set_limits(DiskLimits(MIB), DiskLimits(MIB))
    monkeypatch.setattr(TreeScanner, "_traverse", fail_once)
    wait_until(lambda: job.errors)
    (tmp_path / "data").write_bytes(bytes(2 * MIB))
    wait_until(lambda: job.violations)
    filesystem_monitor.close()
