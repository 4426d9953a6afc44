"""Processes and threads. The count is checked whenever the node has forked often enough."""

import math
import os
import select
from collections.abc import Callable
from contextlib import suppress

from slotguard.linux import process
from slotguard.linux.cgroup import Cgroup
from slotguard.linux.fork_counter import ForkCounter
from slotguard.linux.process_events import PROC_EVENT_FORK, ProcessEventListener
from slotguard.model.resources import Amounts, Limit, Limits, ResourceSpec, Unit, Violation
from slotguard.model.units import escape_name
from slotguard.resources.base import (
    CheckScheduler,
    JobCgroup,
    JobContext,
    NodeContext,
    NodeService,
    Problems,
    ResourceController,
    find_missing_file,
    get_checked_limit,
    get_enforced_threshold,
)

# Threads count too, and a large Java or Go program has a few thousand.
PROCESSES = ResourceSpec(
    "processes",
    "SLOTGUARD_PROCESS_LIMIT",
    Unit.COUNT,
    default="8192 * max({MY.Cpus, 1})",
    subcode=101,
    has_warning=False,
)

# `pids.max` is this far above the limit. A job that exits at a refused fork cannot be held, so the
# check must come first. It does up to this fork rate, at 25 microseconds a fork on up to 4 cores.
PIDS_HEADROOM = 16384
MAX_FORKS_PER_SECOND = 40_000 * min(os.cpu_count() or 1, 4)
MAX_POLL_INTERVAL_SECONDS = 0.5
MAX_QUEUED_FORK_EVENTS = 64  # The smallest socket buffer holds far fewer.
MAX_PIDS = 2**22  # the kernel's
# Far more than a pilot makes. Each sub-cgroup costs kernel memory, and time in `list_pids`.
SUB_CGROUP_LIMITS = {"cgroup.max.descendants": 1000, "cgroup.max.depth": 32}


class ForkMonitor(NodeService):
    """Polls the fork count while it rises, and otherwise waits for the next fork."""

    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self.counter = ForkCounter()
        self._listener: ProcessEventListener | None = None
        with suppress(OSError):
            self._listener = ProcessEventListener(PROC_EVENT_FORK, buffer_bytes=0)
        self._previous_total = 0
        self._thresholds: dict[Callable[[], None], float] = {}
        self._polled_threshold = math.inf  # the one for which the next poll is scheduled

    def notify_above(self, threshold: float, callback: Callable[[], None]) -> None:
        """Call `callback` once, when `counter` has passed `threshold`."""
        self._thresholds[callback] = threshold
        if threshold < self._polled_threshold:
            self._node.call_later(0, self._poll)

    def cancel(self, callback: Callable[[], None]) -> None:
        self._thresholds.pop(callback, None)

    def close(self) -> None:
        self.counter.close()
        if self._listener:
            self._listener.close()

    def _poll(self) -> None:
        total = self.counter.read_total()
        if total > min(self._thresholds.values(), default=total):
            for callback, threshold in list(self._thresholds.items()):
                if total > threshold:
                    self.cancel(callback)
                    callback()
        self._polled_threshold = min(self._thresholds.values(), default=math.inf)
        previous_total, self._previous_total = self._previous_total, total
        if not self._thresholds:
            return
        if self._listener and total == previous_total:
            self._listener.read_events(MAX_QUEUED_FORK_EVENTS)
            if self.counter.read_total() == total:  # No event was discarded.
                self._node.watch_once(self._listener.fileno(), select.EPOLLIN, self._poll)
                return
        delay = (self._polled_threshold - total + PIDS_HEADROOM) / MAX_FORKS_PER_SECOND
        self._node.call_later(min(delay, MAX_POLL_INTERVAL_SECONDS), self._poll)


class ProcessController(ResourceController):
    specs = (PROCESSES,)

    def __init__(self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup) -> None:
        self._scheduler, self._target, self._cgroup = scheduler, cgroup, cgroup.cgroup
        self._forks = job.node.get_service(ForkMonitor)
        self._limit: Limit | None = None
        self._stale_peak: int | None = None
        self._is_check_due = False

    @classmethod
    def start_services(cls, node: NodeContext) -> None:
        node.get_service(ForkMonitor)

    def apply_limits(self, limits: Limits) -> Problems:
        if (limit := get_checked_limit(limits, PROCESSES)) != self._limit:
            self._stale_peak = self._cgroup.read_int("pids.peak")  # from another limit's time
        self._limit, self._is_check_due = limit, True
        pids_max = (get_enforced_threshold(limits, PROCESSES) or MAX_PIDS) + PIDS_HEADROOM
        self._target.limits.set("pids.max", int(pids_max) if pids_max < MAX_PIDS else None)
        is_enforcing = any(limit.is_enforced for limit in limits.values())
        for name, value in SUB_CGROUP_LIMITS.items():
            self._target.limits.set(name, value if is_enforcing else None)
        return find_missing_file(self._cgroup, "pids.max", limits, PROCESSES)

    def sample_usage(self) -> Amounts:
        return {PROCESSES.key: self._cgroup.read_int("pids.current") or 0}

    def sample_sub_cgroup(self, cgroup: Cgroup) -> Amounts:
        count = cgroup.read_int("pids.current")
        return {} if count is None else {PROCESSES.key: count}

    def check_limits(self) -> Violation | None:
        self._is_check_due = False
        if not (limit := self._limit):
            return None
        fork_count, peak = self._forks.counter.read_total(), self._cgroup.read_int("pids.peak")
        count = self._cgroup.read_int("pids.current") or 0
        maximum = max(count, peak if peak and peak != self._stale_peak else 0)
        if maximum <= limit.threshold:
            self._forks.notify_above(fork_count + limit.threshold - count, self._request_check)
            return None
        name = process.find_most_common_name(self._cgroup.list_pids())
        sentences = [
            f"Job went over its limit of {limit.amount:.0f} processes and threads.",
            *([f"Most common: {escape_name(name)}."] if name else []),
            "Look for a fork or thread loop. If it needs so many, raise request_cpus.",
        ]
        return Violation(PROCESSES.key, limit.amount, maximum, " ".join(sentences))

    def get_next_check_time(self) -> float:
        return 0 if self._is_check_due else math.inf

    def close(self) -> None:
        self._forks.cancel(self._request_check)

    def _request_check(self) -> None:
        self._is_check_due = True
        self._scheduler.reschedule_check(self)
