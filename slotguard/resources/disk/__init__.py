"""Disk space and the number of files in a job's sandbox."""

import math
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from slotguard.model.resources import AdReader, Amounts, Limits, ResourceSpec, Unit, Violation
from slotguard.model.status import FileUsage
from slotguard.model.units import GIB, KIB, MIB
from slotguard.resources.base import (
    CheckScheduler,
    HeadroomProbe,
    JobCgroup,
    JobContext,
    NodeContext,
    Problems,
    ResourceController,
    get_checked_limit,
)
from slotguard.resources.disk import reasons, volume

# Methods import these on first use: the commands import this module, and need no disk monitor.
if TYPE_CHECKING:
    from slotguard.disk.usage_estimator import DiskUsage
    from slotguard.resources.disk.trees import JobTrees

SUBCODE = 104  # HTCondor's own, which retry_request_disk looks for
STORED_KEY = "inherited"  # the initial sizes of the job's large external files
# The daemon is told of a peak that has grown by this factor, plus 1 MiB.
REPORTED_GROWTH_FACTOR = 1.05


def has_default_disk_request(ads: AdReader) -> bool:
    """Before HTCondor 25.2 that request is `DiskUsage`: the size of the job's input.

    The startd gets the request as a number, and later overwrites `DiskUsage`. What stays is the
    raw size, which the schedd rounded up to a quarter of the nearest power of ten.
    """
    request, usage, raw = (
        ads.evaluate(f"TARGET.{name}") for name in ("RequestDisk", "DiskUsage", "DiskUsage_RAW")
    )
    if isinstance(raw, int) and raw > 0:
        step = 10 ** int(math.log10(raw / 5) + 1) / 4
        if request == int(math.ceil(raw / step) * step):
            return True
    return request is not None and request == usage


def get_default_disk_limit(ads: AdReader) -> str | None:
    if ads.is_vm_job:
        return None
    # A slot with no disk at all is the result of `request_disk = 0` without rounding.
    if has_default_disk_request(ads) or ads.evaluate("MY.Disk") == 0:
        return f"ifThenElse(MY.Disk >= 0, max({{MY.Disk, {GIB // KIB}}}), MY.Disk)"
    return "MY.Disk"


DISK = ResourceSpec(
    "disk",
    "SLOTGUARD_DISK_LIMIT_KB",
    Unit.BYTES,
    KIB,
    default=get_default_disk_limit,
    subcode=SUBCODE,
    request="Disk",
    retry_version=(25, 10),
    can_burst=True,
    requires_cgroup=False,
    is_in_summary=True,
)
FILES = ResourceSpec(
    "files",
    "SLOTGUARD_FILE_LIMIT",
    Unit.COUNT,
    subcode=SUBCODE,
    requires_cgroup=False,
    # The starter reads the whole sandbox for a report. If it blocks for 30 s, the hold is lost.
    max_reported_peak=20_000,
)


class DiskController(ResourceController):
    specs = (DISK, FILES)

    def __init__(
        self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup | None
    ) -> None:
        self._job, self._scheduler = job, scheduler
        self._trees: JobTrees | None = None  # never on an LVM volume
        self._volume_usage: Amounts = {}
        self._limits: Limits = {}
        self._was_running = self._is_check_due = False

    @classmethod
    def start_services(cls, node: NodeContext) -> None:
        from slotguard.resources.disk.filesystems import FilesystemRegistry

        node.get_service(FilesystemRegistry)

    @classmethod
    def measure_free_capacity(cls, execute_directory: Path) -> Amounts:
        return {DISK.key: shutil.disk_usage(execute_directory).free}

    def close(self) -> None:
        if self._trees:
            self._trees.close()

    def apply_limits(self, limits: Limits) -> Problems:
        job = self._job
        self._limits = {s.key: limit for s in self.specs if (limit := get_checked_limit(limits, s))}
        if job.has_volume:
            self._scheduler.post(self._poll_volume)
            return {}
        trees = self._trees = self._trees or self._open_trees()
        trees.set_limits(self._limits.get(DISK.key), self._limits.get(FILES.key))
        layer_path = target.layer_path if (target := job.cgroup) else None
        if layer_path != trees.layer_path:
            trees.set_layer(layer_path)
        self._watch_growth(trees)
        if self._was_running and not job.is_running and not job.is_terminating:
            trees.sandbox.monitor.request_scan()
        self._was_running = job.is_running
        return {}

    def sample_usage(self) -> Amounts:
        if not (trees := self._trees):
            return self._volume_usage
        self._job.record_usage(DISK, trees.get_peak_bytes())
        # Earlier releases require `small_bytes`, should the package be downgraded.
        stored_links = {"small_bytes": 0, "large": trees.sandbox.monitor.get_external_sizes()}
        self._job.stored_state[STORED_KEY] = stored_links
        return {DISK.key: trees.get_confirmed_bytes(), FILES.key: trees.usage.file_count}

    def check_limits(self) -> Violation | None:
        self._is_check_due = False
        if not (trees := self._trees):
            usage = self._volume_usage
            return self._build_violation(int(usage[DISK.key]), int(usage[FILES.key]))
        if not (report := trees.take_report()):
            return None
        violation = None
        try:
            violation = self._build_violation(report.total_bytes, report.file_count)
            return (violation := violation or self._build_tree_size_violation(report))
        finally:
            if not violation:
                trees.divide_limits()

    def get_next_check_time(self) -> float:
        return 0 if self._is_check_due else math.inf

    def get_headroom_probe(self) -> HeadroomProbe | None:
        return self._trees.sandbox.filesystem if self._trees else None

    def get_burst_usage(self) -> float:
        return self._trees.usage.total_bytes if self._trees else 0

    def list_largest_files(self, count: int) -> list[FileUsage]:
        return self._trees.list_largest_files(count) if self._trees else []

    def _open_trees(self) -> "JobTrees":
        from slotguard.resources.disk.trees import JobTrees

        stored_sizes = (self._job.stored_state.get(STORED_KEY) or {}).get("large", {})
        sizes = {int(inode): size for inode, size in stored_sizes.items()}
        return JobTrees(self._job, self._scheduler, sizes, self._request_check, self._record_growth)

    def _request_check(self) -> None:
        self._is_check_due = True
        self._scheduler.reschedule_check(self)

    def _record_growth(self) -> None:
        assert self._trees
        self._job.record_usage(DISK, self._trees.get_peak_bytes())
        self._job.record_usage(FILES, self._trees.usage.file_count)
        self._watch_growth(self._trees)

    def _watch_growth(self, trees: "JobTrees") -> None:
        def get_warning_amount(key: str) -> float:
            limit, peak = self._limits.get(key), self._job.peaks.get(key, 0)
            return limit.warning_amount if limit and limit.warning_amount > peak else math.inf

        next_peak = REPORTED_GROWTH_FACTOR * self._job.peaks.get(DISK.key, 0) + MIB
        trees.notify_above(
            min(next_peak, get_warning_amount(DISK.key)), get_warning_amount(FILES.key)
        )

    def _poll_volume(self) -> None:
        def handle_usage(usage: Amounts) -> None:
            if usage:
                self._volume_usage = usage
                for spec in self.specs:
                    self._job.record_usage(spec, usage[spec.key])
                self._request_check()
            self._scheduler.call_later(volume.POLL_INTERVAL_SECONDS, self._poll_volume)

        def measure_usage() -> Amounts:
            parent_path = str(self._job.sandbox_path.parent)
            return volume.measure_volume(self._job.find_scratch_path(), parent_path)

        self._scheduler.run_in_thread(measure_usage, handle_usage)

    def _build_violation(self, used: int, file_count: int) -> Violation | None:
        disk, files = self._limits.get(DISK.key), self._limits.get(FILES.key)
        if files and file_count > files.threshold and not (disk and used > disk.threshold):
            reason = reasons.format_file_reason(files.amount, file_count)
            return Violation(FILES.key, files.amount, file_count, reason)
        if not disk or used <= disk.threshold:
            return None
        largest = self.list_largest_files(1)
        sentences = [reasons.format_disk_reason(disk.amount, used, file_count, largest)]
        # One system call can go on allocating after the scans that `used` is from.
        needed = max([used, self.get_burst_usage(), *(file.bytes for file in largest)])
        if not self._job.has_spawned:
            input_mib = self._job.evaluate("int(TARGET.TransferInputSizeMB)")
            input_bytes = MIB * input_mib if isinstance(input_mib, int) else 0
            sentences.append(reasons.format_input_note(input_bytes if input_bytes > 0 else 0))
            needed = max(needed, input_bytes)
        sentences.append(self._job.format_recommendation(DISK, needed))
        return Violation(DISK.key, disk.amount, used, " ".join(sentences))

    def _build_tree_size_violation(self, usage: "DiskUsage") -> Violation | None:
        from slotguard.resources.disk.trees import TREE_SIZE_REASON

        for key, amount in ((DISK.key, usage.total_bytes), (FILES.key, usage.file_count)):
            if usage.is_partial and (limit := self._limits.get(key)):
                return Violation(key, limit.amount, amount, TREE_SIZE_REASON, is_fatal=True)
        return None
