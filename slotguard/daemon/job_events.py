"""The journal's entries about an identified job. `history` and `report` read their records."""

import json
import math
import time
from collections.abc import Mapping

from slotguard.condor.claim import Claim
from slotguard.daemon.state_store import JobRecord
from slotguard.model.events import Event
from slotguard.model.records import ClosingRecord, JobIdentity, ViolationRecord
from slotguard.model.resources import (
    Amounts,
    Outcome,
    Unit,
    Violation,
    format_amounts,
    serialize_amounts,
)
from slotguard.model.units import MAX_NAME_CHARS
from slotguard.policy.expressions import Ads, Evaluation
from slotguard.policy.settings import Settings
from slotguard.reporting.journal import Journal
from slotguard.resources import SPECS

OUTCOME_PHRASES = {
    Outcome.HOLD: "is to be held",
    Outcome.EVICT: "is to be evicted",
    Outcome.LOG: "is only logged",
    Outcome.ALREADY_EXITED: "had already exited",
    Outcome.HELD_BY_HTCONDOR: "was killed by the kernel, and is left to HTCondor's own hold",
}
# Not all: the journal compresses a field of over 512 bytes, and then reads it far more slowly.
RECORDED_SPECS = {
    key: spec for key, spec in SPECS.items() if spec.subcode or spec.unit is Unit.BYTES
}
SUMMARY_SPECS = {key: spec for key, spec in SPECS.items() if spec.is_in_summary}

REPLAYED_ATTRIBUTES = (
    *(f"MY.{spec.request}" for spec in SPECS.values() if spec.request),
    *("TARGET.AcctGroup", "TARGET.JobBatchName", "TARGET.MaxRuntime"),
)
MAX_ATTRIBUTE_COUNT = 24

type Fields = Mapping[str, str | float | None]


def log_job_event(journal: Journal, claim: Claim, event: Event, text: str, fields: Fields) -> None:
    message = f"Job {claim.job_id} of {claim.owner} in {claim.slot} {text}"
    fields = fields if claim.is_verified else {**fields, "verified": "false"}
    journal.log(event, message, job=claim.job_id, owner=claim.owner, slot=claim.slot, **fields)


def build_identity(claim: Claim) -> JobIdentity:
    identity = JobIdentity(
        time=round(time.time()), job=claim.job_id, owner=claim.owner, slot=claim.slot
    )
    if not claim.is_verified:
        identity["verified"] = False
    return identity


def serialize_record(record: JobIdentity) -> str:
    return json.dumps(record, separators=(",", ":"))


def log_violation(journal: Journal, claim: Claim, violation: Violation, outcome: Outcome) -> None:
    record = ViolationRecord(
        **build_identity(claim),
        resource=violation.resource,
        action=outcome,
        limit=round(violation.limit, 2),
        usage=round(violation.usage, 2),
        reason=violation.reason,
    )
    fields: Fields = {
        "resource": record["resource"],
        "action": record["action"],
        "limit": record["limit"],
        "usage": record["usage"],
        "record": serialize_record(record),
    }
    text = f"{OUTCOME_PHRASES[outcome]}: {violation.reason}"
    log_job_event(journal, claim, Event.EXCEEDED, text, fields)


def read_requests(ads: Ads) -> Amounts:
    return {
        key: float(request * spec.scale)
        for key, spec in SPECS.items()
        if spec.request
        and isinstance(request := ads.evaluate(f"int(TARGET.Request{spec.request})"), int)
        and request > 0
    }


def read_attributes(ads: Ads, settings: Settings) -> dict[str, float | str]:
    """Return what a replay needs, besides the requests: the slot's size and what the site reads."""
    names = dict.fromkeys(REPLAYED_ATTRIBUTES)
    for text in filter(None, (*settings.limits.values(), settings.options.action)):
        names |= dict.fromkeys(Evaluation(text, ads).reads)
    values = {name: ads.evaluate(name) for name in list(names)[:MAX_ATTRIBUTE_COUNT]}
    return {
        name: value[:MAX_NAME_CHARS] if isinstance(value, str) else value
        for name, value in values.items()
        if isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value))
    }


def log_closing_record(journal: Journal, job: JobRecord, settings: Settings) -> None:
    """Log a job's peaks against its requests, unless it was never identified."""
    if not job.claim or job.limits is None:
        return
    requests = read_requests(ads := job.claim.ads)
    record = ClosingRecord(
        **build_identity(job.claim),
        requested=serialize_amounts(SPECS, requests),
        limits=serialize_amounts(RECORDED_SPECS, job.limits),
        peaks=serialize_amounts(RECORDED_SPECS, job.peaks),
        exceeded=job.exceeded,
        attributes=read_attributes(ads, settings),
    )
    text = (
        f"has left its slot. Used: {format_amounts(SUMMARY_SPECS, job.peaks)}."
        f" Requested: {format_amounts(SPECS, requests)}."
    )
    log_job_event(journal, job.claim, Event.FINISHED, text, {"record": serialize_record(record)})
