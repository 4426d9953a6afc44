"""Time since a job's first spawn, less the time that it was suspended, which the startd knows."""

import math

from slotguard.model.resources import Amounts, Limit, Limits, ResourceSpec, Unit, Violation
from slotguard.resources.base import (
    MIN_CHECK_INTERVAL_SECONDS,
    CheckScheduler,
    JobCgroup,
    JobContext,
    Problems,
    ResourceController,
    get_checked_limit,
)
from slotguard.resources.time_limits import SUBCODE, build_time_violation

WALL_TIME = ResourceSpec(
    "wall_time",
    "SLOTGUARD_WALL_TIME_LIMIT",
    Unit.SECONDS,
    subcode=SUBCODE,
    requires_cgroup=False,
    requires_freeze=False,
)

SUSPENDED_POLL_INTERVAL_SECONDS = 5.0


class WallTimeController(ResourceController):
    specs = (WALL_TIME,)

    def __init__(
        self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup | None
    ) -> None:
        self._job, self._scheduler = job, scheduler
        self._limit: Limit | None = None
        self._suspended_seconds = 0
        self._verified_seconds = 0.0  # the running time that the startd has confirmed
        self._next_query_time = 0.0  # infinity while a query is pending

    def apply_limits(self, limits: Limits) -> Problems:
        self._limit = get_checked_limit(limits, WALL_TIME)
        return {}

    def sample_usage(self) -> Amounts:
        if not self._job.is_running:
            return {}
        # The peak falls when the startd reports a suspension.
        seconds = self._job.peaks[WALL_TIME.key] = self._get_seconds(self._job.node.get_time())
        return {WALL_TIME.key: seconds}

    def check_limits(self) -> Violation | None:
        if not (limit := self._limit):
            return None
        if (used := self._verified_seconds) > limit.threshold:
            return build_time_violation(WALL_TIME, "running time", limit.amount, used)
        query_time = self._job.node.get_time()

        def record_suspension(is_suspended: bool, suspended_seconds: int) -> None:
            self._suspended_seconds = suspended_seconds
            delay = SUSPENDED_POLL_INTERVAL_SECONDS if is_suspended else MIN_CHECK_INTERVAL_SECONDS
            self._next_query_time = self._job.node.get_time() + delay
            if not is_suspended:
                self._verified_seconds = self._get_seconds(query_time)
                self._job.record_usage(WALL_TIME, self._verified_seconds)
            self._scheduler.reschedule_check(self)

        self._next_query_time = math.inf
        self._job.query_suspension(record_suspension)
        return None

    def get_next_check_time(self) -> float:
        if not self._limit or not self._job.is_running:
            return math.inf
        if self._verified_seconds > self._limit.threshold:
            return 0
        threshold = self._limit.get_next_threshold(self._verified_seconds)
        deadline = (self._job.spawn_time or 0) + self._suspended_seconds + threshold
        return max(deadline, self._next_query_time)

    def _get_seconds(self, now: float) -> float:
        return max(0, now - (self._job.spawn_time or now) - self._suspended_seconds)
