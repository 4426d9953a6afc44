"""What keeps the node's memory safe from bursts, and from jobs while the daemon is down."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from slotguard.linux import memory
from slotguard.linux.cgroup import Cgroup, suppress_missing_cgroup
from slotguard.linux.cgroup_limits import CgroupLimits
from slotguard.model.bursting import compute_headroom
from slotguard.paths import JOBS_UNIT_CGROUP
from slotguard.resources.base import NodeContext, NodeService
from slotguard.resources.memory.reserve import HARD_LIMIT_FACTOR

# While bursts are allowed, all jobs together leave the node this share of its memory.
SYSTEM_RESERVE_RATIO = 0.05
# On a parent of job cgroups, while its `memory.max` is the aggregate limit.
AGGREGATE_LIMIT_XATTR = "ceiling"
# On a job's cgroup: the limit behind its `memory.high`, or RELEASED once the daemon has ended.
LIMIT_XATTR, RELEASED = "memory-limit", "released"
PRESSURE_WINDOW_SECONDS = 1.0
# With CGROUP_ALL_DAEMONS each job has a parent of its own.
MAX_KNOWN_PARENTS = 8


def get_aggregate_bytes() -> int:
    return int(memory.read_meminfo_bytes("MemTotal") * (1 - SYSTEM_RESERVE_RATIO))


def write_aggregate_limit(parent: Cgroup, limit: int | None) -> None:
    """`None` removes the limit. One that another program has set is left alone."""
    if limit is not None and parent.read("memory.max") == "max":
        parent.set_xattr(AGGREGATE_LIMIT_XATTR, "1")
    if parent.get_xattr(AGGREGATE_LIMIT_XATTR):
        parent.write("memory.max", "max" if limit is None else limit)
        if limit is None:
            parent.set_xattr(AGGREGATE_LIMIT_XATTR, None)


def divide_aggregate_limit(total: int, demands: dict[Path, float]) -> dict[Path, int]:
    """Give each parent cgroup its jobs' hard limits, and an equal part of the rest of `total`.

    The parts add up to `total` unless the hard limits alone exceed it. A smaller part could kill a
    job that is inside its limit.
    """
    spare = max(0, total - sum(demands.values())) / len(demands)
    return {path: int(min(total, demand + spare)) for path, demand in demands.items()}


class NodeMemory(NodeService):
    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self._sample_time = self._stall_seconds = self._recent_pressure = 0.0
        self._demands: dict[object, tuple[Path, float]] = {}
        self._aggregate_limits: dict[Path, int] = {}
        self._unlimited_paths: set[Path] = set()  # known to have no aggregate limit
        self._lock = threading.Lock()

    def read_headroom(self) -> float:
        # Pressure counts only while it lasts: the kernel's average outlives its cause.
        now, (average, stall_seconds) = self._node.get_time(), memory.read_node_pressure()
        if (elapsed := now - self._sample_time) >= PRESSURE_WINDOW_SECONDS:
            self._recent_pressure = (stall_seconds - self._stall_seconds) / elapsed
            self._sample_time, self._stall_seconds = now, stall_seconds
        free, total = map(memory.read_meminfo_bytes, ("MemAvailable", "MemTotal"))
        return compute_headroom(free, total, min(average, self._recent_pressure))

    def set_demand(self, job: object, parent_path: Path, hard_limit: float) -> None:
        """Divide the aggregate limit again. May block: a lower `memory.max` reclaims memory."""
        with self._lock:
            self._demands[job] = (parent_path, hard_limit)
            if not self._node.allows_bursts:
                for path in {parent_path, *self._aggregate_limits} - self._unlimited_paths:
                    self._write_limit(path, None)
                return
            demands: dict[Path, float] = defaultdict(float)
            for path, demand in self._demands.copy().values():
                demands[path] += demand
            limits = divide_aggregate_limit(total := get_aggregate_bytes(), demands)
            # A parent without jobs must not limit its next job before the daemon has seen it.
            for path in self._aggregate_limits.keys() - limits.keys():
                self._write_limit(path, total)
                del self._aggregate_limits[path]
            for path, limit in limits.items():
                if path == parent_path or limit != self._aggregate_limits.get(path):
                    self._write_limit(path, limit)

    def remove_demand(self, job: object) -> None:
        self._demands.pop(job, None)

    def _write_limit(self, path: Path, limit: int | None) -> None:
        with suppress_missing_cgroup(), Cgroup(path) as parent:
            write_aggregate_limit(parent, limit)
        if limit is None:
            self._aggregate_limits.pop(path, None)
            self._unlimited_paths = {path, *list(self._unlimited_paths)[:MAX_KNOWN_PARENTS]}
        else:
            self._unlimited_paths.discard(path)
            self._aggregate_limits[path] = limit


def release_memory_limits(cgroups: Sequence[Cgroup], remove_all_limits: bool) -> None:
    """Let each job use all of its limit without a daemon, and leave it a finite `memory.max`.

    In the daemon's own cgroups a job that the kernel kills ends as "completed, signal 9". So those
    jobs share half of the free memory, and a violating one stalls before it is killed. It then
    lives to be held by the next daemon.
    """
    limited, sharing = [], []
    for cgroup in cgroups:
        with suppress(OSError):
            if cgroup.get_xattr(AGGREGATE_LIMIT_XATTR):
                # No daemon will enlarge a parent's part for new jobs.
                write_aggregate_limit(cgroup, None if remove_all_limits else get_aggregate_bytes())
            elif cgroup.get_xattr(LIMIT_XATTR) == RELEASED:
                if remove_all_limits:
                    CgroupLimits(cgroup).set("memory.high", None)
            elif CgroupLimits(cgroup).is_overridden("memory.high"):
                limited.append(cgroup)
                is_daemon_owned = JOBS_UNIT_CGROUP.name in cgroup.path.parts
                if cgroup.read_int("memory.high") and (
                    is_daemon_owned or not cgroup.read_int("memory.max")
                ):
                    sharing.append(cgroup)
    share = memory.read_meminfo_bytes("MemAvailable") // 2 // max(len(sharing), 1)
    for cgroup in limited:
        with suppress(OSError):
            limits, high = CgroupLimits(cgroup), None
            if cgroup not in sharing:
                if limits.get_original("memory.max") == cgroup.get_xattr(LIMIT_XATTR):
                    limits.set("memory.max", None)
            else:
                # Format 1 had `memory.high` at the limit.
                limit = int(cgroup.get_xattr(LIMIT_XATTR) or cgroup.read_int("memory.high") or 0)
                base = max(limit, memory.read_usage(cgroup).resident)
                hard_limit = max(round(limit * HARD_LIMIT_FACTOR), base + share)
                limits.set("memory.max", hard_limit)
                high = None if remove_all_limits else round(hard_limit / HARD_LIMIT_FACTOR)
            limits.set("memory.high", high)
            cgroup.set_xattr(LIMIT_XATTR, RELEASED)
