"""Memory and swap.

A job stalls at `memory.high` until it is checked, so that it is held with a reason and its peak.
"""

import math
import os
import select
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from slotguard.linux import memory, process
from slotguard.linux.cgroup import Cgroup, is_below
from slotguard.linux.process import ProcessStat
from slotguard.model.resources import Amounts, Limit, Limits, ResourceSpec, Unit, Violation
from slotguard.model.status import ProcessUsage
from slotguard.model.units import GIB, MIB, escape_name, format_bytes
from slotguard.resources.base import (
    MIN_CHECK_INTERVAL_SECONDS,
    CgroupOwner,
    CheckScheduler,
    HeadroomProbe,
    JobCgroup,
    JobContext,
    NodeContext,
    Problems,
    ResourceController,
    find_missing_file,
    get_checked_limit,
    get_enforced_threshold,
)
from slotguard.resources.memory.detector import (
    STALL_USAGE_RATIO,
    MemorySample,
    MemoryViolationDetector,
    MemoryViolationKind,
)
from slotguard.resources.memory.node import LIMIT_XATTR, NodeMemory, release_memory_limits
from slotguard.resources.memory.poller import MemoryPoller
from slotguard.resources.memory.reserve import HARD_LIMIT_FACTOR, MemoryReserve
from slotguard.resources.memory.uncharged import UnchargedMemory

MEMORY = ResourceSpec(
    "memory",
    "SLOTGUARD_MEMORY_LIMIT_MB",
    Unit.BYTES,
    MIB,
    default="MY.Memory",
    subcode=102,  # HTCondor's own, which retry_request_memory looks for
    request="Memory",
    retry_version=(25, 2),
    can_burst=True,
    is_in_summary=True,
)
SWAP = ResourceSpec(
    "swap", "SLOTGUARD_SWAP_LIMIT_MB", Unit.BYTES, MIB, "0", parent=MEMORY.key, allows_zero=True
)

# Page cache raises events continuously. So after a job's first event, each check is followed by the
# time that the job would need to reach its limit at this rate. `memory.high` stalls a faster one.
ALLOCATION_BYTES_PER_SECOND = GIB
MAX_EVENT_DELAY_SECONDS = 5.0
# For a limit that raises no event.
POLL_INTERVAL_SECONDS = 1.0
# The `oom_score_adj` to restore after a burst.
OOM_SCORE_XATTR = "oom-score"
VERBS = {
    MemoryViolationKind.OVER: "went over",
    MemoryViolationKind.OUT_OF_MEMORY: "reached",
    MemoryViolationKind.STALLED: "stalled at",
}


def format_reason(
    kind: MemoryViolationKind, limit: float, usage: float, largest: list[ProcessUsage]
) -> str:
    # Sites' scripts look for "memory limit of N" and "Last measured usage: N".
    sentences = [
        f"Job {VERBS[kind]} its memory limit of {math.floor(limit / MIB)} megabytes.",
        f"Last measured usage: {math.ceil(usage / MIB)} megabytes.",
        *(f"Largest process: {entry.name} ({format_bytes(entry.bytes)})." for entry in largest),
    ]
    return " ".join(sentences)


class MemoryController(ResourceController):
    specs = (MEMORY, SWAP)

    def __init__(self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup) -> None:
        self._job, self._scheduler = job, scheduler
        self._target, self._cgroup = cgroup, cgroup.cgroup
        self._node_memory = job.node.get_service(NodeMemory)
        original = cgroup.limits.get_original("memory.max")
        self._original_limit = int(original) if original.isdigit() else math.inf
        self._uncharged = UnchargedMemory(cgroup, job.starter_pid)
        self._original_oom_score = process.read_file(cgroup.payload.pid, "oom_score_adj").strip()
        self._limit: Limit | None = None
        self._swap_limit = math.inf
        self._reserve = MemoryReserve(cgroup.owner is CgroupOwner.HTCONDOR)
        self._reserve_limit: float | None = None  # while `memory.high` depends on the reserve
        self._detector = MemoryViolationDetector(partial(memory.read_stall_seconds, self._cgroup))
        self._process_bytes: int | None = None
        self._next_check_time = self._earliest_check_time = math.inf
        if job.node.allows_bursts:
            self._set_demand(math.inf)
        self._events_fd: int | None = None
        with suppress(FileNotFoundError):
            self._events_fd = self._cgroup.open("memory.events.local")
        self._poller = job.node.get_service(MemoryPoller)
        self._is_polled = self._has_had_event = self._is_waiting_for_event = False

    @classmethod
    def start_services(cls, node: NodeContext) -> None:
        node.get_service(NodeMemory)
        node.get_service(MemoryPoller)

    @classmethod
    def release_cgroups(cls, cgroups: Sequence[Cgroup], remove_all_limits: bool) -> None:
        release_memory_limits(cgroups, remove_all_limits)

    def close(self) -> None:
        self._node_memory.remove_demand(self)
        if self._is_polled:
            self._poller.remove(self._cgroup, self._request_sample)
        self._uncharged.close()
        if self._events_fd is not None:
            os.close(self._events_fd)

    def get_inherited_limits(self) -> Amounts:
        is_own = self._target.owner is CgroupOwner.DAEMON
        return {} if is_own else {MEMORY.key: self._original_limit}

    def record_migration(self, processes: Sequence[ProcessStat]) -> None:
        self._uncharged.record_migration(processes)

    # Limits.

    def apply_limits(self, limits: Limits) -> Problems:
        limit, threshold = limits.get(MEMORY.key), get_enforced_threshold(limits, MEMORY)
        checked_limit = get_checked_limit(limits, MEMORY)
        if checked_limit != self._limit:
            self._detector = MemoryViolationDetector(
                partial(memory.read_stall_seconds, self._cgroup)
            )
        self._limit, self._next_check_time = checked_limit, 0
        self._swap_limit = limits[SWAP.key].threshold if SWAP.key in limits else math.inf
        problems = find_missing_file(self._cgroup, "memory.max", limits, MEMORY)
        swap_problems = find_missing_file(self._cgroup, "memory.swap.max", limits, SWAP)
        if swap_problems and not problems and memory.read_meminfo_bytes("SwapTotal"):
            problems = swap_problems
        swap = get_enforced_threshold(limits, SWAP)
        try:
            self._target.limits.set("memory.swap.max", None if swap is None else int(swap))
        except OSError as error:
            problems[SWAP.key] = f"cannot write memory.swap.max: {error.strerror}"
        self._set_demand(HARD_LIMIT_FACTOR * (threshold or math.inf))
        self._write_memory_limit(enforced_limit := None if threshold is None else limit)
        self._apply_burst_protection(enforced_limit)
        return problems

    def _write_memory_limit(self, limit: Limit | None) -> None:
        files, self._reserve_limit = self._target.limits, None
        if not limit:
            files.set("memory.high", None)
            files.set("memory.max", None)
            return
        self._cgroup.set_xattr(LIMIT_XATTR, str(int(limit.threshold)))
        usage, high = memory.read_usage(self._cgroup), limit.threshold
        hard = high * HARD_LIMIT_FACTOR
        if limit.is_checked and limit.threshold == limit.amount:
            self._reserve_limit = limit.threshold
            self._update_reserve(usage)
            high = self._reserve.get_high_limit(limit.threshold)
            hard = self._reserve.get_hard_limit(limit.threshold)
        # An OOM kill must not come before the hold. `memory.high` still throttles the job.
        is_lifted = usage.resident > high or (self._job.is_stopping and not self._limit)
        values = {
            "memory.high": int(high),
            "memory.max": "max" if is_lifted else int(hard),
        }
        is_rising = high > (self._cgroup.read_int("memory.high") or math.inf)
        for name in reversed(values) if is_rising else values:
            files.set(name, values[name])

    def _update_reserve(self, usage: memory.MemoryUsage) -> bool:
        now, total = self._job.node.get_time(), usage.resident + usage.swapped
        limit = self._reserve_limit
        return bool(limit and self._reserve.update(now, total, usage.refault_bytes, limit))

    def _set_demand(self, hard_limit: float) -> None:
        parent_path = self._cgroup.path.parent
        is_shared = is_below(self._target.starter_cgroup_path, parent_path)
        if not is_shared and self._target.owner is not CgroupOwner.DOCKER:
            self._node_memory.set_demand(self, parent_path, hard_limit)

    def _apply_burst_protection(self, limit: Limit | None) -> None:
        """Protect the job's slot from reclaim. Make it the OOM killer's choice while it bursts."""
        is_protected = limit and self._job.node.allows_bursts
        self._target.limits.set("memory.low", int(limit.amount) if limit and is_protected else None)
        is_bursting = bool(limit and limit.threshold > limit.amount)
        if (saved_score := self._cgroup.get_xattr(OOM_SCORE_XATTR)) or is_bursting:
            score = saved_score or self._original_oom_score.decode() or "0"
            self._cgroup.set_xattr(OOM_SCORE_XATTR, score if is_bursting else None)
            for pid in self._cgroup.list_pids():
                process.set_oom_score(pid, b"1000" if is_bursting else score.encode())

    # Usage.

    def sample_usage(self) -> Amounts:
        resident, swapped, _ = self._read_usage()
        return {MEMORY.key: self._uncharged.estimate_resident(resident), SWAP.key: swapped}

    def sample_sub_cgroup(self, cgroup: Cgroup) -> Amounts:
        is_counted = cgroup.has_file("memory.stat")
        return {MEMORY.key: memory.read_usage(cgroup).resident} if is_counted else {}

    def _request_sample(self) -> None:
        """An error is then the job's, and not the poller's."""
        self._scheduler.call_later(0, self._sample_peak)

    def _sample_peak(self) -> None:
        resident, swapped, _ = self._read_usage()
        if self._is_waiting_for_event and self._may_exceed_without_event(resident + swapped):
            self._next_check_time = 0
            self._scheduler.reschedule_check(self)

    def _read_usage(self) -> memory.MemoryUsage:
        usage = memory.read_usage(self._cgroup)
        self._job.record_usage(MEMORY, usage.resident)
        if self._update_reserve(usage):
            self._scheduler.reapply_limits()
        return usage

    def get_headroom_probe(self) -> HeadroomProbe:
        return self._node_memory

    def get_burst_usage(self) -> float:
        return sum(memory.read_usage(self._cgroup)[:2])

    def list_largest_processes(self, count: int) -> list[ProcessUsage]:
        largest = process.find_largest_processes(self._cgroup.list_pids(), count)
        return [ProcessUsage(escape_name(name), resident) for name, resident in largest]

    # Checks.

    def check_limits(self) -> Violation | None:
        self._next_check_time, self._is_waiting_for_event = math.inf, False
        if not self._is_polled:
            self._is_polled = True
            self._poller.add(self._cgroup, self._request_sample)
        if not (limit := self._limit):
            return None
        sample, allowed = self._read_sample(limit), limit.threshold + self._swap_limit
        process_bytes, self._process_bytes = self._process_bytes, None
        if process_bytes is not None:
            sample = replace(sample, resident=max(sample.resident, process_bytes - sample.swapped))
            self._job.record_usage(MEMORY, sample.resident)
        if kind := self._detector.check_sample(sample, limit.threshold, self._swap_limit):
            return self._build_violation(kind, limit, sample)
        may_be_over = sample.usage + self._uncharged.max_bytes > allowed
        if process_bytes is None and may_be_over and self._uncharged.is_significant(allowed):
            self._scheduler.run_in_thread(self._uncharged.measure_total, self._check_process_memory)
        else:
            self._plan_next_check(limit, sample)
        return None

    def get_next_check_time(self) -> float:
        return self._next_check_time

    def _read_sample(self, limit: Limit) -> MemorySample:
        if self._events_fd is not None:
            with suppress(OSError):
                os.pread(self._events_fd, 1, 0)  # clears the pending event
        resident, swapped, _ = self._read_usage()
        is_limit_written = limit.is_enforced or limit.threshold == self._original_limit
        events = self._cgroup.read_counters("memory.events.local") if is_limit_written else {}
        upper_bound = resident + swapped + self._uncharged.max_bytes
        needs_swap = self._swap_limit and upper_bound >= STALL_USAGE_RATIO * limit.threshold
        return MemorySample(
            self._job.node.get_time(),
            resident,
            swapped,
            memory.read_meminfo_bytes("SwapFree") if needs_swap else 0,
            events.get("high", 0) + events.get("max", 0),
            events.get("oom", 0),
        )

    def _plan_next_check(self, limit: Limit, sample: MemorySample) -> None:
        high = self._reserve.get_high_limit(limit.threshold) if self._reserve_limit else None
        delay = ((high or limit.threshold) - sample.usage) / ALLOCATION_BYTES_PER_SECOND
        delay = min(max(MIN_CHECK_INTERVAL_SECONDS, delay), MAX_EVENT_DELAY_SECONDS)
        self._earliest_check_time = sample.time + (delay if self._has_had_event else 0)
        raises_events = limit.is_enforced and not self._may_exceed_without_event(sample.usage)
        self._is_waiting_for_event = raises_events and not self._detector.is_measuring_stall
        if not self._is_waiting_for_event:
            self._next_check_time = sample.time + delay + POLL_INTERVAL_SECONDS
        if self._events_fd is not None:
            self._scheduler.watch_once(self._events_fd, select.EPOLLPRI, self._handle_event)

    def _may_exceed_without_event(self, charged_bytes: float) -> bool:
        threshold, uncharged = self._limit.threshold if self._limit else math.inf, self._uncharged
        return (
            uncharged.is_significant(threshold) and charged_bytes + uncharged.max_bytes > threshold
        )

    def _handle_event(self) -> None:
        self._has_had_event = True
        self._next_check_time = min(self._next_check_time, self._earliest_check_time)
        self._scheduler.reschedule_check(self)

    def _check_process_memory(self, process_bytes: int) -> None:
        self._process_bytes, self._next_check_time = process_bytes, 0
        self._scheduler.reschedule_check(self)

    def _build_violation(
        self, kind: MemoryViolationKind, limit: Limit, sample: MemorySample
    ) -> Violation:
        is_fatal = kind is MemoryViolationKind.OUT_OF_MEMORY
        # After an OOM kill the spike is gone, but the kernel saw it.
        usage = max(sample.usage, limit.threshold) if is_fatal else sample.usage
        reason = format_reason(kind, limit.amount, usage, self.list_largest_processes(1))
        recommendation = self._job.format_recommendation(MEMORY, max(usage, limit.amount + 1))
        return Violation(
            MEMORY.key,
            limit.amount,
            usage,
            f"{reason} {recommendation}",
            is_fatal,
            is_held_by_htcondor=is_fatal and self._target.owner is CgroupOwner.HTCONDOR,
        )
