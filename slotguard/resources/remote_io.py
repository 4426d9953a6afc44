"""Bytes that a job moves on other file systems than its sandbox's. Measured, and not limited.

A process counts its storage I/O on all file systems, with that of the children that it has reaped.
The cgroup counts I/O by block device. The difference from the sandbox's device is the rest.
"""

from slotguard.linux import process
from slotguard.model.resources import Amounts, Limits, ResourceSpec, Unit
from slotguard.resources.base import (
    CheckScheduler,
    JobCgroup,
    JobContext,
    Problems,
    ResourceController,
    find_sandbox_device,
)

REMOTE_READ = ResourceSpec("remote_read", "", Unit.BYTES, is_cumulative=True)
REMOTE_WRITE = ResourceSpec("remote_write", "", Unit.BYTES, is_cumulative=True)
# For the job's current process: its key, and for reads and writes the offset of the counters.
STORED_KEY = "remote_io"

type Counts = tuple[int, int]  # bytes read and written


def read_counts(pid: int, name: str = "io") -> Counts:
    """Writes count when they enter the page cache, unless the file is deleted before writeback."""
    fields = process.read_int_fields(pid, name)
    written = fields.get("write_bytes", 0) - fields.get("cancelled_write_bytes", 0)
    return fields.get("read_bytes", 0), written


class RemoteIoController(ResourceController):
    specs = (REMOTE_READ, REMOTE_WRITE)

    def __init__(self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup) -> None:
        self._job, self._cgroup, self._payload = job, cgroup.cgroup, cgroup.payload
        self._device = find_sandbox_device(job)
        self._offsets: list[int] | None = None

    def apply_limits(self, limits: Limits) -> Problems:
        if self._offsets is None and (counts := self._measure_counts()):
            key, *offsets = self._job.stored_state.get(STORED_KEY) or [None]
            if key != self._payload.key:
                totals = (int(self._job.peaks.get(spec.key, 0)) for spec in self.specs)
                offsets = [total - count for total, count in zip(totals, counts, strict=True)]
            self._offsets = offsets
        return {}

    def sample_usage(self) -> Amounts:
        if not self._offsets or not (counts := self._measure_counts()):
            return {}
        self._job.stored_state[STORED_KEY] = [self._payload.key, *self._offsets]
        return {
            spec.key: max(count + offset, self._job.peaks.get(spec.key, 0))
            for spec, count, offset in zip(self.specs, counts, self._offsets, strict=True)
        }

    def _measure_counts(self) -> Counts | None:
        """Each counter is read before any that its bytes can move to, so none counts twice."""
        starter_pid, pids = self._job.starter_pid, {*self._cgroup.list_pids(), self._payload.pid}
        read = written = 0
        if self._payload.parent_pid == starter_pid:  # It reaps the job's first process.
            read, written = read_counts(starter_pid)
            own_read, own_written = read_counts(starter_pid, f"task/{starter_pid}/io")
            read, written = read - own_read, written - own_written
        for process_read, process_written in map(read_counts, sorted(pids)):
            read, written = read + process_read, written + process_written
        memory = self._cgroup.read_counters("memory.stat")
        local = self._cgroup.read_io_stat().get(self._device or "", {})
        if not self._cgroup.has_file("io.stat"):  # It has been removed, or cannot count.
            return None
        unwritten = memory.get("file_dirty", 0) + memory.get("file_writeback", 0)
        return read - local.get("rbytes", 0), written - unwritten - local.get("wbytes", 0)
