"""Query the startd for the job in a slot. No job can change the answer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import classad2

from slotguard import SlotguardError
from slotguard.condor import tools
from slotguard.condor.claim import Claim, build_claim, read_owner
from slotguard.condor.config import Config
from slotguard.condor.hold_policy import HOLD_ATTRIBUTE, permits_hold
from slotguard.policy.expressions import Ad, Ads

# A retried query waits behind all pending startd requests, and a violating job waits for its
# answer. So the timeout is long.
QUERY_TIMEOUT_SECONDS = 300


class SlotSnapshot:
    """The ads that the startd's snapshot has for one slot, by `MyType`."""

    def __init__(self) -> None:
        self.parts: dict[str, Ad] = defaultdict(classad2.ClassAd)
        self.job_text = "[]"

    @property
    def ads(self) -> Ads:
        return Ads(self.parts["Machine"], self.parts["Slot.Claim"])

    @property
    def has_hold_policy(self) -> bool:
        return permits_hold(self.parts["Slot.Config"], self.ads.job)

    def build_claim(self, copied_names: Collection[str] = ()) -> Claim | None:
        """Return `None` if no job runs in the slot.

        `copied_names` are the job's attributes in the slot ad. Each becomes a reference to the job
        ad, so that it is evaluated as untrusted.
        """
        ads = self.ads
        for name in copied_names:
            if name in ads.slot and name in ads.job:
                ads.slot[name] = classad2.ExprTree(f"TARGET.{name}")
        held_run = Ads(self.parts["Slot.State"], ads.job).evaluate(f"MY.{HOLD_ATTRIBUTE}")
        return build_claim(
            slot=ads.slot.get("Name"),
            job_id=ads.slot.get("JobId"),
            started=ads.slot.get("JobStart"),
            owner=read_owner(ads),
            schedd=str(ads.evaluate("MY.RemoteScheddName") or ""),
            startd_holds=self.has_hold_policy,
            held_run=str(held_run or ""),
            slot_ad=repr(ads.slot),
            job_ad=self.job_text,
        )


def parse_snapshot(lines: Iterable[str]) -> Iterator[SlotSnapshot]:
    """Each slot's ad is followed by those of its policy, its state and its job, one on a line.

    One slot is parsed at a time, because parsed ads take several times the memory of their text.
    """
    slot = None
    for line in lines:
        if not (text := line.removesuffix("\n")).startswith("[") or not text.endswith("]"):
            continue
        try:
            ad_type = str((ad := classad2.ClassAd(text))["MyType"])
        except Exception:  # One invalid ad must not hide the others. Its type differs by release.
            continue
        if ad_type == "Machine":
            yield from filter(None, [slot])
            slot = SlotSnapshot()
        if slot:
            slot.parts[ad_type] = ad
            slot.job_text = text if ad_type == "Slot.Claim" else slot.job_text
    yield from filter(None, [slot])


def query_slots(
    config: Config, constraint: str = "true", timeout_seconds: int = tools.TOOL_TIMEOUT_SECONDS
) -> Iterator[SlotSnapshot]:
    """Runs `condor_status`, because the bindings cannot request the snapshot with the job's ad."""
    address_file = Path(config.get("STARTD_ADDRESS_FILE"))
    try:
        address = address_file.read_text().partition("\n")[0]
    except OSError as error:
        raise SlotguardError(f"{address_file}: {error.strerror}") from None
    options = ["-snapshot", "-sort", "no", "-long:new", "-constraint", constraint]
    command = ["condor_status", "-direct", address, *options]
    return parse_snapshot(tools.iterate_output_lines(*command, timeout_seconds=timeout_seconds))


class StartdClient:
    def query_claims(self, config: Config, slot_names: Collection[str]) -> dict[str, Claim]:
        """Blocks. The keys are the starters' names for their slots: "" on a node with one slot."""
        names = ",".join(map(classad2.quote, slot_names))
        constraint = f"TotalSlots == 1 || member(splitSlotName(Name)[0], {{{names}}})"
        claims = {}
        for slot in query_slots(config, constraint, QUERY_TIMEOUT_SECONDS):
            if claim := slot.build_claim(config.copied_job_attributes):
                is_only_slot = slot.ads.slot.get("TotalSlots") == 1
                claims["" if is_only_slot else claim.slot.partition("@")[0]] = claim
        return claims
