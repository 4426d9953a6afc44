"""What processor time and wall time share."""

from slotguard.model.resources import ResourceSpec, Violation

SUBCODE = 103  # The drop-in gives jobs with this subcode SIGTERM and a grace period.


def build_time_violation(spec: ResourceSpec, noun: str, limit: float, used: float) -> Violation:
    reason = (
        f"Job used up its {spec.format_amount(limit)} of {noun}."
        f" Last measured: {spec.format_amount(used)}."
        " The site sets this limit: split the work into shorter jobs, or checkpoint."
    )
    return Violation(spec.key, limit, used, reason)
