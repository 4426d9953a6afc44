"""Cores: `cpu.max` slows a job to its limit."""

import math
import os

from slotguard.model.resources import Amounts, Limits, ResourceSpec, Unit
from slotguard.resources.base import (
    CgroupOwner,
    CheckScheduler,
    JobCgroup,
    JobContext,
    Problems,
    RateTracker,
    ResourceController,
    find_missing_file,
    get_enforced_threshold,
)

CPU = ResourceSpec("cpu", "SLOTGUARD_CPU_LIMIT", Unit.CORES, request="Cpus")

PERIOD_MICROSECONDS, MIN_QUOTA_MICROSECONDS = 100_000, 1000
# As HTCondor sets `cpu.weight` on its own cgroups.
WEIGHT_PER_CORE, MAX_WEIGHT = 100, 10_000


class CpuController(ResourceController):
    specs = (CPU,)

    def __init__(self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup) -> None:
        self._job, self._target = job, cgroup
        self._rates = RateTracker(cgroup.payload.start_time)

    def apply_limits(self, limits: Limits) -> Problems:
        cores, cpu_max = get_enforced_threshold(limits, CPU), None
        if cores and cores < (os.cpu_count() or math.inf):
            quota = max(MIN_QUOTA_MICROSECONDS, round(cores * PERIOD_MICROSECONDS))
            cpu_max = f"{quota} {PERIOD_MICROSECONDS}"
        self._target.limits.set("cpu.max", cpu_max)
        if self._target.owner is CgroupOwner.DAEMON and self._job.cores is not None:
            weight = min(max(WEIGHT_PER_CORE * self._job.cores, 1), MAX_WEIGHT)
            self._target.cgroup.write("cpu.weight", weight)
        return find_missing_file(self._target.cgroup, "cpu.max", limits, CPU)

    def sample_usage(self) -> Amounts:
        seconds = self._target.cgroup.read_counters("cpu.stat").get("usage_usec", 0) / 1e6
        return self._rates.compute_rates(self._job.node.get_time(), {CPU.key: seconds})
