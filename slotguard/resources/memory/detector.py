"""Decide from samples of a cgroup whether its job has violated its memory limit."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

# From this share of its limit a job can spend all its time swapping, and never be killed.
STALL_USAGE_RATIO = 0.95
STALL_TIME_RATIO = 0.5
# A window stays open for a limit event, which is rare if the swap device is slow.
MIN_STALL_WINDOW_SECONDS, MAX_STALL_WINDOW_SECONDS = 10.0, 60.0


@dataclass(frozen=True, slots=True)
class MemorySample:
    time: float
    resident: int  # what cannot be reclaimed
    swapped: int
    free_swap: int  # the node's
    limit_event_count: int  # at the job's own limit: not a sub-cgroup's, nor the node's
    oom_count: int  # likewise

    @property
    def usage(self) -> int:
        return self.resident + self.swapped


class MemoryViolationKind(Enum):
    OVER = auto()
    OUT_OF_MEMORY = auto()
    STALLED = auto()


class MemoryViolationDetector:
    def __init__(self, read_stall_seconds: Callable[[], float]) -> None:
        self._read_stall_seconds = read_stall_seconds
        self._window_start: tuple[MemorySample, float] | None = None

    @property
    def is_measuring_stall(self) -> bool:
        return self._window_start is not None

    def check_sample(
        self, sample: MemorySample, limit: float, swap_limit: float
    ) -> MemoryViolationKind | None:
        # A swap allowance helps only while the node has free swap.
        usable_swap = min(swap_limit, sample.swapped + sample.free_swap)
        if sample.usage > limit + usable_swap:
            return MemoryViolationKind.OVER
        if sample.oom_count:
            return MemoryViolationKind.OUT_OF_MEMORY
        # Without swap a job waits only for its files, as one that reads them at random does too.
        if not sample.swapped or sample.usage < STALL_USAGE_RATIO * limit + usable_swap:
            self._window_start = None
            return None
        self._window_start = self._window_start or (sample, self._read_stall_seconds())
        first, first_total = self._window_start
        is_at_limit = sample.limit_event_count > first.limit_event_count
        elapsed = sample.time - first.time
        if elapsed < (MIN_STALL_WINDOW_SECONDS if is_at_limit else MAX_STALL_WINDOW_SECONDS):
            return None
        self._window_start = (sample, total := self._read_stall_seconds())
        is_stalled = total - first_total >= STALL_TIME_RATIO * elapsed and is_at_limit
        return MemoryViolationKind.STALLED if is_stalled else None
