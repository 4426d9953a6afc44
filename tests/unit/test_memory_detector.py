from slotguard.resources.memory.detector import (
    MemorySample,
    MemoryViolationDetector,
    MemoryViolationKind,
)

LIMIT = 1000


def detect_violation(
    seconds, resident, swapped=0, swap_limit=0, oom_count=0, on_memory=0, event_interval=1
):
    detector = MemoryViolationDetector(lambda: t * on_memory)
    for t in range(seconds + 1):
        sample = MemorySample(t, resident, swapped, 5000, t // event_interval, oom_count)
        if kind := detector.check_sample(sample, LIMIT, swap_limit):
            return kind
    return None


def test_swap_counts_only_above_swap_limit():
    assert detect_violation(0, 1000, swapped=500, swap_limit=500) is None
    assert detect_violation(0, 1000, swapped=501, swap_limit=500) is MemoryViolationKind.OVER


def test_oom_event_is_violation():
    assert detect_violation(0, 40, oom_count=1) is MemoryViolationKind.OUT_OF_MEMORY


def test_stall_counts_only_near_limit_with_full_swap_and_after_window():
    swap = {"swapped": 100, "swap_limit": 100}
    assert detect_violation(10, 960, on_memory=0.9, **swap) is MemoryViolationKind.STALLED
    assert detect_violation(60, 990, on_memory=0.4, **swap) is None
    assert detect_violation(9, 960, on_memory=0.9, **swap) is None
    assert detect_violation(60, 940, on_memory=0.9, **swap) is None
    assert detect_violation(60, 990, on_memory=0.9) is None


def test_stall_window_lasts_until_limit_event_for_up_to_a_minute():
    """With a slow swap device, each reclaim at `memory.high` frees enough for many seconds."""
    stall = {"swapped": 100, "swap_limit": 100, "on_memory": 0.9}
    detector = MemoryViolationDetector(lambda: min(t, 28))
    kinds = []
    for t in range(41):
        kinds.append(detector.check_sample(MemorySample(t, 990, 100, 5000, t // 40, 0), LIMIT, 100))
    assert kinds == [None] * 40 + [MemoryViolationKind.STALLED]
    assert detect_violation(300, 990, event_interval=1000, **stall) is None
