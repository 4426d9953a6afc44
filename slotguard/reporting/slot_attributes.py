"""The Slotguard* attributes of slot ads, in HTCondor's units."""

import math

from slotguard.model.resources import ResourceSpec, ResourceSpecs, select_requested_sizes
from slotguard.model.status import JobStatus

# Usage is republished when it changes by more than this fraction of the limit.
MIN_USAGE_CHANGE_RATIO = 0.05

type SlotAttributes = dict[str, str | int | None]


def get_attribute_names(spec: ResourceSpec) -> tuple[str, str]:
    """Return the names of the attributes for the limit and for the usage."""
    return f"Slotguard{spec.request}Limit", f"Slotguard{spec.request}Usage"


def get_peak_name(spec: ResourceSpec) -> str:
    """The shadow copies a name to the job ad only if it ends in `Usage`."""
    return f"SlotguardPeak{spec.request}Usage"


def get_available_name(spec: ResourceSpec) -> str:
    return f"Slotguard{spec.request}Available"


def build_slot_attributes(specs: ResourceSpecs, job: JobStatus | None) -> SlotAttributes:
    """If `job` is None, every attribute is undefined."""
    attributes: SlotAttributes = {
        "SlotguardJobId": job.job if job else None,
        "SlotguardState": job.state if job else None,
    }
    for key, spec in select_requested_sizes(specs).items():
        amounts = (job.limits.get(key), job.usage.get(key)) if job else (None, None)
        for name, amount in zip(get_attribute_names(spec), amounts, strict=True):
            attributes[name] = None if amount is None else math.ceil(amount / spec.scale)
    return attributes


def has_significant_change(previous: SlotAttributes, current: SlotAttributes) -> bool:
    def has_changed(name: str) -> bool:
        old, new = previous[name], current[name]
        if name.endswith("Usage") and isinstance(old, int) and isinstance(new, int):
            scale = int(current[name.replace("Usage", "Limit")] or new)
            return abs(new - old) > MIN_USAGE_CHANGE_RATIO * scale
        return old != new

    return any(map(has_changed, current))
