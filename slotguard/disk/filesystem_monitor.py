"""Schedule the scans of all sandboxes on one file system. `MonitorThreads` runs them.

An inotify event makes a sandbox active, and due for a scan. Growth that raises no event, by mmap or
AIO, is bounded by the file system's turnover, so one `statvfs` call covers all idle sandboxes.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from slotguard.disk.filesystem import Filesystem
from slotguard.disk.sandbox_monitor import MonitoredJob, SandboxMonitor
from slotguard.disk.scan_schedule import MAX_SCAN_DELAY_SECONDS
from slotguard.model.units import GIB, MIB

IDLE_POLL_INTERVAL_SECONDS = 0.5
# While a sandbox is active. The interval doubles, up to the maximum, while little is written.
MIN_POLL_INTERVAL_SECONDS, MAX_POLL_INTERVAL_SECONDS = 0.02, 0.1
# An active sandbox is scanned early when the turnover reaches this fraction of its headroom.
EARLY_SCAN_HEADROOM_RATIO = 0.5
# Above the highest measured rate at which one process filled the page cache (5.7 GB/s).
MAX_WRITE_BYTES_PER_SECOND = 8 * GIB
# The scans of idle sandboxes are spaced by their cost times the factor, up to the maximum, so that
# they do not delay the scans of a writer.
IDLE_SCAN_SPACING_FACTOR, MAX_IDLE_SCAN_SPACING_SECONDS = 1.5, 0.008
# A LowSpaceEvent is sent below the first fraction of free space, and rearmed above the second.
LOW_SPACE_RATIO, RECOVERED_SPACE_RATIO = 0.05, 0.10


@dataclass(frozen=True)
class LowSpaceEvent:
    resource: str  # "disk" or "files"
    free: int
    total: int


class FilesystemMonitor:
    """Safe to call from any thread. Only `run_next_step` and `poll_idle_sandboxes` can block."""

    def __init__(
        self,
        directory_fd: int,
        on_low_space: Callable[[LowSpaceEvent], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Duplicate `directory_fd`. The caller must close `filesystem` after the last step."""
        self.filesystem, self.clock = Filesystem(directory_fd), clock
        self._on_low_space = on_low_space
        # Called when a step is due earlier than `run_next_step` said, and when a job is throttled.
        self.on_reschedule: Callable[[], None] = lambda: None
        self.on_throttle: Callable[[], None] = lambda: None
        self._low_resources: set[str] = set()
        self._lock = threading.RLock()  # never held during a call that can block
        self._monitors: set[SandboxMonitor] = set()
        self._active_monitors: set[SandboxMonitor] = set()
        self._due_times: dict[SandboxMonitor, float] = {}
        self.running_monitors: dict[SandboxMonitor, int] = {}  # with the thread's native id
        self._idle_threshold = (math.inf, math.inf)  # at most that of any monitor
        self._idle_scan_time = self._wakeup_time = -math.inf
        self._poll_time, self._poll_interval_seconds = math.inf, MIN_POLL_INTERVAL_SECONDS
        self._polled_turnover_bytes = 0
        self._is_closed = False

    @property
    def is_low_on_space(self) -> bool:
        return bool(self._low_resources)

    @property
    def active_count(self) -> int:
        return len(self._active_monitors)

    @property
    def sandbox_count(self) -> int:
        return len(self._monitors)

    @property
    def is_finished(self) -> bool:
        """Whether `close` has been called, and all sandboxes have been closed since."""
        return self._is_closed and not self._monitors

    def list_monitors(self) -> list[SandboxMonitor]:
        with self._lock:
            return list(self._monitors)

    def add(
        self, sandbox_fd: int, job: MonitoredJob, external_sizes: dict[int, int] | None = None
    ) -> SandboxMonitor:
        """Monitor the sandbox of `job`. The caller keeps ownership of `sandbox_fd`. May block."""
        monitor = SandboxMonitor(sandbox_fd, job, self, external_sizes or {})
        with self._lock:
            if not self._is_closed:
                self._monitors.add(monitor)
                self.reschedule(monitor)
                return monitor
        monitor.close()
        raise RuntimeError(f"cannot add sandbox_fd {sandbox_fd}: the monitor is closed")

    def remove(self, monitor: SandboxMonitor) -> None:
        """Stop `monitor` without waiting for the file system. Idempotent.

        The job's throttle is released on return, and is not used again. A step that is already
        running may still call the job's other methods. The next step closes the descriptors.
        """
        monitor.cancel()
        self.reschedule(monitor)

    def close(self) -> None:
        """Remove all monitors. Idempotent."""
        with self._lock:
            self._is_closed = True
        for monitor in self.list_monitors():
            self.remove(monitor)
        self.on_reschedule()

    def reschedule(self, monitor: SandboxMonitor) -> None:
        with self._lock:
            if monitor not in self._monitors or monitor in self.running_monitors:
                return
            now = self.clock()
            if (due_time := monitor.get_due_time()) < math.inf:
                self._due_times[monitor] = due_time
            else:
                self._due_times.pop(monitor, None)
            byte_threshold, file_threshold = monitor.get_idle_threshold()
            self._idle_threshold = (
                min(self._idle_threshold[0], byte_threshold),
                min(self._idle_threshold[1], file_threshold),
            )
            if monitor.active_until <= now or not self.filesystem.is_local:
                self._active_monitors.discard(monitor)
            else:
                self._active_monitors.add(monitor)
                remaining_bytes = (
                    monitor.schedule.get_turnover_threshold(EARLY_SCAN_HEADROOM_RATIO)[0]
                    - self.filesystem.turnover.total_bytes
                )
                self._poll_interval_seconds = MIN_POLL_INTERVAL_SECONDS
                self._poll_time = min(self._poll_time, now + self._get_poll_delay(remaining_bytes))
            if not self._active_monitors:
                self._poll_time = math.inf
            if min(due_time, self._poll_time) < self._wakeup_time:
                self._wakeup_time = -math.inf
                self.on_reschedule()

    def run_next_step(self) -> float:
        """Run a step of the scan that is most overdue, if any. Return when to call this again."""
        self._wakeup_time = -math.inf
        if self.clock() >= self._poll_time:
            self._poll_active_sandboxes()
        with self._lock:
            monitor = min(self._due_times, key=self._due_times.__getitem__, default=None)
            if not monitor or self._due_times[monitor] > self.clock():
                return self._update_wakeup_time()
            del self._due_times[monitor]
            self.running_monitors[monitor] = threading.get_native_id()
        was_quiet = monitor.schedule.is_quiet
        try:
            if is_cancelled := monitor.is_cancelled:
                monitor.close()
            else:
                monitor.run_step()
        finally:
            with self._lock:
                del self.running_monitors[monitor]
                if is_cancelled:
                    self._monitors.remove(monitor)
                    self._active_monitors.discard(monitor)
                self.reschedule(monitor)
        if was_quiet and not monitor.schedule.is_quiet:
            self._request_idle_scans()  # This late scan may have found a deletion.
        with self._lock:
            return self._update_wakeup_time()

    def poll_idle_sandboxes(self) -> None:
        """Call this every IDLE_POLL_INTERVAL_SECONDS."""
        filesystem = self.filesystem
        with suppress(OSError):
            filesystem.update_turnover()
        statvfs = filesystem.statvfs
        self._check_low_space("disk", filesystem.free_bytes, filesystem.total_bytes)
        self._check_low_space("files", statvfs.f_favail, statvfs.f_files)
        self._request_idle_scans()

    def _request_idle_scans(self) -> None:
        byte_count, file_count = self.filesystem.turnover
        if byte_count <= self._idle_threshold[0] and file_count <= self._idle_threshold[1]:
            return
        with self._lock:
            self._idle_scan_time = max(self._idle_scan_time, self.clock())
            min_bytes = min_files = math.inf
            for monitor in sorted(self._monitors, key=SandboxMonitor.get_priority, reverse=True):
                byte_threshold, file_threshold = monitor.get_idle_threshold()
                if byte_count > byte_threshold or file_count > file_threshold:
                    monitor.request_scan(self._idle_scan_time)
                    self._idle_scan_time += min(
                        IDLE_SCAN_SPACING_FACTOR * monitor.last_cost_seconds,
                        MAX_IDLE_SCAN_SPACING_SECONDS,
                    )
                else:
                    min_bytes = min(min_bytes, byte_threshold)
                    min_files = min(min_files, file_threshold)
            self._idle_threshold = min_bytes, min_files

    def _update_wakeup_time(self) -> float:
        self._wakeup_time = min(self._poll_time, min(self._due_times.values(), default=math.inf))
        return self._wakeup_time

    def _poll_active_sandboxes(self) -> None:
        """Request early scans where the turnover has reached its threshold."""
        with suppress(OSError):
            self.filesystem.update_turnover()
        byte_count, file_count = self.filesystem.turnover
        with self._lock:
            now, remaining_bytes = self.clock(), math.inf
            self._active_monitors = {m for m in self._active_monitors if m.active_until > now}
            for monitor in list(self._active_monitors):
                byte_threshold, file_threshold = monitor.schedule.get_turnover_threshold(
                    EARLY_SCAN_HEADROOM_RATIO
                )
                if byte_count <= byte_threshold and file_count <= file_threshold:
                    remaining_bytes = min(remaining_bytes, byte_threshold - byte_count)
                else:
                    remaining_bytes = 0
                    monitor.request_scan(monitor.schedule.get_early_scan_time())
            is_quiet = byte_count - self._polled_turnover_bytes < MIB / 4
            self._polled_turnover_bytes = byte_count
            interval_seconds = min(2 * self._poll_interval_seconds, MAX_POLL_INTERVAL_SECONDS)
            self._poll_interval_seconds = (
                interval_seconds if is_quiet else MIN_POLL_INTERVAL_SECONDS
            )
            delay_seconds = self._get_poll_delay(remaining_bytes)
            self._poll_time = now + delay_seconds if self._active_monitors else math.inf

    def _get_poll_delay(self, remaining_bytes: float) -> float:
        safe_seconds = min(remaining_bytes / MAX_WRITE_BYTES_PER_SECOND, MAX_SCAN_DELAY_SECONDS)
        return max(self._poll_interval_seconds, safe_seconds)

    def _check_low_space(self, resource: str, free: int, total: int) -> None:
        if free > RECOVERED_SPACE_RATIO * total:
            self._low_resources.discard(resource)
        elif free < LOW_SPACE_RATIO * total and resource not in self._low_resources:
            self._low_resources.add(resource)
            if not self._is_closed:
                self._on_low_space(LowSpaceEvent(resource, free, total))
