import pytest

from .cases import (
    assert_completes,
    assert_held,
    finish_jobs,
    make_cases,
    parametrize_jobs,
    start_jobs,
)

pytestmark = pytest.mark.on("forky")
CONFIG = "SLOTGUARD_BURST = TARGET.Burst =?= true"
SPIKE = """
    wait_for_limits()
    spike = allocate_memory(250)
    write_file("spike", 100)
    time.sleep(3)
    spike.close()
    os.truncate("spike", 0)
"""


@parametrize_jobs(make_cases("", SPIKE, Burst="true"))
def test_usage_spike_completes_while_node_has_headroom(job):
    assert_completes(job)
    assert {entry["resource"] for entry in job.read_journal("bursting")} >= {"memory"}


@parametrize_jobs(make_cases("", SPIKE, ["own"]))
def test_usage_spike_is_held_without_burst(job):
    assert_held(job, 102)


@pytest.mark.soak
def test_low_memory_holds_job_with_largest_excess_first(pool):
    code_template = (
        "wait_for_limits(); allocate_memory({}); "
        "print_line('ready', read_cgroup_file('memory.low')); wait_for_trigger()"
    )
    compliant_jobs = start_jobs(pool, code_template.format(100), Burst="true")
    small_excess_job, large_excess_job = (
        pool.submit_job(code_template.format(size_mib), cgroup_mode, Burst="true")
        for size_mib, cgroup_mode in ((160, "own"), (600, "condor"))
    )
    for job in (small_excess_job, large_excess_job):
        job.wait_for_output("ready")
    assert compliant_jobs[0].read_output().split() == ["ready", str(128 << 20)]
    parents = "/sys/fs/cgroup/system.slice/{condor.service/htcondor,slotguard-jobs.service/jobs}"
    aggregate_limits = pool.run_script(f"cat {parents}/memory.max").split()
    assert 5 << 30 < sum(map(int, aggregate_limits)) < 6 << 30
    # Huge pages reduce MemAvailable immediately. This leaves it slightly below the reserve.
    page_count_command = (
        "awk '/MemTotal/ {t = $2} /MemAvailable/ {print int(($2 - 0.08 * t) / 2048)}'"
    )
    try:
        pool.run_script(f"sysctl vm.nr_hugepages=$({page_count_command} /proc/meminfo)")
        assert_held(large_excess_job, 102)
    finally:
        pool.run_script("sysctl vm.nr_hugepages=0")
    finish_jobs(small_excess_job, *compliant_jobs)


@pytest.mark.soak
def test_low_disk_space_holds_job_with_largest_excess_first(pool):
    jobs = [
        pool.submit_job(
            f"write_file('data', {size_mib}); print_line('ready'); wait_for_trigger()",
            scratch="ext4",
            Burst="true",
        )
        for size_mib in (30, 60, 400)
    ]
    for job in jobs:
        job.wait_for_output("ready")
    for job in jobs[1:]:
        job.wait_for_journal_event("bursting")
    size_kib, free_kib = map(int, pool.run_script("df --output=size,avail /ext4").split()[2:])
    try:
        pool.run_script(f"fallocate -l {free_kib - size_kib // 10 + 100_000}K /ext4/filler")
        assert_held(jobs[2], 104)
    finally:
        pool.run_script("rm /ext4/filler")
    finish_jobs(*jobs[:2])
