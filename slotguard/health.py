"""The checks that decide whether a violating job would be held. The daemon and `doctor` run them.

A slot is healthy unless one of them gives an error for it.
"""

from collections.abc import Iterator
from pathlib import Path

from slotguard import SlotguardError
from slotguard.condor.config import Config
from slotguard.condor.hold_policy import HOLD_ATTRIBUTE, find_slot_type_overrides
from slotguard.linux.cgroup import Cgroup
from slotguard.model.status import Finding
from slotguard.policy.settings import Settings, parse_settings
from slotguard.resources import SPECS

DROP_IN_FILENAME = "zz-slotguard-hold.conf"
REQUIRED_HOLD_MACROS = ("PREEMPT", "WANT_HOLD", "WANT_HOLD_REASON", "WANT_HOLD_SUBCODE")
HOLD_LATENCY_MACROS = ("MAXJOBRETIREMENTTIME", "WANT_SUSPEND", "WANT_VACATE")
FEED_FINDING = Finding(
    "hold-route",
    "error",
    "The startd does not read the daemon's feed, so it holds no violating job.",
    "Keep SlotguardFeed in STARTD_CRON_JOBLIST, and run: condor_reconfig",
)


def build_startd_finding(cause: str) -> Finding:
    problem = f"The startd does not respond, so no new job can be verified or held: {cause}"
    fix = "Start HTCondor, and grant READ access to root on this node."
    return Finding("hold-route", "error", problem, fix)


def has_drop_in(config: Config) -> bool:
    return bool(config.get("SLOTGUARDHOLDS"))


def read_settings(config: Config, previous: Settings | None) -> Settings:
    """Raise if they are invalid, or if `previous` have vanished together with the drop-in."""
    settings = parse_settings(config.definitions, SPECS)
    if previous and previous.serialize() and not settings.serialize() and not has_drop_in(config):
        raise SlotguardError(
            f"HTCondor reads neither {DROP_IN_FILENAME} nor any SLOTGUARD_ setting: has"
            " configuration management purged them?"
        )
    return settings


def check_cgroups(root: Path) -> Iterator[Finding]:
    if not (root / "cgroup.controllers").exists():
        fix = "Boot with systemd.unified_cgroup_hierarchy=1"
        yield Finding("cgroups", "error", f"cgroup v2 is not mounted on {root}.", fix)
        return
    with Cgroup(root / "system.slice") as services:
        enabled_controllers = services.read("cgroup.subtree_control").split()
    for name in ("memory", "io", "cpu", "pids"):
        if name not in enabled_controllers:
            yield Finding(
                "cgroups",
                "error" if name == "memory" else "warning",
                f"The {name} controller is not enabled for services, so its limits do not apply.",
                "Start slotguard-jobs.service. Look for cgroup_disable= and DisableControllers=.",
            )


def check_drop_in(config: Config) -> Iterator[Finding]:
    if config.get("SLOTGUARD_HOLD_VIA").strip('"').lower() == "schedd":
        return
    if not has_drop_in(config):
        problem = f"HTCondor does not read {DROP_IN_FILENAME}."
        yield Finding("drop-in", "error", problem, "Put it in LOCAL_CONFIG_DIR.")
        return
    for name in (*REQUIRED_HOLD_MACROS, *HOLD_LATENCY_MACROS):
        if HOLD_ATTRIBUTE not in config.get(name):
            yield Finding(
                "drop-in",
                "error" if name in REQUIRED_HOLD_MACROS else "warning",
                f"{config.origins.get(name)} overwrites slotguard's part of {name}.",
                f"Move that line to a file that is read before {DROP_IN_FILENAME}.",
            )
    for override in find_slot_type_overrides(config):
        yield Finding("drop-in", "error", override.problem, override.fix, override.slot_type)
