import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotguard import SlotguardError
from slotguard.model import bursting
from slotguard.policy.job_policy import JobPolicy

from .helpers import make_ads, make_settings


def evaluate_actions(text, job='Owner = "alice"'):
    job_policy = JobPolicy(make_settings(action=text), make_ads(job=job))
    return job_policy.actions["memory"], job_policy.actions["disk"], len(job_policy.problems)


@pytest.mark.parametrize("text", ['"log"', "log", '"LOG"', 'Owner == "alice" ? "log" : "hold"'])
def test_action_quotes_are_optional(text):
    assert evaluate_actions(text) == ("log", "log", 0)


def test_job_cannot_override_resource_or_action_keyword():
    job_attributes = 'SlotguardResource = "disk"; hold = "log"'
    policy = 'ifThenElse(SlotguardResource == "disk", "log", hold)'
    assert evaluate_actions(policy, job_attributes) == ("hold", "log", 0)


@pytest.mark.parametrize("value", ["1/0", 'regexp("a", "b")', '"explode"', "{}"])
def test_invalid_attribute_gives_action_of_unset_attribute(value):
    assert evaluate_actions("TARGET.Wish", f"Wish = {value}") == ("hold", "hold", 1)
    assert evaluate_actions('TARGET.Wish ?: "evict"', f"Wish = {value}") == ("evict", "evict", 1)


def test_invalid_attribute_does_not_cancel_exemption_by_valid_one():
    policy = 'Owner == "bob" && AcctGroup == "a" || Queue =?= "test" ? "log" : "hold"'
    assert (
        evaluate_actions(policy, 'Owner = "bob"; AcctGroup = regexp("a", "b"); Queue = "test"')[0]
        == "log"
    )


@pytest.mark.parametrize(
    "setting", [{"action": '"kill"'}, {"action": "logs"}, {"burst": "yes"}, {"burst": '"true"'}]
)
def test_misspelled_keyword_is_rejected(setting):
    with pytest.raises(SlotguardError, match=r"site\.conf"):
        make_settings(**setting)


@given(st.dictionaries(st.integers(), st.integers(-100, 100)), st.integers(-300, 50))
def test_fewest_bursts_with_largest_excess_are_revoked(excesses, headroom):
    selected = bursting.select_jobs_to_revoke(excesses, headroom)
    remaining = [excess for key, excess in excesses.items() if key not in selected]
    assert all(excesses[key] > 0 and excesses[key] >= max(remaining, default=0) for key in selected)
    assert not selected or headroom + sum(excesses[key] for key in selected[:-1]) < 0
    assert headroom + sum(map(excesses.get, selected)) >= 0 or max(remaining, default=0) <= 0


def test_pressure_removes_headroom_only_if_little_is_free():
    assert bursting.compute_headroom(free=15, total=100, pressure=0.5) < 0
    assert bursting.compute_headroom(free=15, total=100) == 5
    assert bursting.compute_headroom(free=60, total=100, pressure=0.5) == 50
