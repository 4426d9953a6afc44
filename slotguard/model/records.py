"""The journal's SLOTGUARD_RECORD. A record may gain keys, and must keep those that it has.

These are typed dictionaries because `history` and `report` read 100,000 of them in a second.
"""

from typing import NotRequired, TypedDict

from slotguard.model.resources import Amounts


class JobIdentity(TypedDict):
    time: int
    job: str
    owner: str
    slot: str
    verified: NotRequired[bool]  # only if false: the record is from the sandbox's ads


class ViolationRecord(JobIdentity):
    resource: str
    action: str
    limit: float
    usage: float
    reason: str


class ClosingRecord(JobIdentity):
    requested: Amounts
    limits: Amounts
    peaks: Amounts
    exceeded: dict[str, str]
    attributes: NotRequired[dict[str, float | str]]  # by scoped name, such as "MY.Memory"
