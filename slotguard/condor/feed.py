"""Put attributes into slot ads, through a FIFO that a STARTD_CRON job copies to the startd.

The startd keeps the last ad of each tag until it restarts. For each ad that it receives, it tests
all of them against every slot. So tags are few, and ads are rare.
"""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import classad2

from slotguard import __version__
from slotguard.condor.claim import Claim
from slotguard.condor.hold_policy import HOLD_ATTRIBUTE


@dataclass(frozen=True)
class Expression:
    text: str

    def __str__(self) -> str:
        return self.text


type Value = str | int | float | bool | Expression | None
type Attributes = Mapping[str, Value]


def format_value(value: Value) -> str:
    if isinstance(value, str):
        return str(classad2.quote(value))
    return "undefined" if value is None else str(value)


class StartdFeed:
    """No method blocks. Each returns false if the startd is not reading."""

    def __init__(self, path: Path, condor_uid: int) -> None:
        self._path = path
        self._fd: int | None = None
        # An existing FIFO is kept, because a reader may already be waiting on it.
        with suppress(FileExistsError):
            os.mkfifo(path, 0o400)
        os.chown(path, condor_uid, 0)

    def send_hold(
        self, claim: Claim, reason: str | None, subcode: int | None, suspends: bool = False
    ) -> bool:
        """A `reason` of `None` cancels the hold: a merge cannot remove an attribute.

        One tag is enough, because policy reads the slot's internal ad, which keeps what was merged.
        """
        attributes = {
            HOLD_ATTRIBUTE: claim.run_id if reason else None,
            "SlotguardHoldReason": reason,
            "SlotguardHoldSubCode": subcode,
            "SlotguardHoldSuspends": suspends,
        }
        return self._send("hold", f"TARGET.Name == {format_value(claim.slot)}", attributes)

    def send_slot_attributes(self, slot: str, attributes: Attributes, job_id: str | None) -> bool:
        """Each slot name needs a tag, because the published ad is rebuilt for each update."""
        constraint = f"TARGET.Name == {format_value(slot)}"
        constraint += f" && TARGET.JobId =?= {format_value(job_id)}" if job_id else ""
        tag = re.sub(r"\W", "_", f"job_{slot.partition('@')[0]}")
        return self._send(tag, constraint, attributes)

    def send_health(
        self,
        expiry_time: int,
        unhealthy_slot_types: Collection[int],
        attributes: Attributes,
        update_collector: bool,
    ) -> bool:
        expiry: Value = expiry_time
        if unhealthy_slot_types:
            # HTCondor 23 gives a dynamic slot the negated SlotTypeID of its parent.
            type_ids = ", ".join(f"{type_id}, {-type_id}" for type_id in unhealthy_slot_types)
            expiry = Expression(f"member(MY.SlotTypeID, {{{type_ids}}}) ? 0 : {expiry_time}")
        attributes = {
            "SlotguardVersion": __version__,
            "SlotguardHealthyUntil": expiry,
            **attributes,
        }
        return self._send("health", "true", attributes, update_collector)

    def _send(
        self, tag: str, constraint: str, attributes: Attributes, update_collector: bool = False
    ) -> bool:
        lines = [f"{name} = {format_value(value)}" for name, value in attributes.items()]
        # Without `update:false`, STARTD_CRON_AUTOPUBLISH would update the collector for each ad.
        separator = f"- {tag} update:{str(update_collector).lower()}"
        ad = "\n".join([f"SlotMergeConstraint = {constraint}", *lines, separator, ""])
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
            os.write(self._fd, ad.encode())  # A write under 4 KiB is atomic.
        except OSError:
            return False
        return True
