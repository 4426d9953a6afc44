"""Checks for errors in HTCondor's configuration and slot sizes."""

import re
from collections.abc import Iterator

from slotguard import SlotguardError
from slotguard.condor.config import Config
from slotguard.model.status import Finding, NodeStatus
from slotguard.model.units import KIB, format_bytes
from slotguard.policy.expressions import EMPTY_ADS, Ad, Ads, is_constant
from slotguard.policy.settings import parse_settings
from slotguard.resources import SPECS

# A reused claim keeps its slot size, so a finding requires most slots to exceed this ratio.
MAX_SLOT_TO_REQUEST_RATIO = 4


def check_settings(config: Config, status: NodeStatus | str) -> Iterator[Finding]:
    problem = None if isinstance(status, str) else status.settings_problem
    try:
        parse_settings(config.definitions, SPECS)
    except SlotguardError as error:
        problem = str(error)
    if problem:
        fix = "Correct it, and run: systemctl reload slotguard"
        yield Finding("settings", "error", problem, fix)


def check_memory_policy(config: Config) -> Iterator[Finding]:
    policy = config.get("CGROUP_MEMORY_LIMIT_POLICY") or "hard"
    is_limited = policy in ("hard", "custom") or config.get("SLOTGUARD_MEMORY_LIMIT_MB")
    if config.get("BASE_CGROUP") and not is_limited:
        yield Finding(
            "memory-policy",
            "warning",
            f"CGROUP_MEMORY_LIMIT_POLICY = {policy} sets no memory limit on cgroup v2, and"
            " slotguard follows it.",
            "Set SLOTGUARD_MEMORY_LIMIT_MB = Memory. To let jobs use spare memory, also set"
            " SLOTGUARD_BURST = true.",
        )


def check_site_holds(config: Config) -> Iterator[Finding]:
    def is_disabled(name: str, slotguard_macro: str) -> bool:
        site_expression = (
            config.get(name).removeprefix(f"{config.get(slotguard_macro)} || ") or "false"
        )
        return is_constant(site_expression) and EMPTY_ADS.evaluate(site_expression) is not True

    if re.search(r"\bDiskUsage\b", config.get("WANT_HOLD"), re.IGNORECASE):
        yield Finding(
            "site-holds",
            "warning",
            "The site also holds jobs by DiskUsage, as HOLD_IF_DISK_EXCEEDED does. That counts"
            " apparent sizes, so it holds jobs with sparse files, and jobs in a burst.",
            "Remove that policy: slotguard enforces the disk limit.",
        )
    if is_disabled("PREEMPT", "SLOTGUARDPREEMPTS") and not is_disabled(
        "WANT_HOLD", "SLOTGUARDHOLDS"
    ):
        yield Finding(
            "site-holds",
            "warning",
            "The site sets WANT_HOLD without PREEMPT, so its own holds never trigger.",
            "Add the same condition to PREEMPT, or write it as: use POLICY: WANT_HOLD_IF(...)",
        )


def check_tmp(config: Config) -> Iterator[Finding]:
    mounted_paths = config.get("MOUNT_UNDER_SCRATCH").replace('"', " ").replace(",", " ").split()
    if "/tmp" not in mounted_paths:
        yield Finding(
            "tmp",
            "warning",
            "/tmp is outside the sandbox, so files that jobs write there are not counted.",
            "Set MOUNT_UNDER_SCRATCH = /tmp,/var/tmp",
        )


def check_slot_disk(config: Config, slots: list[Ads]) -> Iterator[Finding]:
    def get_kib(ad: Ad, name: str) -> float:
        value = Ads(ad, EMPTY_ADS.job).evaluate(f"real(MY.{name})")
        return value if isinstance(value, float) else 0

    for ads in slots:
        if get_kib(ads.slot, "Disk") < 0:
            yield Finding(
                "slot-disk",
                "warning",
                f"{ads.slot['Name']} has a negative Disk: its slots exceed the total disk.",
                "Before HTCondor 23.6 each slot is rounded up to 0.1% of the disk: upgrade.",
            )
    rounding, sizes = config.get_request_rounding("Disk") or "RequestDisk", []
    for ads in slots:
        requested = Ads(ads.job, ads.slot).evaluate(f"real({rounding})")
        if ads.slot.get("DynamicSlot") and isinstance(requested, float) and requested > 0:
            sizes.append((requested * KIB, get_kib(ads.slot, "Disk") * KIB))
    oversized_slots = [
        (requested, allocated)
        for requested, allocated in sizes
        if allocated > MAX_SLOT_TO_REQUEST_RATIO * requested
    ]
    if len(oversized_slots) > len(sizes) / 2:
        yield Finding(
            "slot-disk",
            "warning",
            f"Slots are much larger than MODIFY_REQUEST_EXPR_REQUESTDISK specifies: one has"
            f" {format_bytes(oversized_slots[0][1])} for {format_bytes(oversized_slots[0][0])}."
            " The default limit is the slot's.",
            "To limit jobs to their request, set SLOTGUARD_DISK_LIMIT_KB = RequestDisk",
        )
