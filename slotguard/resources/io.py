"""Bandwidth and operations on the sandbox's disk: `io.max` slows a job to its limits."""

import math
import re

from slotguard.model.resources import Amounts, Limits, ResourceSpec, Unit
from slotguard.model.units import MIB
from slotguard.resources.base import (
    CheckScheduler,
    JobCgroup,
    JobContext,
    Problems,
    RateTracker,
    ResourceController,
    find_missing_file,
    find_sandbox_device,
    get_enforced_threshold,
)

BANDWIDTH, OPERATIONS = Unit.BYTES_PER_SECOND, Unit.OPERATIONS_PER_SECOND
# Each resource's keys in `io.max` and in `io.stat`.
KERNEL_KEYS = {
    ResourceSpec("io_read", "SLOTGUARD_IO_READ_MBPS", BANDWIDTH, MIB): ("rbps", "rbytes"),
    ResourceSpec("io_write", "SLOTGUARD_IO_WRITE_MBPS", BANDWIDTH, MIB): ("wbps", "wbytes"),
    ResourceSpec("io_read_ops", "SLOTGUARD_IO_READ_IOPS", OPERATIONS): ("riops", "rios"),
    ResourceSpec("io_write_ops", "SLOTGUARD_IO_WRITE_IOPS", OPERATIONS): ("wiops", "wios"),
}
# The kernel refuses a limit of 1, and counts operations in 32 bits.
MIN_RATE, MAX_OPERATIONS_PER_SECOND = 2, 2**32 - 2


class IoController(ResourceController):
    specs = tuple(KERNEL_KEYS)

    def __init__(self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup) -> None:
        self._job, self._target = job, cgroup
        self._rates = RateTracker(cgroup.payload.start_time)
        self._device = find_sandbox_device(job)

    def apply_limits(self, limits: Limits) -> Problems:
        rates = {
            spec: max(MIN_RATE, int(min(threshold, maximum)))
            for spec in self.specs
            if (threshold := get_enforced_threshold(limits, spec)) is not None
            and (maximum := MAX_OPERATIONS_PER_SECOND if spec.unit is OPERATIONS else math.inf)
        }
        if not self._device:
            problem = "I/O is not limited: its sandbox is not on a block device"
            return {spec.key: problem for spec in rates}
        if rates:
            self._target.limits.set("io.max", self._format_io_max(rates))
        elif self._target.limits.is_overridden("io.max"):
            self._target.limits.restore("io.max", self._format_io_max({}))
        return find_missing_file(self._target.cgroup, "io.max", limits, *self.specs)

    def _format_io_max(self, rates: dict[ResourceSpec, int]) -> str:
        """A key that `rates` lacks gets its original value."""
        line = re.search(rf"^{self._device} .*", self._target.limits.get_original("io.max"), re.M)
        originals = dict(re.findall(r"(\w+)=(\w+)", line[0] if line else ""))
        fields = (
            f"{key}={rates.get(spec) or originals.get(key, 'max')}"
            for spec, (key, _) in KERNEL_KEYS.items()
        )
        return f"{self._device} {' '.join(fields)}"

    def sample_usage(self) -> Amounts:
        counters = self._target.cgroup.read_io_stat().get(self._device or "", {})
        totals: Amounts = {spec.key: counters.get(key, 0) for spec, (_, key) in KERNEL_KEYS.items()}
        return self._rates.compute_rates(self._job.node.get_time(), totals)
