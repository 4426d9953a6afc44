"""Memory limits while the daemon is down, and bursts, on the simulated node."""

from unittest.mock import Mock

import pytest

from slotguard.daemon.shutdown import release_jobs
from slotguard.linux import process
from slotguard.model.units import GIB, MIB
from slotguard.resources.memory.detector import MemoryViolationDetector

from .simulation import NODE_MEMORY, SLOT_MEMORY


def read_aggregate_limit(job):
    return (job.payload.cgroup_path.parent / "memory.max").read_text()


@pytest.mark.parametrize("has_htcondor_cgroup", [False, True])
def test_job_keeps_finite_memory_max_if_daemon_ends_before_its_hold(node, has_htcondor_cgroup):
    node.set_settings(memory_limit_mb="100")
    job = node.start_job(has_htcondor_cgroup)
    job.use_memory(110 * MIB)
    node.advance_clock(1)
    assert (job.is_frozen, job.read_file("memory.max")) == (True, "max")
    node.crash_daemon()
    assert not job.is_frozen
    assert 110 * MIB < int(job.read_file("memory.high")) < int(job.read_file("memory.max"))
    assert int(job.read_file("memory.max")) < NODE_MEMORY
    node.start_daemon().advance_clock(1)
    assert job.is_frozen
    node.advance_clock(10)
    assert (job.outcome, len(node.journal.find_entries("exceeded"))) == ("held 102", 1)


def test_jobs_share_half_of_free_memory_while_daemon_is_down(node):
    jobs = [node.start_job() for _ in range(3)]
    node.crash_daemon()
    added_bytes = sum(int(job.read_file("memory.max")) - SLOT_MEMORY for job in jobs)
    assert added_bytes == pytest.approx(node.meminfo["MemAvailable"] / 2, abs=3)


def test_violating_job_stalls_before_its_hard_limit_on_full_node_without_daemon(node):
    node.meminfo["MemAvailable"] = MIB
    job = node.start_job()
    node.crash_daemon()
    release_jobs(node.cgroup_root)
    limits = [int(job.read_file(name)) for name in ("memory.high", "memory.max")]
    assert limits == [SLOT_MEMORY, 1.25 * SLOT_MEMORY]
    release_jobs(node.cgroup_root, remove_all_limits=True)
    assert job.read_file("memory.high") == "max"


@pytest.mark.parametrize(("free_swap", "outcome"), [(0, "held 102"), (GIB, None)])
def test_swap_allowance_requires_free_swap(node, free_swap, outcome):
    node.set_settings(swap_limit_mb="100")
    node.meminfo |= {"SwapTotal": free_swap, "SwapFree": free_swap}
    job = node.start_job()
    job.use_memory(int(1.2 * SLOT_MEMORY))
    node.advance_clock(30)
    assert job.outcome == outcome


def test_memory_allocated_before_migration_is_counted(node, monkeypatch):
    usage = process.AnonymousMemory(private_bytes=200 * MIB, shared_bytes=0)
    monkeypatch.setattr(process, "read_anonymous_memory", lambda _: usage)
    job = node.start_job()
    node.advance_clock(10)
    assert job.outcome == "held 102"


def test_migrated_job_is_not_polled_until_it_may_be_over_its_limit(node, monkeypatch):
    def check_sample(detector, sample, *limits):
        samples.append(sample)
        return original_check_sample(detector, sample, *limits)

    samples, original_check_sample = [], MemoryViolationDetector.check_sample
    read_memory = Mock(return_value=process.AnonymousMemory(100 * MIB, shared_bytes=0))
    monkeypatch.setattr(process, "read_anonymous_memory", read_memory)
    job = node.start_job()
    node.advance_clock(60)
    monkeypatch.setattr(MemoryViolationDetector, "check_sample", check_sample)
    node.advance_clock(60)
    assert not samples
    job.use_memory(40 * MIB, raises_event=False)
    node.advance_clock(5)
    assert not job.is_frozen  # It has freed some of the earlier memory.
    read_memory.return_value = process.AnonymousMemory(140 * MIB, shared_bytes=0)
    node.advance_clock(10)
    assert job.outcome == "held 102"


@pytest.mark.parametrize("value", ["0", "false", "FALSE", "1 == 2"])
def test_constant_false_burst_setting_installs_no_aggregate_limit(node, value):
    node.set_settings(burst=value)
    assert read_aggregate_limit(node.start_job()) == "max"


def test_both_cgroup_modes_share_one_aggregate_limit(node):
    node.set_settings(burst="true")
    bursting, other = node.start_job(False), node.start_job(True)
    bursting.use_memory(3 * GIB)
    node.advance_clock(1)
    limits = [int(read_aggregate_limit(job)) for job in (bursting, other)]
    assert sum(limits) == pytest.approx(0.95 * NODE_MEMORY, abs=2)
    assert limits[0] > int(bursting.read_file("memory.max"))
    assert limits[1] > SLOT_MEMORY
    node.set_settings()
    node.advance_clock(1)
    assert read_aggregate_limit(other) == "max"


def test_burst_is_revoked_when_node_runs_out_of_memory(node):
    node.set_settings(burst="true")
    compliant, small, large = jobs = [node.start_job() for _ in range(3)]
    for job, mib in zip(jobs, (100, 160, 600), strict=True):
        job.use_memory(mib * MIB)
    node.advance_clock(10)
    assert [job.status.state for job in jobs] == ["running", "bursting", "bursting"]
    assert (large.payload.files["oom"], compliant.read_file("memory.low")) == (
        b"1000",
        str(SLOT_MEMORY),
    )
    node.meminfo["MemAvailable"] = int(0.08 * NODE_MEMORY)
    node.advance_clock(1)
    assert [job.is_frozen for job in jobs] == [False, False, True]
    node.meminfo["MemAvailable"] = NODE_MEMORY // 2
    small.use_memory(50 * MIB)
    node.advance_clock(10)
    assert (small.read_file("memory.max"), small.payload.files["oom"]) == (str(SLOT_MEMORY), b"0")


def test_disk_burst_never_freezes_job(node):
    node.set_settings(burst="true")
    job = node.start_job()
    job.use_disk(100 * MIB)
    node.advance_clock(10)
    assert (job.status.state, job.is_frozen, job.is_throttled) == ("bursting", False, False)


def test_logged_burst_changes_no_protection(node):
    node.set_settings(burst="true", action="log")
    job = node.start_job()
    job.use_memory(200 * MIB)
    node.advance_clock(10)
    assert job.status.state == "bursting"
    assert (job.read_file("memory.low"), job.payload.files) == ("0", {})


def test_pages_that_change_lru_list_during_read_count_once(node):
    job = node.start_job()
    job.use_memory(100 * MIB)
    job.write_file("memory.stat", f"{job.read_file('memory.stat')} inactive_anon {100 * MIB}")
    node.advance_clock(30)
    assert (job.outcome, job.status.usage["memory"]) == (None, 100 * MIB)


@pytest.mark.parametrize("has_htcondor_cgroup", [False, True])
def test_memory_max_is_the_limit_except_while_job_needs_all_of_it(node, has_htcondor_cgroup):
    def read_limits_after(seconds):
        node.advance_clock(seconds)
        return [int(job.read_file(name)) / SLOT_MEMORY for name in ("memory.high", "memory.max")]

    job = node.start_job(has_htcondor_cgroup)
    closed = pytest.approx([0.95 if has_htcondor_cgroup else 0.8, 1])
    assert read_limits_after(1) == closed
    job.use_memory(100 * MIB)
    assert read_limits_after(0.3) == [1, 1.25]
    node.advance_clock(10)
    job.use_memory(10 * MIB)
    assert read_limits_after(45) == closed
    job.use_memory(11 * MIB)
    job.write_file("memory.stat", "workingset_refault_file 5000")
    assert read_limits_after(1) == [1, 1.25]
    node.crash_daemon()
    assert (job.read_file("memory.max") == str(SLOT_MEMORY)) == has_htcondor_cgroup


@pytest.mark.parametrize(
    ("stat", "outcome"),
    [
        (f"hugetlb {130 * MIB}", "held 102"),
        (f"kernel {140 * MIB}\nslab_reclaimable {10 * MIB}", "held 102"),
        (f"kernel {140 * MIB}\nslab_reclaimable {70 * MIB}\nzswap {70 * MIB}", None),
    ],
)
def test_huge_pages_and_unreclaimable_kernel_memory_count(node, stat, outcome):
    job = node.start_job()
    job.use_memory(0)
    job.write_file("memory.stat", stat)
    node.advance_clock(10)
    assert job.outcome == outcome


def test_reserve_opens_at_once_for_job_that_allocates_quickly_from_its_start(node):
    node.set_settings(memory_limit_mb="4096")
    job = node.start_job()
    job.use_memory(3300 * MIB)
    node.advance_clock(0.05)
    assert int(job.read_file("memory.high")) == 4096 * MIB
