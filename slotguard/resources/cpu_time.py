"""Processor time of all of a job's processes, across checkpoint restarts."""

import math
import os
from collections.abc import Sequence

from slotguard.linux.cgroup import Cgroup
from slotguard.linux.process import ProcessStat
from slotguard.model.resources import Amounts, Limit, Limits, ResourceSpec, Unit, Violation
from slotguard.resources.base import (
    MIN_CHECK_INTERVAL_SECONDS,
    CgroupOwner,
    CheckScheduler,
    JobCgroup,
    JobContext,
    Problems,
    ResourceController,
    get_checked_limit,
)
from slotguard.resources.time_limits import SUBCODE, build_time_violation

CPU_TIME = ResourceSpec(
    "cpu_time",
    "SLOTGUARD_CPU_TIME_LIMIT",
    Unit.SECONDS,
    subcode=SUBCODE,
    requires_freeze=False,
    is_in_summary=True,
    is_cumulative=True,
)

# The seconds that the job's processes used before they were moved into the cgroup.
PRE_MIGRATION_XATTR = "carried-cpu"
# The seconds used in each cgroup, by its inode: a checkpoint restart can create a new one.
STORED_KEY = "cpu_seconds"


class CpuTimeController(ResourceController):
    specs = (CPU_TIME,)

    def __init__(self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup) -> None:
        self._job, self._cgroup, self._owner = job, cgroup.cgroup, cgroup.owner
        self._inode = str(self._cgroup.stat().st_ino)
        self._pre_migration_seconds = float(self._cgroup.get_xattr(PRE_MIGRATION_XATTR) or 0)
        self._limit: Limit | None = None
        self._next_check_time = math.inf

    def record_migration(self, processes: Sequence[ProcessStat]) -> None:
        # A session that returns to its own cgroup has been counted in the job's.
        if self._owner is CgroupOwner.DAEMON:
            self._pre_migration_seconds += sum(process.cpu_seconds for process in processes)
            self._cgroup.set_xattr(PRE_MIGRATION_XATTR, str(self._pre_migration_seconds))

    def apply_limits(self, limits: Limits) -> Problems:
        self._limit, self._next_check_time = get_checked_limit(limits, CPU_TIME), 0
        return {}

    def sample_usage(self) -> Amounts:
        seconds = self.sample_sub_cgroup(self._cgroup)[CPU_TIME.key]
        totals = self._job.stored_state.setdefault(STORED_KEY, {})
        totals[self._inode] = max(totals.get(self._inode, 0), seconds + self._pre_migration_seconds)
        return {CPU_TIME.key: sum(totals.values())}

    def sample_sub_cgroup(self, cgroup: Cgroup) -> Amounts:
        return {CPU_TIME.key: cgroup.read_counters("cpu.stat").get("usage_usec", 0) / 1e6}

    def check_limits(self) -> Violation | None:
        self._next_check_time = math.inf
        if not (limit := self._limit):
            return None
        if (used := self.sample_usage()[CPU_TIME.key]) > limit.threshold:
            return build_time_violation(CPU_TIME, "processor time", limit.amount, used)
        self._job.record_usage(CPU_TIME, used)
        delay_seconds = (limit.get_next_threshold(used) - used) / (os.cpu_count() or 1)
        now = self._job.node.get_time()
        self._next_check_time = now + max(MIN_CHECK_INTERVAL_SECONDS, delay_seconds)
        return None

    def get_next_check_time(self) -> float:
        return self._next_check_time
