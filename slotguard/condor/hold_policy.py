"""Check that the startd's policy has the parts of the drop-in that a prompt hold needs."""

import re
from dataclasses import dataclass

from slotguard.condor.config import Config
from slotguard.policy.expressions import (
    EMPTY_ADS,
    Ad,
    get_expression_text,
    is_constant,
)

# The drop-in puts this attribute into each expression that a hold needs.
HOLD_ATTRIBUTE = "SlotguardHeldRun"
# The value that each expression must have for a job with a violation.
REQUIRED_VALUES = {
    "PREEMPT": "true",
    "WANT_HOLD": "true",
    "MAXJOBRETIREMENTTIME": "-1",
    "WANT_SUSPEND": "false",
}
SLOT_TYPE_SETTING = re.compile(r"SLOT_TYPE_(\d+)[_.](\w+?)(_VANILLA)?")
UNIVERSE_SUFFIXES = {"5": "_VANILLA", "13": "_VM"}


def prevents_hold(name: str, text: str | None) -> bool:
    """Return whether `text`, as the value of the policy expression `name`, can block a hold."""
    if text and HOLD_ATTRIBUTE in text:
        return False
    if name in ("PREEMPT", "WANT_HOLD"):
        return True
    return bool(text and (not is_constant(text) or EMPTY_ADS.evaluate(text) not in (None, 0, -1)))


def permits_hold(policy: Ad, job: Ad) -> bool:
    """`policy` is the slot's `Slot.Config` ad."""
    suffix = UNIVERSE_SUFFIXES.get(get_expression_text(job, "JobUniverse") or "5", "")
    return not any(
        prevents_hold(
            name, get_expression_text(policy, name + suffix) or get_expression_text(policy, name)
        )
        for name in REQUIRED_VALUES
    )


@dataclass(frozen=True)
class SlotTypeOverride:
    slot_type: int
    problem: str
    fix: str


def find_slot_type_overrides(config: Config) -> list[SlotTypeOverride]:
    """Return the SLOT_TYPE_n_* settings that replace the drop-in's part of an expression."""
    return [
        SlotTypeOverride(
            int(match[1]),
            f"{name} ({origin}) replaces slotguard's part of {match[2]}, so the startd does not"
            f" hold violating jobs in slots of type {match[1]}.",
            f"Write: {name} = ifThenElse($(SlotguardHolds), {REQUIRED_VALUES[match[2]]}, VALUE)",
        )
        for name, (value, origin) in config.definitions.items()
        if value
        and (match := SLOT_TYPE_SETTING.fullmatch(name))
        and match[2] in REQUIRED_VALUES
        and prevents_hold(match[2], value)
    ]
