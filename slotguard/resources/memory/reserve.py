"""Decide when `memory.max` is above a job's limit. No I/O.

Runtimes such as Java size their heap from `memory.max`, so it starts at the limit, with
`memory.high` below it. Both are raised by the reserve once the job needs the rest of its limit.
"""

# At `memory.high` a job stalls until it is checked. `memory.max` is this factor above that.
HARD_LIMIT_FACTOR = 1.25
# The share of the limit at which `memory.high` starts. In HTCondor's cgroup an OOM kill also ends
# in a hold, so a smaller gap is enough there.
CLOSED_HIGH_RATIO, HTCONDOR_CLOSED_HIGH_RATIO = 1 / HARD_LIMIT_FACTOR, 0.95
# The shares of the limit above which the reserve opens, and below which it closes again.
OPEN_USAGE_RATIO, CLOSE_USAGE_RATIO = 0.7, 0.5
# A job that reads this share of its limit again within a window needs the rest for page cache.
OPEN_REFAULT_RATIO, WINDOW_SECONDS = 0.02, 10.0


class MemoryReserve:
    def __init__(self, is_htcondors: bool) -> None:
        self._closed_ratio = HTCONDOR_CLOSED_HIGH_RATIO if is_htcondors else CLOSED_HIGH_RATIO
        self.is_open = False
        self._window_start: tuple[float, int] | None = None  # its time and refaulted bytes
        self._needed_time = 0.0

    def get_high_limit(self, limit: float) -> float:
        return limit if self.is_open else limit * self._closed_ratio

    def get_hard_limit(self, limit: float) -> float:
        return limit * HARD_LIMIT_FACTOR if self.is_open else limit

    def update(self, now: float, usage: float, refault_bytes: int, limit: float) -> bool:
        """Return whether `is_open` has changed."""
        start_time, start_refault_bytes = self._window_start or (now, refault_bytes)
        if not self._window_start or now - start_time >= WINDOW_SECONDS:
            self._window_start = (now, refault_bytes)
        was_open = self.is_open
        if (
            usage > (CLOSE_USAGE_RATIO if was_open else OPEN_USAGE_RATIO) * limit
            or refault_bytes - start_refault_bytes > OPEN_REFAULT_RATIO * limit
        ):
            self.is_open, self._needed_time = True, now
        elif now - self._needed_time >= WINDOW_SECONDS:
            self.is_open = False
        return self.is_open != was_open
