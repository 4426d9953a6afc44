"""Checks of the kernel, the service and the execute directories."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from slotguard import health
from slotguard.condor.claim import DATA_SLOT_PROBLEM
from slotguard.condor.config import Config
from slotguard.condor.sandbox import parse_starter_pid
from slotguard.condor.startd import SlotSnapshot
from slotguard.condor.starter import Starter
from slotguard.linux import mounts
from slotguard.model.status import Finding, NodeStatus
from slotguard.model.units import KIB, format_bytes

# Includes a tolerance, because slots are sized from the free space at startd startup.
MAX_DISK_COMMIT_RATIO = 1.05
START_RECIPE = (
    "START = ($(START)) && (MY.DynamicSlot =?= true"
    " || (TARGET.RequestDisk > MY.SlotguardDiskAvailable) =!= true)"
)
PRESSURE_PATH = Path("/proc/pressure/memory")
READ_ONLY_DIRECTORIES = ("/usr", "/etc", "/boot")  # for the service, by its ProtectSystem


def check_pressure() -> Iterator[Finding]:
    try:
        PRESSURE_PATH.read_bytes()
    except OSError:
        yield Finding(
            "pressure",
            "warning",
            "The kernel has no pressure stall information, so a job that thrashes in its"
            " swap allowance is not held.",
            "Boot with psi=1",
        )


def check_metrics(config: Config) -> Iterator[Finding]:
    directory = Path(config.get("SLOTGUARD_METRICS_FILE") or "/run/none").parent
    is_protected = any(map(directory.resolve().is_relative_to, READ_ONLY_DIRECTORIES))
    if is_protected or not (directory.is_dir() and os.access(directory, os.W_OK)):
        yield Finding(
            "metrics",
            "warning",
            f"The daemon cannot write SLOTGUARD_METRICS_FILE in {directory}.",
            f"Create that directory, outside {', '.join(READ_ONLY_DIRECTORIES)}.",
        )


def check_io_device(config: Config) -> Iterator[Finding]:
    for directory in filter(Path.exists, sorted(config.execute_directories)):
        if config.find_values("SLOTGUARD_IO_.*") and not mounts.find_block_device(
            directory, os.getpid()
        ):
            yield Finding(
                "io-device",
                "warning",
                f"{directory} is not on a block device, so the I/O limits do not apply there.",
                "Move EXECUTE to a local disk, or remove the SLOTGUARD_IO_* settings.",
            )


def check_service(status: NodeStatus | str) -> Iterator[Finding]:
    if isinstance(status, str):
        yield Finding(
            "service",
            "error",
            f"Limits are not enforced: {status}",
            "systemctl enable --now slotguard",
        )
        return
    yield from status.health_errors
    cause_counts = Counter(cause for job in status.jobs for cause in job.not_enforced)
    del cause_counts[DATA_SLOT_PROBLEM]  # Expected for data slots.
    for cause, job_count in cause_counts.items():
        yield Finding(
            "service",
            "warning",
            f"{job_count} of the jobs: {cause}",
            "Find them with slotguard status, and run: slotguard explain JOB",
        )


def check_hold_route(
    config: Config, slots: list[SlotSnapshot] | str, expects_health: bool
) -> Iterator[Finding]:
    """Check the hold route. `SlotguardHealthy` verifies the feed, which also carries holds."""
    if isinstance(slots, str):
        yield health.build_startd_finding(slots)
    elif config.get("SLOTGUARD_HOLD_VIA").strip('"').lower() == "schedd":
        yield Finding(
            "hold-route",
            "warning",
            "Holds go to each job's schedd. This route cannot be tested without holding a job.",
            "Put this node in QUEUE_SUPER_USERS there, or use SLOTGUARD_HOLD_VIA = auto",
        )
    elif not all(slot.has_hold_policy for slot in slots):
        problem = "The startd's policy lacks slotguard's drop-in, so it holds no violating job."
        yield Finding(
            "hold-route", "error", problem, "Fix any drop-in finding, and run: condor_reconfig"
        )
    elif expects_health and not any(
        slot.ads.evaluate("MY.SlotguardHealthy") is True for slot in slots
    ):
        yield health.FEED_FINDING


def check_overcommit(config: Config, slots: list[SlotSnapshot]) -> Iterator[Finding]:
    if "SlotguardDiskAvailable" in config.get("START"):
        return
    allocated_bytes: Counter[int] = Counter()
    directories_by_device = {}
    for ads in (slot.ads for slot in slots):
        directory = config.get_execute_directory(ads.evaluate("MY.SlotID"))
        if isinstance(disk_kib := ads.evaluate("int(MY.Disk)"), int) and directory.exists():
            directories_by_device[device := directory.stat().st_dev] = directory
            allocated_bytes[device] += max(0, disk_kib) * KIB
    for device, total_bytes in allocated_bytes.items():
        if total_bytes > MAX_DISK_COMMIT_RATIO * (
            capacity_bytes := shutil.disk_usage(directories_by_device[device]).total
        ):
            yield Finding(
                "overcommit",
                "warning",
                f"Slots on {directories_by_device[device]} total {format_bytes(total_bytes)},"
                f" but its file system has {format_bytes(capacity_bytes)}."
                " Jobs within their limits can fill it.",
                f"Lower DISK, or refuse the jobs that cannot fit: {START_RECIPE}",
            )


def check_orphans(config: Config) -> Iterator[Finding]:
    orphans = [
        path
        for directory in sorted(config.execute_directories)
        for path in directory.glob("dir_*")
        if (pid := parse_starter_pid(path.name))
        and not Starter.from_pid(pid, path)
        and path.exists()
    ]
    if orphans:
        yield Finding(
            "orphans",
            "warning",
            f"Sandboxes with no live starter: {len(orphans)}, such as {orphans[0]}.",
            "Remove them, or restart the startd, which cleans its execute directories.",
        )
