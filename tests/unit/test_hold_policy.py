import classad2
import pytest

from slotguard.condor.config import Config
from slotguard.condor.hold_policy import find_slot_type_overrides, permits_hold

CHAINED = "MY.SlotguardHeldRun =?= 1"


@pytest.mark.parametrize(
    ("line", "slot_types"),
    [
        ("SLOT_TYPE_2_MaxJobRetirementTime = 3600", [2]),
        ("SLOT_TYPE_12.WANT_HOLD = false", [12]),
        ("SLOT_TYPE_1_PREEMPT_VANILLA = LoadAvg > 1", [1]),
        ("SLOT_TYPE_1_WANT_SUSPEND = true", [1]),
        ("SLOT_TYPE_1_MaxJobRetirementTime = 0", []),
        ("SLOT_TYPE_1_WANT_SUSPEND = false", []),
        (f"SLOT_TYPE_1_PREEMPT = {CHAINED} || LoadAvg > 1", []),
        ("SLOT_TYPE_1_PARTITIONABLE = true", []),
    ],
)
def test_slot_type_override_is_found_only_if_it_blocks_holds(line, slot_types):
    overrides = find_slot_type_overrides(Config.parse(f"{line}\n # at: site.conf, line 4\n"))
    assert [override.slot_type for override in overrides] == slot_types
    assert all("site.conf, line 4" in override.problem for override in overrides)


@pytest.mark.parametrize(
    ("override", "universe", "expected"),
    [
        ("", 5, True),
        ("PREEMPT = false", 5, True),
        ("PREEMPT = false", 11, False),
        ("PREEMPT_VANILLA = false", 5, False),
        ("MaxJobRetirementTime = 3600", 5, False),
    ],
)
def test_policy_is_checked_for_jobs_universe(override, universe, expected):
    names = ("PREEMPT", "PREEMPT_VANILLA", "WANT_HOLD", "MaxJobRetirementTime")
    policy = classad2.ClassAd({name: classad2.ExprTree(CHAINED) for name in names})
    policy.update(classad2.ClassAd(f"[{override}]"))
    assert permits_hold(policy, classad2.ClassAd({"JobUniverse": universe})) == expected
