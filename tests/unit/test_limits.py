import math

import classad2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotguard import SlotguardError
from slotguard.condor.startd import parse_snapshot
from slotguard.model.units import GIB, KIB, MIB
from slotguard.policy.job_policy import JobPolicy

from .helpers import compute_limit, make_ads, make_settings

USED_KIB = 8_192_026


@pytest.mark.parametrize(
    ("disk", "requested", "held_by_slot", "held_by_request"),
    [
        (21356484, 16777216, False, False),
        (12813890, 8388608, False, False),
        (8542594, 3250000, False, True),
        (12813890, 10000000, False, False),
        (4271297, 1, True, True),
    ],
)
def test_limit_by_slot_and_by_request_for_production_jobs(
    disk, requested, held_by_slot, held_by_request
):
    job = make_ads(f"Disk = {disk}", f"RequestDisk = {requested}; DiskUsage = {USED_KIB}")
    limits = [
        compute_limit("disk", policy, job).amount
        for policy in (make_settings(), make_settings(disk_limit_kb="RequestDisk"))
    ]
    assert [limit < USED_KIB * KIB for limit in limits] == [held_by_slot, held_by_request]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("RequestDisk = DiskUsage; DiskUsage = 7500", GIB),
        ("RequestDisk = 7500; DiskUsage = 15; DiskUsage_RAW = 6673", GIB),
        ("RequestDisk = 3; DiskUsage = 15; DiskUsage_RAW = 3", GIB),
        ("RequestDisk = 8000; DiskUsage = 7500; DiskUsage_RAW = 6673", 9 * MIB),
        ("RequestDisk = 8000; JobUniverse = 13", None),
    ],
)
def test_default_disk_limit(job, expected):
    assert compute_limit("disk", make_settings(), make_ads("Disk = 9216", job)).amount == expected


@pytest.mark.parametrize("disk", ["Disk = -25210961;", "", 'Disk = "a" + 1;'])
def test_invalid_slot_disk_affects_no_other_limit(disk):
    limits = JobPolicy(make_settings(), make_ads(f"{disk} Memory = 128")).limits
    assert limits["disk"].amount is None
    assert limits["disk"].problem
    assert limits["memory"].amount == 128 * MIB


@pytest.mark.parametrize(
    ("site_settings", "inherited", "memory", "swap"),
    [
        ({}, None, 2 * GIB, 0),
        ({}, 6 * GIB, 6 * GIB, 0),
        ({}, math.inf, None, None),
        ({"memory_limit_mb": "Memory / 2"}, math.inf, GIB, 0),
        ({"memory_limit_mb": "undefined"}, 2 * GIB, None, None),
    ],
)
def test_default_memory_limit_is_htcondors_cgroup_limit(site_settings, inherited, memory, swap):
    amounts = JobPolicy(make_settings(**site_settings), make_ads()).get_amounts(
        {"memory": inherited} if inherited else {}
    )
    assert (amounts.get("memory"), amounts.get("swap")) == (memory, swap)


def test_request_may_reference_slot():
    job = make_ads(
        job="RequestMemory = ifThenElse(MemoryUsage > 0, MemoryUsage, TARGET.Cpus * 100)"
    )
    job.job["MemoryUsage"] = 0
    policy = make_settings(memory_limit_mb="RequestMemory")
    assert compute_limit("memory", policy, job).amount == 200 * MIB


@pytest.mark.parametrize(
    "job",
    [
        "A0 = A0",
        ";".join(f"A{n} = A{n + 1} + A{n + 1}" for n in range(30)) + "; A30 = 1",
        'A0 = regexp("(a*)*b", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa")',
        "A0 = " + "+".join(["1"] * 1500),
    ],
    ids=["circular", "exponential", "regexp", "deep"],
)
def test_expensive_job_attribute_is_rejected(job):
    assert compute_limit(
        "disk", make_settings(disk_limit_kb="TARGET.A0"), make_ads(job=job)
    ).problem


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"disk_limit_kb": "2G"}, "not a ClassAd expression"),
        ({"disk_limit_kb": "-1"}, "the value -1 is not positive"),
        ({"disk_limit_kb": '"lots"'}, "is not a number"),
        ({"memory_limit": "1"}, "did you mean SLOTGUARD_MEMORY_LIMIT_MB"),
        ({"hold_via": "shadow"}, "'auto', 'startd' or 'schedd'"),
    ],
)
def test_invalid_setting_is_reported_with_name_and_file(setting, cause):
    with pytest.raises(SlotguardError, match=rf"SLOTGUARD_\w+ = .* \(site.conf, line 3\).*{cause}"):
        make_settings(**setting)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("0", 86400),
        ("-1", 86400),
        ('"3600"', 3600),
        ('" 1.5"', 1.5),
        ('"1h"', 86400),
        ("{}", 86400),
    ],
)
def test_invalid_attribute_gives_limit_of_unset_attribute(value, expected):
    job = make_ads(job=f'AcctGroup = "long"; MaxRuntime = {value}')
    policy = make_settings(wall_time_limit='AcctGroup =?= "long" ? (MaxRuntime ?: 86400) : 60')
    assert compute_limit("wall_time", policy, job).amount == expected


@pytest.mark.parametrize(("slot_disk", "expected"), [(1024, MIB), (0, GIB)])
def test_zero_request_gives_default_disk_limit(slot_disk, expected):
    job = make_ads(f"Disk = {slot_disk}", "RequestDisk = 0; DiskUsage = 5")
    assert compute_limit("disk", make_settings(disk_limit_kb="RequestDisk"), job).amount == expected


def test_failed_memory_expression_gives_htcondors_limit():
    job_policy = JobPolicy(make_settings(memory_limit_mb="TARGET.Missing"), make_ads())
    assert job_policy.get_amounts({"memory": 6 * GIB})["memory"] == 6 * GIB
    assert "so the default applies" in job_policy.problems[0]


@pytest.mark.parametrize(
    "job",
    [
        "WantDocker = TARGET.Memory > 0; JobUniverse = 5",
        "WantDocker = true; JobUniverse = 10",
        "WantDocker = true; JobUniverse = 11",
        "JobUniverse = isUndefined(TARGET.Memory) ? 5 : 13",
    ],
)
def test_job_attribute_cannot_claim_external_runtime(job):
    assert (
        JobPolicy(make_settings(), make_ads(job=job)).get_amounts()
        == JobPolicy(make_settings(), make_ads(job="")).get_amounts()
    )


def test_job_attribute_copied_into_slot_ad_is_untrusted():
    copied = 'AcctGroup = regexp("a", "b")'
    slot = f'[ MyType = "Machine"; Name = "s"; JobId = "1.0"; JobStart = 5; {copied} ]'
    (snapshot,) = parse_snapshot([slot, f'[ MyType = "Slot.Claim"; {copied} ]'])
    policy = make_settings(file_limit='(AcctGroup ?: "none") == "none" ? 10 : 1000')
    assert compute_limit("files", policy, snapshot.build_claim(["AcctGroup"]).ads).amount == 10


# Each limit has a ceiling, so no value of A or B may give more than 1000.
BOUNDED_LIMITS = [
    "min({A ?: 1000, 1000})",
    "min({int(TARGET.A ?: 500) * (B ?: 1), 1000})",
    'A =?= "large" ? 1000 : min({B ?: 10, 100})',
    'Owner == "bob" ? undefined : min({(A ?: 5) / (B ?: 1), 1000})',
    'ifThenElse(regexp("^x", A ?: ""), 1000, 10)',
    "isUndefined(A) ? 7 : (A > 1000 ? 1000 : A)",
]
LITERALS = st.sampled_from(
    [
        *("0", "-1", "7", "1e308", "9223372036854775807", "true", "undefined", "error", "{}", "[]"),
        *('""', '"7"', '"-7"', '"large"', '"log"', 'real("NaN")', 'real("INF")', "A", "B"),
        *("TARGET.Disk", "MY.Owner", 'regexp("a", "b")', 'eval("1")', "time()", "absTime(0)"),
    ]
)
ATTRIBUTE_VALUES = st.recursive(
    LITERALS,
    lambda operand: st.builds(
        "({} {} {})".format, operand, st.sampled_from(["+", "*", "/", "&&", "?:", "=="]), operand
    ),
    max_leaves=3,
)
BUILT_IN_NAMES = ["RequestDisk", "DiskUsage", "DiskUsage_RAW", "WantDocker", "JobUniverse"]


@given(
    st.sampled_from(BOUNDED_LIMITS),
    st.dictionaries(st.sampled_from(["A", "B", *BUILT_IN_NAMES]), ATTRIBUTE_VALUES),
)
def test_no_attribute_value_gains_more_than_valid_value_or_absence(expression, attributes):
    job = make_ads("Memory = 128; Disk = 9216; Cpus = 1", 'Owner = "alice"')
    job.job.update({name: classad2.ExprTree(value) for name, value in attributes.items()})
    policy = make_settings(
        wall_time_limit=expression,
        action='(A ?: "") == "x" && B > 0 ? "evict" : "hold"',
        burst="(A ?: 0) + (B ?: 0) =?= 12345",
    )
    job_policy = JobPolicy(policy, job)
    amounts = job_policy.get_amounts()
    assert 0 < amounts["wall_time"] <= 1000
    assert amounts["disk"] <= GIB
    assert (amounts["memory"], amounts["processes"]) == (128 * MIB, 8192)
    assert ("log" in job_policy.actions.values(), job_policy.bursts) == (False, set())


def test_invalid_setting_shows_its_invisible_characters():
    with pytest.raises(SlotguardError, match=r"= 2 \*\\xa0Disk "):
        make_settings(disk_limit_kb="2 *\xa0Disk")
