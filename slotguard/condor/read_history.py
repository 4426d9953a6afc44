"""The child process of `PoolHistory`: read_history SCHEDD SINCE OWNER [ATTRIBUTE...].

Prints a closing record, as a line of JSON, for each job in the schedd's history that has run.
"""

import json
import math
import sys
from typing import Any

import classad2
import htcondor2

from slotguard.model.records import ClosingRecord
from slotguard.model.resources import Outcome
from slotguard.model.units import KIB, MIB, escape_name

SIZES = {"memory": ("Memory", MIB), "disk": ("Disk", KIB), "cpu": ("Cpus", 1)}
# By HoldReasonSubCode. HTCondor 23 gives 0 for its own memory hold.
HELD_RESOURCES = {0: "memory", 101: "processes", 102: "memory", 103: "wall_time", 104: "disk"}
HOLD_OUTCOMES = {21: Outcome.HOLD, 34: Outcome.HELD_BY_HTCONDOR}
PROJECTION = [
    *("ClusterId", "ProcId", "Owner", "LastRemoteHost", "EnteredCurrentStatus"),
    *("RemoteUserCpu", "RemoteSysCpu", "LastRemoteWallClockTime", "ResidentSetSize", "ImageSize"),
    *("HoldReasonCode", "HoldReasonSubCode", "LastHoldReasonCode", "LastHoldReasonSubCode"),
    *("MemoryUsage", "DiskUsage", "SlotguardPeakMemoryUsage", "SlotguardPeakDiskUsage"),
    *(text.format(name) for name, _ in SIZES.values() for text in ("Request{}", "{}Provisioned")),
]


def read_value(ad: Any, name: str) -> float | str | None:
    value = ad.eval(name) if name in ad else None
    is_number = type(value) in (int, float, bool) and math.isfinite(value)  # type: ignore[arg-type]
    return value if is_number or type(value) is str else None


def build_record(ad: Any, attribute_names: list[str]) -> ClosingRecord:
    def read_number(*names: str) -> float:
        values = (read_value(ad, name) for name in names)
        return next((value for value in values if isinstance(value, int | float) and value > 0), 0)

    record = ClosingRecord(
        time=int(read_number("EnteredCurrentStatus")),
        job=f"{read_number('ClusterId')}.{read_number('ProcId')}",
        owner=escape_name(str(read_value(ad, "Owner"))),
        slot="",
        requested={},
        limits={},
        peaks={
            "cpu_time": read_number("RemoteUserCpu") + read_number("RemoteSysCpu"),
            "wall_time": read_number("LastRemoteWallClockTime"),
        },
        exceeded={},
        attributes={
            f"TARGET.{name}": value
            for name in attribute_names
            if (value := read_value(ad, name)) is not None
        },
    )
    for key, (name, scale) in SIZES.items():
        if request := read_number(f"Request{name}"):
            record["requested"][key] = request * scale
        if provisioned := read_number(f"{name}Provisioned"):
            record["attributes"][f"MY.{name}"] = provisioned
        if key != "cpu" and (peak := read_number(f"SlotguardPeak{name}Usage", f"{name}Usage")):
            record["peaks"][key] = peak * scale
    outcome = HOLD_OUTCOMES.get(int(read_number("HoldReasonCode", "LastHoldReasonCode")))
    subcode = int(read_number("HoldReasonSubCode", "LastHoldReasonSubCode"))
    if outcome and subcode in HELD_RESOURCES and (subcode or outcome is not Outcome.HOLD):
        record["exceeded"][HELD_RESOURCES[subcode]] = outcome
    return record


def print_records(name: str, since: str, owner: str, *attribute_names: str) -> None:
    location = htcondor2.Collector().locate(htcondor2.DaemonType.Schedd, name)
    constraint = "LastRemoteWallClockTime > 0"
    constraint += f" && Owner == {classad2.quote(owner)}" if owner else ""
    projection = [*PROJECTION, *attribute_names]
    stop = classad2.ExprTree(f"EnteredCurrentStatus < {int(since)}")
    for ad in htcondor2.Schedd(location).history(constraint, projection, since=stop):
        print(json.dumps(build_record(ad, list(attribute_names))))


if __name__ == "__main__":
    try:
        print_records(*sys.argv[1:])
    except Exception as error:
        sys.exit(str(error))
