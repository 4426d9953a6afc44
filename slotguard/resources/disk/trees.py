"""A job's directory trees under one set of limits: its sandbox, and a container's writable layer.

Each tree's monitor gets an equal share of the job's headroom. When one passes its share, all are
measured. Their sum is then a violation, or the headroom is divided again.
"""

import math
import os
import threading
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from pathlib import Path

from slotguard.disk.mount_table import find_visible_path
from slotguard.disk.scan_schedule import DiskLimits
from slotguard.disk.tree_scanner import MAX_DIRECTORY_COUNT, MAX_TREE_DEPTH
from slotguard.disk.usage_estimator import DiskUsage
from slotguard.linux import process
from slotguard.linux.throttle import Throttle
from slotguard.model.resources import Limit
from slotguard.model.status import FileUsage
from slotguard.model.units import escape_name
from slotguard.resources.base import CheckScheduler, JobContext
from slotguard.resources.disk.filesystems import FilesystemRegistry

TREE_SIZE_REASON = (
    f"Job has directories nested over {MAX_TREE_DEPTH} deep, or over {MAX_DIRECTORY_COUNT} side"
    " by side, so its disk use cannot be measured. Look for a loop that makes directories."
)
# Any usage exceeds these, so the monitor measures and reports at once.
MEASURE_NOW = DiskLimits(-1, -1)
MAX_MOUNT_TABLE_COUNT = 4


def add_usages(usages: list[DiskUsage]) -> DiskUsage:
    return DiskUsage(
        sum(usage.total_bytes for usage in usages),
        sum(usage.file_count for usage in usages),
        any(usage.is_partial for usage in usages),
    )


def subtract_usage(limits: DiskLimits, usage: DiskUsage) -> DiskLimits:
    return DiskLimits(limits.max_bytes - usage.total_bytes, limits.max_files - usage.file_count)


class MonitoredTree:
    """Implements `MonitoredJob`, whose methods the disk threads call."""

    def __init__(self, trees: "JobTrees", path: Path, fd: int, external_sizes: dict[int, int]):
        self._trees, self._job, self.path = trees, trees.job, path
        self.is_layer = path != trees.job.sandbox_path
        self.report: DiskUsage | None = None  # verified, and above the monitor's limits
        self.enforced_limits = DiskLimits()
        self.filesystem, self.monitor = trees.registry.add(trees.job, fd, self, external_sizes)
        # Before Linux 6.5 a write through overlayfs raises no event on the layer.
        self.monitor.estimator.tree.misses_events = self.is_layer

    def list_pids(self) -> list[int]:
        if self.is_layer:  # Open files have overlayfs's device number, not the layer's.
            return []
        if target := self._job.cgroup:
            return target.cgroup.list_pids()
        # File transfer keeps no deleted file open, and each of its writes raises an event.
        return process.list_children(self._job.starter_pid) if self._job.is_running else []

    def get_owner_uid(self) -> int:
        return self._job.get_owner_uid()

    def get_throttle(self) -> Throttle | None:
        target = self._job.cgroup
        return target.limits.throttle if target else None

    def on_violation(self, usage: DiskUsage) -> None:
        self._trees.add_report(self, usage)

    def on_growth(self) -> None:
        self._trees.scheduler.post(self._trees.on_growth)

    def on_error(self, error: Exception) -> None:
        # After the exit HTCondor removes the sandbox, which makes scans fail.
        if self._job.is_running or not self._job.has_spawned:
            self._trees.scheduler.post(partial(self._job.log_exception, error))


class JobTrees:
    """Disk threads call `on_report`, and the event loop calls `on_growth`."""

    def __init__(
        self,
        job: JobContext,
        scheduler: CheckScheduler,
        external_sizes: dict[int, int],
        on_report: Callable[[], None],
        on_growth: Callable[[], None],
    ) -> None:
        """May block."""
        self.job, self.scheduler = job, scheduler
        self._on_report, self.on_growth = on_report, on_growth
        self.registry = job.node.get_service(FilesystemRegistry)
        self._limits = self._enforced_limits = DiskLimits()
        self._throttle: Throttle | None = None  # stops the job while a report is pending
        self._lock = threading.Lock()
        self.sandbox = MonitoredTree(self, job.sandbox_path, job.sandbox_fd, external_sizes)
        self._trees = [self.sandbox]

    def close(self) -> None:
        for tree in self._trees:
            self.registry.remove(tree.filesystem, tree.monitor)
            tree.report = None
        self._release_throttle()

    @property
    def layer_path(self) -> Path | None:
        return self._trees[-1].path if self._trees[-1].is_layer else None

    def set_layer(self, path: Path | None) -> None:
        """May block."""
        removed, self._trees = self._trees[1:], [self.sandbox]
        for tree in removed:
            self.registry.remove(tree.filesystem, tree.monitor)
        if path:
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._trees = [self.sandbox, MonitoredTree(self, path, fd, {})]
            finally:
                os.close(fd)
        self.divide_limits()

    @property
    def usage(self) -> DiskUsage:
        return add_usages([tree.monitor.usage for tree in self._trees])

    def get_confirmed_bytes(self) -> int:
        """A single scan can count a moved file twice, and a monitor's peak does not."""
        return sum(min(t.monitor.usage.total_bytes, t.monitor.peak_bytes) for t in self._trees)

    def get_peak_bytes(self) -> int:
        return max(self.get_confirmed_bytes(), *(t.monitor.peak_bytes for t in self._trees))

    def set_limits(self, disk: Limit | None, files: Limit | None) -> None:
        limits = (disk, files)
        self._limits = DiskLimits(*(x.threshold if x else math.inf for x in limits))
        self._enforced_limits = DiskLimits(
            *(x.threshold if x and x.is_enforced else math.inf for x in limits)
        )
        self.divide_limits()

    def divide_limits(self) -> None:
        for tree, share in zip(self._trees, self._divide_headroom(self._limits), strict=False):
            others = add_usages([t.monitor.usage for t in self._trees if t is not tree])
            tree.enforced_limits = subtract_usage(self._enforced_limits, others)
            tree.monitor.set_limits(share, tree.enforced_limits)
        self._release_throttle()

    def notify_above(self, total_bytes: float, file_count: float) -> None:
        """Have `on_growth` called once the peak may have passed one of these."""
        shares = self._divide_headroom(DiskLimits(total_bytes, file_count))
        for tree, share in zip(self._trees, shares, strict=False):
            tree.monitor.growth_limits = share

    @property
    def has_report(self) -> bool:
        return any(tree.report for tree in self._trees)

    def take_report(self) -> DiskUsage | None:
        """Return the verified usage of all trees, or `None` while one is still being measured."""
        reports = [tree.report for tree in self._trees if tree.report]
        if not reports:
            return None
        if len(reports) < len(self._trees) and not self._limits.is_exceeded_by(add_usages(reports)):
            for tree in self._trees:
                if not tree.report:
                    tree.monitor.set_limits(MEASURE_NOW, tree.enforced_limits)
            return None
        for tree in self._trees:
            tree.report = None
        return add_usages(reports)

    def add_report(self, tree: MonitoredTree, usage: DiskUsage) -> None:
        with self._lock:
            tree.report = usage
            if tree.enforced_limits.is_exceeded_by(usage) and (throttle := tree.get_throttle()):
                self._throttle = throttle
                throttle.acquire(self)
        self._on_report()

    def list_largest_files(self, count: int) -> list[FileUsage]:
        files = [
            (size, tree, path)
            for tree in self._trees
            for path, size in tree.monitor.list_largest_files(count)
        ]
        return [
            FileUsage(path and escape_name(self._translate_path(tree, path)), size)
            for size, tree, path in sorted(files, key=lambda entry: -entry[0])[:count]
        ]

    def _translate_path(self, tree: MonitoredTree, path: str) -> str:
        """Return the name that the job uses: relative to its scratch directory, or in a mount."""
        if tree.is_layer:
            return f"/{path}"
        prefix = self.job.scratch_prefix if path.startswith(self.job.scratch_prefix) else ""
        pids = tree.list_pids()[-MAX_MOUNT_TABLE_COUNT:] if self.job.cgroup else []
        root = tree.monitor.estimator.open_files.sandbox_location
        return find_visible_path(root, prefix, path.removeprefix(prefix), pids)

    def _divide_headroom(self, limits: DiskLimits) -> list[DiskLimits]:
        usages = [tree.monitor.usage for tree in self._trees]
        byte_share, file_share = (
            headroom / len(usages)
            for headroom in astuple(subtract_usage(limits, add_usages(usages)))
        )
        return [DiskLimits(u.total_bytes + byte_share, u.file_count + file_share) for u in usages]

    def _release_throttle(self) -> None:
        with self._lock:
            if self._throttle and not self.has_report:
                self._throttle.release(self)
                self._throttle = None
