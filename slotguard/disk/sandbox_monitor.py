"""Scan one sandbox, and verify and report violations of its limits.

A violation needs a measured lower bound above the limit: the usage that two consecutive scans have
in common. The monitor throttles a job that is probably over an enforced limit. It freezes none.
"""

import math
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Protocol

from slotguard.disk.filesystem import Filesystem
from slotguard.disk.open_files import JobProcessSource
from slotguard.disk.scan_schedule import (
    MAX_SCAN_DELAY_SECONDS,
    QUIET_SCAN_DELAY_SECONDS,
    DiskLimits,
    ScanSchedule,
)
from slotguard.disk.tree_scanner import Steps
from slotguard.disk.usage_estimator import DiskUsage, UsageEstimator
from slotguard.linux.throttle import Throttle
from slotguard.model.units import MIB

# A scan gives way to the scans of other sandboxes after this time.
TIME_SLICE_SECONDS = 0.003
# During a long scan, open files are checked at this interval, or at 5 times their cost.
OPEN_FILE_INTERVAL_SECONDS = 0.1
# A job is throttled for at most this long unless a measurement is above its limit.
MAX_EARLY_THROTTLE_SECONDS = 0.25
# In a larger tree a verification relies on the cached totals of unchanged directories.
MAX_FULL_VERIFICATION_FILES = 2000
# A job that moves directories away from this many consecutive scans is throttled for the next.
MAX_INCOMPLETE_SCAN_COUNT = 3
# Growth by this fraction of the recorded peak, plus 256 KiB, is measured for the sake of the peak.
PEAK_TOLERANCE_RATIO = 0.05
# A sandbox stays active for this long after a sign of writes that raise no event.
UNREPORTED_WRITE_SECONDS = 2.0
ERROR_RETRY_SECONDS = 1.0
QUIET_SEARCH_INTERVAL_SECONDS = 5.0


class MonitoredJob(JobProcessSource, Protocol):
    def get_throttle(self) -> Throttle | None:
        """Return the job's throttle, or None if the job has no cgroup."""

    def on_violation(self, usage: DiskUsage) -> None:
        """Handle a verified violation, in a disk thread. Must not block.

        The monitor releases the throttle when this returns. To keep the job stopped, acquire the
        throttle here with another holder.
        """

    def on_growth(self) -> None:
        """Called once, in a disk thread, when the usage has passed `growth_limits`."""

    def on_error(self, error: Exception) -> None: ...


class MonitorContext(Protocol):
    """The part of `FilesystemMonitor` that a `SandboxMonitor` uses."""

    filesystem: Filesystem
    clock: Callable[[], float]

    @property
    def active_count(self) -> int: ...

    @property
    def sandbox_count(self) -> int: ...

    def reschedule(self, monitor: "SandboxMonitor") -> None: ...

    def on_throttle(self) -> None: ...


class SandboxMonitor:
    """One thread at a time calls `run_step`. Any thread may call the other methods."""

    def __init__(
        self,
        sandbox_fd: int,
        job: MonitoredJob,
        context: MonitorContext,
        external_sizes: dict[int, int],
    ) -> None:
        self._job, self._context, self._clock = job, context, context.clock
        self.estimator = UsageEstimator(
            sandbox_fd, context.filesystem, job, self._handle_change, external_sizes
        )
        self.estimator.tree.may_estimate = context.filesystem.is_xfs
        self.schedule = ScanSchedule()
        self.peak_bytes = self.scan_count = 0
        self.growth_limits = DiskLimits()
        self.is_cancelled = False
        self.active_until = -math.inf  # Until then the file system's turnover is polled often.
        self.held_throttle: Throttle | None = None
        self._throttle_lock = threading.RLock()
        self._throttle_start_time = self._throttled_seconds = 0.0
        self._predicted_throttle_time = self._search_deadline = math.inf
        self._is_measured_over_limit = False
        self._check: Steps[None] | None = None
        self._request_time = self._step_end_time = self._clock()
        self._unreported_write_time = -math.inf
        self._search_time = self._sample_time = self._retry_time = -math.inf
        self._cost_seconds = 0.0  # of the current check, and then of the last one
        self._incomplete_scan_count = self._search_turnover_bytes = 0
        self._needs_full_scan = True  # at first, and after a scan has failed
        self._has_changed = False  # An event has arrived since the last scan.
        self._peak_turnover_bytes = math.inf

    @property
    def usage(self) -> DiskUsage:
        return self.estimator.usage

    @property
    def last_cost_seconds(self) -> float:
        return self._cost_seconds

    def get_external_sizes(self) -> dict[int, int]:
        return self.estimator.inodes.external_sizes.copy()

    def list_largest_files(self, count: int) -> list[tuple[str | None, int]]:
        return self.estimator.list_largest_files(count)

    def set_limits(self, limits: DiskLimits, enforced_limits: DiskLimits) -> None:
        """Report one violation of `limits`. Only `enforced_limits` can throttle the job."""
        self.schedule.limits, self.schedule.enforced_limits = limits, enforced_limits
        if limits.is_exceeded_by(self.usage):
            self._request_time = min(self._request_time, self._clock())
        self._context.reschedule(self)

    def request_scan(self, scan_time: float | None = None) -> None:
        """Scan at `scan_time` or earlier, and by default now."""
        now = self._clock()
        self._request_time = min(self._request_time, now if scan_time is None else scan_time)
        self._context.reschedule(self)

    def cancel(self) -> None:
        """Skip all further scans, and release the throttle without waiting for a running one."""
        self.is_cancelled = True
        self._release_throttle()

    def close(self) -> None:
        if self._check:
            self._check.close()
        self._check = None
        self.estimator.close()

    def get_due_time(self) -> float:
        if self._check or self.is_cancelled:
            return self._step_end_time
        schedule = self.schedule
        is_dirty = self.estimator.tree.root.needs_visit
        due_time = min(
            self._request_time,
            self._search_deadline,
            schedule.get_routine_scan_time() if is_dirty else math.inf,
            schedule.get_predicted_scan_time(),
            self._get_full_scan_time(),
        )
        return max(due_time, self._step_end_time, self._retry_time)

    def get_idle_threshold(self) -> tuple[float, float]:
        """Return the turnover above which growth without an event has to be looked for."""
        if self._request_time < math.inf:
            return math.inf, math.inf
        byte_threshold, file_threshold = self.schedule.get_turnover_threshold(1)
        return min(byte_threshold, self._peak_turnover_bytes), file_threshold

    def get_priority(self) -> tuple[bool, float]:
        """Return a sort key that is higher if growth without an event is more likely."""
        return self.estimator.open_files.has_sparse_files, self.schedule.change_time

    def run_step(self) -> None:
        """Start or continue a check, for about TIME_SLICE_SECONDS."""
        start_time = now = self._clock()
        if not self._check:
            self._check, self._cost_seconds = self._check_sandbox(), 0.0
            self._predicted_throttle_time = self.schedule.get_throttle_time()
        try:
            while now - start_time < TIME_SLICE_SECONDS and not self.is_cancelled:
                if now >= self._predicted_throttle_time:
                    self._predicted_throttle_time = math.inf
                    self._acquire_throttle()
                next(self._check)
                now = self._clock()
        except StopIteration:
            self._check = None
        except Exception as error:
            self._check, self._request_time = None, now
            self._retry_time, self._needs_full_scan = now + ERROR_RETRY_SECONDS, True
            if not self.is_cancelled:
                self._job.on_error(error)
        self._step_end_time = now = self._clock()
        self._cost_seconds += now - start_time
        if not self._check:
            self.schedule.record_cost(now, self._cost_seconds, self._context.active_count)
        if not self._check or (
            not self._is_measured_over_limit
            and now - self._throttle_start_time > MAX_EARLY_THROTTLE_SECONDS
        ):
            self._release_throttle()

    def _handle_change(self) -> None:
        if not self._has_changed:
            self._has_changed, self.active_until = True, math.inf
            self.schedule.change_time = self._clock()
            self._context.reschedule(self)

    def _get_full_scan_time(self) -> float:
        return self.schedule.get_full_scan_time(
            self._context.filesystem.turnover,
            self.estimator.tree.has_unwatched_directories,
            bool(self.estimator.inodes.unconfirmed_keys),
            self._context.sandbox_count,
        )

    def _check_sandbox(self) -> Steps[None]:
        schedule, estimator, now = self.schedule, self.estimator, self._clock()
        self._request_time, self._is_measured_over_limit = math.inf, False
        is_predicted = schedule.get_predicted_scan_time() < math.inf
        filesystem = self._context.filesystem
        if filesystem.is_local:
            filesystem.update_turnover()
        filesystem.process_events()
        turnover, previous_usage = filesystem.turnover, estimator.usage
        was_changed = estimator.tree.root.needs_visit
        # The known files of a growing job explain its growth, and a job that changes little can
        # have grown a deleted file only by the turnover. So most searches can be skipped.
        if schedule.is_growing:
            search_processes = now >= self._search_time + MAX_SCAN_DELAY_SECONDS
        else:
            byte_headroom, _ = schedule.limits.get_headroom(previous_usage)
            search_processes = (
                not (was_changed and schedule.is_quiet)
                or now >= self._search_time + QUIET_SEARCH_INTERVAL_SECONDS
                or turnover.total_bytes - self._search_turnover_bytes > byte_headroom / 8
            )
        full_scan = self._needs_full_scan or now >= self._get_full_scan_time()
        self._needs_full_scan = False
        yield from self._scan_sandbox(full_scan, search_processes)
        if self._incomplete_scan_count >= MAX_INCOMPLETE_SCAN_COUNT:
            yield from self._scan_until_complete()
        usage = estimator.usage
        if schedule.enforced_limits.is_exceeded_by(usage):
            self._is_measured_over_limit = True
            self._acquire_throttle()
        if schedule.limits.is_exceeded_by(usage):
            yield from self._verify_violation()
        elif not is_predicted and usage.total_bytes > self.peak_bytes + self._get_peak_tolerance():
            # The peak needs two scans, and the next one may be too late.
            yield from self._scan_sandbox(False, False)
        self._release_throttle()
        throttled_seconds, self._throttled_seconds = self._throttled_seconds, 0.0
        usage, now = estimator.usage, self._clock()
        schedule.record_scan(usage, self._sample_time, throttled_seconds, turnover)
        self._has_changed = estimator.tree.root.needs_visit
        if estimator.open_files.has_sparse_files if was_changed else usage != previous_usage:
            self._unreported_write_time = now
        self.active_until = self._unreported_write_time + UNREPORTED_WRITE_SECONDS
        if self._has_changed:
            schedule.change_time, self.active_until = now, math.inf
            if not was_changed:  # An open file has grown without an event.
                self._request_time = min(self._request_time, now)
        self._peak_turnover_bytes = math.inf
        if estimator.open_files.has_sparse_files:
            self._peak_turnover_bytes = turnover.total_bytes + self._get_peak_tolerance()
        if schedule.limits.is_exceeded_by(usage):
            self._request_time = min(self._request_time, schedule.get_early_scan_time())
        self.scan_count += 1
        confirmed_usage = DiskUsage(min(usage.total_bytes, self.peak_bytes), usage.file_count)
        if self.growth_limits.is_exceeded_by(confirmed_usage):
            self.growth_limits = DiskLimits()
            self._job.on_growth()

    def _verify_violation(self) -> Steps[None]:
        schedule, estimator = self.schedule, self.estimator
        # If the verification fails, estimates stay off: they may have caused it.
        may_estimate, estimator.tree.may_estimate = estimator.tree.may_estimate, False
        yield from self._scan_sandbox(
            estimator.usage.file_count <= MAX_FULL_VERIFICATION_FILES
            or estimator.tree.has_unwatched_directories,
            search_processes=False,
        )
        if schedule.limits.is_exceeded_by(estimator.lower_bound) and not self.is_cancelled:
            schedule.limits = schedule.enforced_limits = DiskLimits()
            estimator.tree.may_estimate = may_estimate
            self._job.on_violation(estimator.lower_bound)

    def _scan_until_complete(self) -> Steps[None]:
        schedule, now = self.schedule, self._clock()
        if schedule.can_throttle_early(now) and schedule.enforced_limits != DiskLimits():
            self._acquire_throttle()
            while self._incomplete_scan_count and self.held_throttle:
                yield from self._scan_sandbox(False, False)
                yield

    def _get_peak_tolerance(self) -> float:
        return PEAK_TOLERANCE_RATIO * self.peak_bytes + MIB / 4

    def _scan_sandbox(self, full_scan: bool, search_processes: bool) -> Steps[None]:
        estimator, filesystem, start_time = self.estimator, self._context.filesystem, self._clock()
        turnover = filesystem.turnover
        if search_processes:
            self._search_time, self._search_turnover_bytes = start_time, turnover.total_bytes
            self._search_deadline = math.inf
        else:  # This scan may consume the only event of a file that is now deleted but open.
            self._search_deadline = self._search_time + MAX_SCAN_DELAY_SECONDS
            if self.schedule.is_quiet:
                self._search_deadline = start_time + QUIET_SCAN_DELAY_SECONDS
        next_open_file_time = start_time + OPEN_FILE_INTERVAL_SECONDS
        with closing(estimator.scan_sandbox(full_scan, search_processes)) as steps:
            for _ in steps:
                yield
                if (now := self._clock()) >= next_open_file_time and estimator.is_reading_tree:
                    yield from self._check_open_files()
                    cost_seconds = self._clock() - now
                    next_open_file_time = now + max(OPEN_FILE_INTERVAL_SECONDS, 5 * cost_seconds)
        now = self._clock()
        self._sample_time = now if self.held_throttle else (start_time + now) / 2
        if full_scan:
            self.schedule.record_full_scan(now, now - start_time, turnover)
        filesystem.process_events()
        tree = estimator.tree
        self._incomplete_scan_count = (
            self._incomplete_scan_count + 1
        ) * tree.has_missed_directories
        # Without an event since its start, the scan is exact.
        is_exact = not tree.root.needs_visit and not tree.has_unwatched_directories
        peak_usage = estimator.usage if is_exact else estimator.lower_bound
        self.peak_bytes = max(self.peak_bytes, peak_usage.total_bytes)

    def _check_open_files(self) -> Steps[None]:
        """Stop a writer without waiting for the end of a long tree scan."""
        yield from self.estimator.open_files.scan_files(
            search_processes=True, is_tree_current=False
        )
        if self.estimator.open_files.open_bytes > self.schedule.enforced_limits.max_bytes:
            self._is_measured_over_limit = True
            self._acquire_throttle()

    def _acquire_throttle(self) -> None:
        with self._throttle_lock:
            if self.held_throttle or self.is_cancelled:
                return
            if throttle := self._job.get_throttle():
                self.held_throttle, self._throttle_start_time = throttle, self._clock()
                throttle.acquire(self)
                self._context.on_throttle()

    def _release_throttle(self) -> None:
        try:
            with self._throttle_lock:
                if throttle := self.held_throttle:
                    throttle.release(self)
                    self.held_throttle = None
                    self._throttled_seconds += self._clock() - self._throttle_start_time
        except Exception as error:
            self._request_time, self._retry_time = 0.0, self._clock() + ERROR_RETRY_SECONDS
            self._job.on_error(error)
