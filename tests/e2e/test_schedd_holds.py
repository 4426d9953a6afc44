import pytest

from tests.node.pool import EVICTED, HELD

from .cases import (
    DENY_SCHEDD_WRITE,
    EXCEED_DISK,
    EXCEED_MEMORY,
    assert_held,
    make_cases,
    parametrize_jobs,
)

pytestmark = pytest.mark.quick_on("trixie")
CONFIG = "SLOTGUARD_HOLD_VIA = schedd"


@parametrize_jobs(
    make_cases("disk", f"ignore_sigterm(); {EXCEED_DISK}", ["condor"], TransferringOutput="true"),
    make_cases("", EXCEED_MEMORY, ["own"]),
)
def test_job_is_held_through_schedd_bindings(job):
    reason = assert_held(job, 104 if job.cgroup_mode == "condor" else 102, code=1)
    assert "Job went over its" in reason
    job.wait_for_journal_event("finished")


@pytest.mark.on("trixie")
@pytest.mark.soak
def test_failed_hold_evicts_job_and_logs_reason(pool):
    with pool.override_config(f"{DENY_SCHEDD_WRITE}\nSLOTGUARD_HOLD_TIMEOUT = 10", "61-test.conf"):
        job = pool.submit_job(EXCEED_DISK)
        assert job.wait_for_event(EVICTED, HELD)[0] == EVICTED
        assert "the schedd: " in job.wait_for_journal_event("hold_failed")["message"]


@pytest.mark.on("forky")
def test_schedd_holds_job_when_later_file_overrides_drop_in(pool):
    with pool.override_config("WANT_HOLD = false\nSLOTGUARD_HOLD_VIA = auto", "zzz-test.conf"):
        assert_held(pool.submit_job(EXCEED_DISK), 104, code=1)


@pytest.mark.on("trixie")
@pytest.mark.soak
def test_schedd_holds_job_where_slot_type_has_retirement_time(pool):
    settings = "SLOT_TYPE_1_MaxJobRetirementTime = 3600\nSLOTGUARD_HOLD_VIA = auto"
    with pool.override_config(settings, "61-test.conf"):
        assert_held(pool.submit_job(EXCEED_DISK), 104, code=1)
