"""Each of slotguard's parsers accepts any input, or raises its documented error."""

from contextlib import suppress

import classad2
from hypothesis import given
from hypothesis import strategies as st

from slotguard import SlotguardError
from slotguard.condor.config import Config
from slotguard.condor.startd import parse_snapshot
from slotguard.policy.job_policy import JobPolicy

from .helpers import make_ads, make_settings


def concatenate_pieces(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map("".join)


EXPRESSIONS = concatenate_pieces(
    *("A", "Memory", "MY.", "TARGET.", "1", "1e308", "*", "-", "/", "?:", "(", ")", "{", "}", ","),
    *("[", "]", '"', "'", "\\", " ", "max(", "real(", '"INF"', "undefined", "error", "\0", "é"),
)


@given(EXPRESSIONS, EXPRESSIONS)
def test_policy_accepts_any_setting_and_job_attribute(setting, attribute):
    job = make_ads()
    with suppress(Exception):
        job.job["A"] = job.job["RequestDisk"] = classad2.ExprTree(attribute)
    policies = [make_settings(disk_limit_kb="A", action="A", burst="A")]
    with suppress(SlotguardError):
        policies.append(make_settings(disk_limit_kb=setting or "1"))
    for policy in policies:
        assert 0 < JobPolicy(policy, job).get_amounts().get("disk", 1) < 2**60


@given(concatenate_pieces("A", " = ", "\n", " # at: f", " @=end\n", "@end", "STARTD.", "x"))
def test_config_parser_accepts_any_dump(noise):
    assert Config.parse(f"FIRST = 1\n # at: f\n{noise}").get("FIRST") == "1"


@given(
    concatenate_pieces(
        "[", "]", "\n", 'MyType = "Machine";', 'MyType = "Slot.Claim";', "JobId = 1;", '"'
    )
)
def test_snapshot_parser_accepts_any_output(noise):
    valid_ad = '[ MyType = "Machine"; Name = "slot1@node"; JobId = "1.0"; JobStart = 5 ]'
    claims = [slot.build_claim() for slot in parse_snapshot([*noise.split("\n"), valid_ad])]
    assert [claim.job_id for claim in claims if claim] == ["1.0"]
