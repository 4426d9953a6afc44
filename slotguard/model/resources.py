"""The description of a resource, and of a job's limit and violation on one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Protocol

from slotguard.model.units import format_bytes, format_duration

SETTING_PREFIX = "SLOTGUARD_"

type Amounts = dict[str, float]  # by resource key, in bytes, seconds or counts


class Action(StrEnum):
    """The values of SLOTGUARD_ACTION."""

    HOLD = "hold"
    EVICT = "evict"
    LOG = "log"


class Outcome(StrEnum):
    """What came of a violation: the `action` of journal records and metrics."""

    HOLD = "hold"
    EVICT = "evict"
    LOG = "log"
    ALREADY_EXITED = "none"
    HELD_BY_HTCONDOR = "htcondor"


class Unit(Enum):
    BYTES = auto()
    BYTES_PER_SECOND = auto()
    OPERATIONS_PER_SECOND = auto()
    SECONDS = auto()
    CORES = auto()
    COUNT = auto()


class AdReader(Protocol):
    """A job's two ads, as a resource's default reads them."""

    @property
    def is_vm_job(self) -> bool: ...

    def evaluate(self, text: str) -> object:
        """Return the value of the ClassAd expression `text`, or `None` if it has none."""


@dataclass(frozen=True)
class ResourceSpec:
    """Settings, metric labels, slot attributes and command choices all derive from this."""

    key: str  # in JSON, the journal, metrics and SlotguardResource
    setting: str  # empty if the resource is only measured
    unit: Unit
    scale: int = 1  # `unit`s in one unit of the setting and of HTCondor's attributes
    # The expression for a site that has not set one. `None` is no limit.
    default: str | Callable[[AdReader], str | None] | None = None
    subcode: int | None = None  # `None` if the limit only slows the job
    request: str | None = None  # "Memory" for the job's RequestMemory and the slot's Memory
    # The first HTCondor release whose submit files have `retry_request_*` for it.
    retry_version: tuple[int, int] | None = None
    # The resource whose action this one takes, and without whose limit it has no default.
    parent: str | None = None
    allows_zero: bool = False
    can_burst: bool = False
    requires_cgroup: bool = True  # if false, it is limited for VM jobs too
    requires_freeze: bool = True  # if false, a violating job gets time to save its work
    is_in_summary: bool = False  # named in the message of the closing record
    has_warning: bool = True  # if it has a `subcode`
    # Above this peak the job is not suspended before its hold, as the starter would be slow.
    max_reported_peak: float = math.inf
    is_cumulative: bool = False  # its usage is a running total

    def format_amount(self, amount: float) -> str:
        match self.unit:
            case Unit.BYTES:
                return format_bytes(amount)
            case Unit.BYTES_PER_SECOND:
                return f"{format_bytes(amount)}/s"
            case Unit.OPERATIONS_PER_SECOND:
                return f"{amount:.0f}/s"
            case Unit.SECONDS:
                return format_duration(amount)
            case Unit.CORES:
                return f"{round(amount, 2):g}"
            case Unit.COUNT:
                return f"{amount:.0f}"

    def round_amount(self, amount: float) -> float:
        return round(amount, 2) if self.unit in (Unit.SECONDS, Unit.CORES) else round(amount)


type ResourceSpecs = Mapping[str, ResourceSpec]  # by key


def format_amounts(specs: ResourceSpecs, amounts: Amounts) -> str:
    parts = (f"{key} {specs[key].format_amount(amounts[key])}" for key in specs if key in amounts)
    return ", ".join(parts) or "none"


def serialize_amounts(specs: ResourceSpecs, amounts: Amounts) -> Amounts:
    """Return `amounts` rounded for JSON."""
    return {key: specs[key].round_amount(amounts[key]) for key in specs if key in amounts}


def select_requested_sizes(specs: ResourceSpecs) -> ResourceSpecs:
    """Return the resources that a job requests in bytes."""
    return {key: spec for key, spec in specs.items() if spec.request and spec.unit is Unit.BYTES}


@dataclass(frozen=True, slots=True)
class Limit:
    """One limit of one job, as it stands now."""

    amount: float  # from the site's policy; hold reasons name this
    threshold: float  # `amount`, or more during a burst and after the job's exit
    action: Action
    may_burst: bool = False
    is_checked: bool = True  # false once a further violation would change nothing
    warning_amount: float = math.inf

    def get_next_threshold(self, usage: float) -> float:
        """Return the next amount at which a job that has used `usage` is warned or stopped."""
        return (
            self.warning_amount if usage < self.warning_amount < self.threshold else self.threshold
        )

    @property
    def is_enforced(self) -> bool:
        return self.action is not Action.LOG


type Limits = Mapping[str, Limit]


@dataclass(frozen=True)
class Violation:
    """The field names are a stored format."""

    resource: str
    limit: float
    usage: float
    reason: str  # has no quote, backslash, dollar sign or control character
    is_fatal: bool = False  # a burst cannot help, as after an OOM kill
    is_held_by_htcondor: bool = False
