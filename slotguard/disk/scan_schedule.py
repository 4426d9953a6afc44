"""Decide when one sandbox is scanned next. No I/O.

A changed sandbox is scanned after MAX_SCAN_DELAY_SECONDS, whatever that costs: this is the
detection guarantee. It is scanned earlier, within a CPU budget, if its growth rate or the file
system's turnover suggests that it is near a limit.
"""

import math
from dataclasses import dataclass

from slotguard.disk.filesystem import Totals
from slotguard.disk.usage_estimator import DiskUsage
from slotguard.model.units import KIB

MAX_SCAN_DELAY_SECONDS = 0.4
MIN_SCAN_DELAY_SECONDS = 0.001
# A sandbox is quiet if this many consecutive scans were cheap and found it nearly unchanged, as
# when its job only logs. Its next scan may wait longer.
QUIET_SCAN_COUNT, MAX_QUIET_COST_SECONDS, MAX_QUIET_CHANGE_BYTES = 3, 0.005, 64 * KIB
QUIET_SCAN_DELAY_SECONDS = 0.75
# Above this many files, the delay grows to keep the scans within EARLY_SCAN_CPU_RATIO.
GUARANTEED_FILE_COUNT = 100_000
# Early scans use this fraction of a core on each file system, after a burst of this many.
EARLY_SCAN_CPU_RATIO, EARLY_SCAN_BURST_COUNT = 0.015, 16
# A scan is exempt from the budgets if usage has gained this fraction of the headroom that its
# previous maximum left. So the number of exempt scans is logarithmic in the limit.
MIN_GROWTH_RATIO = 1 / 8
# A job is throttled ahead of a predicted violation by this time, because `cpu.max` acts at the next
# tick. Predictions that are wrong may take this fraction of its time, after a burst.
THROTTLE_LEAD_SECONDS = 0.004
FALSE_THROTTLE_RATIO, FALSE_THROTTLE_BURST_SECONDS = 0.001, 0.05
MAX_PREDICTION_SECONDS = 0.3
# The throttle comes after this fraction of the predicted time. A writer's rate can double between
# two scans, and each throttled scan then halves its headroom.
THROTTLE_PREDICTION_RATIO = 0.5
# The growth rate falls by this factor at most in each scan, because writers stall and resume.
RATE_DECAY_RATIO = 0.7
# The minimum interval of full scans by their purpose, in seconds and in multiples of their cost.
SUSPECTED_CHANGE_INTERVAL = (MAX_SCAN_DELAY_SECONDS, 10)
UNWATCHED_INTERVAL = (5.0, 200)
# Any job's writes make this scan due in all sandboxes, so the factor is multiplied by their number.
OUTSIDE_WRITE_INTERVAL = (30.0, 300)
# The cost of a full scan for each file is clamped, since the tree may have grown or hung since.
MIN_FILE_SCAN_SECONDS, MAX_FILE_SCAN_SECONDS = 5e-6, 1e-3


@dataclass(frozen=True, slots=True)
class DiskLimits:
    max_bytes: float = math.inf
    max_files: float = math.inf

    def is_exceeded_by(self, usage: DiskUsage) -> bool:
        if usage.is_partial:  # The unscanned part can have any size.
            return min(self.max_bytes, self.max_files) < math.inf
        return usage.total_bytes > self.max_bytes or usage.file_count > self.max_files

    def get_headroom(self, usage: DiskUsage) -> tuple[float, float]:
        return max(0, self.max_bytes - usage.total_bytes), max(0, self.max_files - usage.file_count)


class ScanSchedule:
    def __init__(self) -> None:
        self.limits = self.enforced_limits = DiskLimits()
        self._usage = self._max_usage = DiskUsage()
        self._rates = (0.0, 0.0)  # bytes and files per second
        self.is_growing = False  # The last scan was exempt from the budgets.
        self._has_grown = False
        self._quiet_scan_count = 0
        self._sample_time = self._scan_end_time = self.change_time = -math.inf
        self._scan_cost_seconds = self._full_scan_cost_seconds = 0.0
        self._full_scan_end_time = -math.inf
        self._turnover = self._full_scan_turnover = Totals()  # at the start of those scans
        # The times from which the budgets allow an early scan, and a throttle on a prediction.
        self._early_scan_time = self._false_throttle_time = -math.inf

    @property
    def is_quiet(self) -> bool:
        is_cheap = self._scan_cost_seconds <= MAX_QUIET_COST_SECONDS
        return is_cheap and self._quiet_scan_count >= QUIET_SCAN_COUNT

    def record_scan(
        self, usage: DiskUsage, sample_time: float, throttled_seconds: float, turnover: Totals
    ) -> None:
        """The job was stopped for `throttled_seconds` since the previous scan."""
        previous, maximum, limits = self._usage, self._max_usage, self.limits
        if self._sample_time == -math.inf:  # What the first scan finds is not growth.
            previous = usage
        # Growth began at the first event, unless the job was already growing.
        start_time = self._sample_time
        if not self._has_grown and start_time < self.change_time < sample_time:
            start_time = self.change_time
        elapsed_seconds = max(MIN_SCAN_DELAY_SECONDS, sample_time - start_time - throttled_seconds)
        growth = usage.total_bytes - previous.total_bytes, usage.file_count - previous.file_count
        byte_rate, file_rate = (
            max(amount / elapsed_seconds, rate * RATE_DECAY_RATIO)
            for amount, rate in zip(growth, self._rates, strict=True)
        )
        self._rates, self._has_grown = (byte_rate, file_rate), max(growth) > 0
        is_nearly_unchanged = abs(growth[0]) <= MAX_QUIET_CHANGE_BYTES and not growth[1]
        self._quiet_scan_count = self._quiet_scan_count + 1 if is_nearly_unchanged else 0
        byte_headroom, file_headroom = limits.get_headroom(maximum)
        self.is_growing = (
            usage.total_bytes - maximum.total_bytes > MIN_GROWTH_RATIO * byte_headroom
            or usage.file_count - maximum.file_count > MIN_GROWTH_RATIO * file_headroom
        )
        self._max_usage = DiskUsage(
            max(maximum.total_bytes, usage.total_bytes), max(maximum.file_count, usage.file_count)
        )
        self._usage, self._sample_time, self._turnover = usage, sample_time, turnover
        if not self.is_growing and throttled_seconds:
            burst_start_time = sample_time - FALSE_THROTTLE_BURST_SECONDS / FALSE_THROTTLE_RATIO
            self._false_throttle_time = (
                max(self._false_throttle_time, burst_start_time)
                + throttled_seconds / FALSE_THROTTLE_RATIO
            )

    def record_cost(self, now: float, cost_seconds: float, active_count: int) -> None:
        """`active_count` is the number of sandboxes that share the budget for early scans."""
        self._scan_end_time, self._scan_cost_seconds = now, cost_seconds
        charge_seconds = cost_seconds * max(1, active_count) / EARLY_SCAN_CPU_RATIO
        if self.is_growing:  # Leave room for two more scans, in case the job stalls meanwhile.
            self._early_scan_time = min(self._early_scan_time, now - 2 * charge_seconds)
            return
        burst_start_time = now - EARLY_SCAN_BURST_COUNT * charge_seconds
        self._early_scan_time = min(
            max(self._early_scan_time, burst_start_time) + charge_seconds,
            now + MAX_SCAN_DELAY_SECONDS,
        )

    def record_full_scan(self, now: float, cost_seconds: float, turnover: Totals) -> None:
        self._full_scan_end_time, self._full_scan_cost_seconds = now, cost_seconds
        self._full_scan_turnover = turnover

    def can_throttle_early(self, now: float) -> bool:
        return now >= self._false_throttle_time

    def get_routine_scan_time(self) -> float:
        """Return when a sandbox that has changed must be scanned."""
        excess_ratio = max(0, 1 - GUARANTEED_FILE_COUNT / (self._usage.file_count or 1))
        excess_seconds = excess_ratio * self._scan_cost_seconds / EARLY_SCAN_CPU_RATIO
        delay_seconds = QUIET_SCAN_DELAY_SECONDS if self.is_quiet else MAX_SCAN_DELAY_SECONDS
        return self._scan_end_time + delay_seconds + excess_seconds

    def get_early_scan_time(self) -> float:
        return max(self._early_scan_time, self._scan_end_time + MIN_SCAN_DELAY_SECONDS)

    def get_turnover_threshold(self, headroom_ratio: float) -> tuple[float, float]:
        """Return the turnover at which the job may have used `headroom_ratio` of its headroom."""
        byte_headroom, file_headroom = self.limits.get_headroom(self._usage)
        return (
            self._turnover.total_bytes + headroom_ratio * byte_headroom,
            self._turnover.file_count + headroom_ratio * file_headroom,
        )

    def get_throttle_time(self) -> float:
        """Return when to throttle the job, if it will pass an enforced limit before another scan
        could measure that.
        """
        seconds = self._predict_seconds_to_limit(self.enforced_limits)
        horizon_seconds = 3 * (self._scan_cost_seconds + THROTTLE_LEAD_SECONDS)
        if (
            not self._has_grown
            or seconds > min(horizon_seconds, MAX_PREDICTION_SECONDS)
            or not self.can_throttle_early(self._sample_time)
        ):
            return math.inf
        delay_seconds = THROTTLE_PREDICTION_RATIO * (seconds - THROTTLE_LEAD_SECONDS)
        return max(self._sample_time + delay_seconds, self._get_min_predicted_time())

    def get_predicted_scan_time(self) -> float:
        """Return when a growing job will have used a third of its headroom, if that is soon."""
        if (throttle_time := self.get_throttle_time()) < math.inf:
            return throttle_time
        seconds = self._predict_seconds_to_limit(self.limits) / 3
        if seconds > MAX_SCAN_DELAY_SECONDS:
            return math.inf
        return max(self._sample_time + seconds, self._get_min_predicted_time())

    def get_full_scan_time(
        self,
        turnover: Totals,
        has_unwatched_directories: bool,
        has_unconfirmed_links: bool,
        sandbox_count: int,
    ) -> float:
        """Return when to read all directories, to find the changes that raise no event."""
        byte_headroom, file_headroom = self.limits.get_headroom(self._usage)
        may_exceed = (
            turnover.total_bytes - self._full_scan_turnover.total_bytes > byte_headroom
            or turnover.file_count - self._full_scan_turnover.file_count > file_headroom
        )
        if has_unconfirmed_links or (has_unwatched_directories and may_exceed):
            min_seconds, cost_factor = SUSPECTED_CHANGE_INTERVAL
        elif has_unwatched_directories:
            min_seconds, cost_factor = UNWATCHED_INTERVAL
        elif may_exceed:
            min_seconds, cost_factor = OUTSIDE_WRITE_INTERVAL
            cost_factor *= sandbox_count
        else:
            return math.inf
        file_count = self._usage.file_count
        cost_seconds = min(
            max(self._full_scan_cost_seconds, file_count * MIN_FILE_SCAN_SECONDS),
            file_count * MAX_FILE_SCAN_SECONDS,
        )
        return self._full_scan_end_time + max(min_seconds, cost_factor * cost_seconds)

    def _get_min_predicted_time(self) -> float:
        """At its maximum usage a job needs no budget: it either nears the limit or slows down."""
        if self._usage.total_bytes < self._max_usage.total_bytes:
            return self.get_early_scan_time()
        return self._scan_end_time + MIN_SCAN_DELAY_SECONDS

    def _predict_seconds_to_limit(self, limits: DiskLimits) -> float:
        # The headroom is at least 1, so that a decaying rate ends the predictions.
        return min(
            (headroom + 1) / rate if rate else math.inf
            for headroom, rate in zip(limits.get_headroom(self._usage), self._rates, strict=True)
        )
