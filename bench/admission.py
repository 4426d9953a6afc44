"""Measure what job starts and idle jobs cost, beside HTCondor's own daemons in the same run."""

import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from statistics import median, quantiles

from slotguard.paths import JOBS_UNIT_CGROUP
from tests.node.guest import wait_until

from .pool import boot_pool
from .table import format_milliseconds, print_row

SLOT_TYPES = list(product(("condor", "own"), ("xfs", "ext4")))
# The startd's reaped children are the starters that have exited, with their jobs.
READ_CPU_SECONDS = """
    systemctl show -P CPUUsageNSec slotguard
    cat $(pgrep -f '^condor_(startd|starter|procd)' | sed 's,.*,/proc/&/stat,') 2>/dev/null |
        awk '{ticks += $14 + $15 + $16 + $17} END {print ticks / 100}'
"""
PRINT_START_DELAY = """
    def read_start_time(pid):
        return int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[19]) / 100
    print_line(read_start_time("self") - read_start_time(os.getppid()))
"""
# Does not wait for the limits, so the time includes any stall before the memory reserve opens.
PRINT_ALLOCATION_TIME = """
    start_time = time.monotonic()
    allocate_memory(940)
    print_line(time.monotonic() - start_time)
"""
END_WITH_SPIKE = """
    time.sleep({delay_seconds})
    allocate_memory(100, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    time.sleep(1)
    os._exit(0)
"""
# Prints the uptime at which that many of slotguard's own cgroups have a memory limit.
WAIT_FOR_CGROUPS = f"""
    count_limits() {{{{ cat /sys/fs/cgroup/{JOBS_UNIT_CGROUP}/jobs/*/memory.max | grep -cv max; }}}}
    until [ $(count_limits 2>/dev/null) -ge {{job_count}} ]; do sleep 1; done
    cut -d ' ' -f 1 /proc/uptime
"""
# Stops the startd once it has started a starter for each of the jobs.
STOP_STARTD = """
    timeout 900 sh -c 'until [ $(pgrep -cx condor_starter) -ge {job_count} ]; do sleep 1; done'
    pkill -STOP -x condor_startd
"""


def submit_sleep_jobs(pool, job_count, seconds=3600, slot_types=SLOT_TYPES):
    """The first slot type gets fewer jobs if they do not divide evenly."""
    options = {"executable": "/bin/sleep", "arguments": seconds, "stream_output": None}
    for index, (cgroup_mode, scratch) in enumerate(slot_types):
        share = (job_count + index) // len(slot_types)
        pool.submit_job("", cgroup_mode, scratch, job_count=share, **options)


def count_events(pool, event):
    return int(pool.run_script(f"journalctl -o cat SLOTGUARD_EVENT={event} | wc -l"))


def count_sleep_jobs(pool):
    return int(pool.run_script("pgrep -cu alice -x sleep || true"))


def wait_slowly(predicate, description):
    """The timeout is long, because a slow host takes seconds for each job."""
    wait_until(predicate, description, timeout_seconds=3600, interval_seconds=5)


def start_sleep_jobs(pool, job_count, slot_types=SLOT_TYPES):
    expected_count = count_sleep_jobs(pool) + job_count
    submit_sleep_jobs(pool, job_count, slot_types=slot_types)
    wait_slowly(lambda: count_sleep_jobs(pool) >= expected_count, "the jobs to start")


@contextmanager
def compare_cpu_time(pool, label):
    def read_cpu_seconds():
        daemon_nanoseconds, htcondor_seconds = pool.run_script(READ_CPU_SECONDS).split()
        return int(daemon_nanoseconds) / 1e9, float(htcondor_seconds), time.monotonic()

    before = read_cpu_seconds()
    yield
    daemon, htcondor, elapsed = (b - a for a, b in zip(before, read_cpu_seconds(), strict=True))
    summary = f"{daemon / htcondor:.1%}: {daemon:.2f} s against {htcondor:.1f} s in {elapsed:.0f} s"
    print_row(f"CPU time over HTCondor's, {label}", summary)


def measure_turnover(pool, job_count=40):
    def count_queries():
        return int(pool.run_script("grep -c 'QUERY_STARTD_ADS' /var/log/condor/StartLog || true"))

    previous_record_count = count_events(pool, "finished")
    with pool.override_config("STARTD_DEBUG = D_COMMAND"):
        previous_query_count, start_time = count_queries(), time.monotonic()
        with compare_cpu_time(pool, f"{job_count} one-second jobs"):
            submit_sleep_jobs(pool, job_count, seconds=1)
            script = "condor_q -allusers -af ProcId | grep -q . || pgrep -x condor_starter"
            wait_slowly(lambda: pool.try_script(script).returncode, "the jobs to finish")
        query_count, elapsed = count_queries() - previous_query_count, time.monotonic() - start_time
    print_row("Queries to the startd, for those jobs", f"{query_count} in {elapsed:.0f} s")
    record_count = count_events(pool, "finished") - previous_record_count
    print_row("Closing records of those jobs", record_count)


def measure_idle_jobs(pool, job_count):
    start_sleep_jobs(pool, job_count - count_sleep_jobs(pool))
    time.sleep(60)  # Recently started jobs are sampled more often.
    with compare_cpu_time(pool, f"{job_count} idle jobs"):
        time.sleep(60)
    memory_kib = pool.run_script("ps -o rss= -p $(systemctl show -P MainPID slotguard)")
    print_row(f"The daemon's memory, {job_count} idle jobs", f"{int(memory_kib) / 1024:.0f} MiB")


def time_limit_application(pool, is_startd_stopped, job_count=64):
    previous_count = count_events(pool, "confined")
    submit_sleep_jobs(pool, job_count)
    if is_startd_stopped:
        pool.run_script(STOP_STARTD.format(job_count=job_count), timeout_seconds=1000)
    wait_slowly(lambda: count_events(pool, "confined") >= previous_count + job_count, "the limits")
    pool.run_script("pkill -CONT -x condor_startd")
    delays = [1000 * float(e["delay"]) for e in pool.read_journal("confined")[previous_count:]]
    startd_state = "stopped" if is_startd_stopped else "running"
    print_row(
        f"Spawn to limits, {job_count} jobs, startd {startd_state}",
        f"median {median(delays):.0f} ms, p95 {quantiles(delays, n=20)[-1]:.0f} ms",
    )
    pool.remove_all_jobs()


def measure_job_seconds(pool, code, **submit_commands):
    """Run a job whose `code` prints a duration, and return that."""
    job = pool.submit_job(code, request_disk="100M", **submit_commands)
    assert (outcome := job.wait_for_outcome()).state == "exit 0", outcome
    return float(job.read_output())


def compare_job_seconds(pool, label, code, round_count=3, trial_count=4, **submit_commands):
    measure_seconds = partial(measure_job_seconds, pool, code, **submit_commands)
    guarded, unguarded = [], []
    for _ in range(round_count):
        measure_seconds()  # The daemon's first job opens the file system's monitor.
        guarded += [measure_seconds() for _ in range(trial_count)]
        with pool.daemon_stopped():
            unguarded += [measure_seconds() for _ in range(trial_count)]
    summary = f"{format_milliseconds(guarded)}, against {format_milliseconds(unguarded)}"
    print_row(f"{label}, with and without slotguard", summary)


def time_job_start(pool):
    compare_job_seconds(pool, "Starter's start to job's start", PRINT_START_DELAY)


def time_allocation(pool):
    options = {"cgroup_mode": "own", "request_memory": "1G", "round_count": 2}
    compare_job_seconds(pool, "Allocating 92% of the slot", PRINT_ALLOCATION_TIME, **options)


def count_recorded_spikes(pool, job_count=10):
    jobs = [
        pool.submit_job(END_WITH_SPIKE.format(delay_seconds=index / 3), request_memory="512M")
        for index in range(job_count)
    ]
    assert all(job.wait_for_outcome().state == "exit 0" for job in jobs)
    query = "SlotguardPeakMemoryUsage ?: 0"
    peaks = [int(wait_until(partial(job.query_attribute, query), "the job ad")) for job in jobs]
    summary = f"{sum(peak >= 100 for peak in peaks)} of {job_count}"
    print_row("One-second spikes just before the exit that are in the job ad", summary)


def measure_start_rate(pool, cpu_measurement, job_count=40):
    """Return the jobs that start in a minute, from the first start to the last."""
    with cpu_measurement:
        start_sleep_jobs(pool, job_count)
    script = "for pid in $(pgrep -u alice -x sleep); do cut -d ' ' -f 22 /proc/$pid/stat; done"
    ticks = [int(word) for word in pool.run_script(script).split()]
    pool.remove_all_jobs()
    return 6000 * (len(ticks) - 1) / (max(ticks) - min(ticks))


def compare_start_rates(pool):
    guarded = measure_start_rate(pool, compare_cpu_time(pool, "job starts on a saturated node"))
    with pool.daemon_stopped():
        unguarded = measure_start_rate(pool, nullcontext())
    summary = f"{guarded / unguarded:.0%}: {guarded:.0f} against {unguarded:.0f}"
    print_row("Jobs started in a minute, with and without slotguard", summary)


def time_daemon_start(pool, job_count):
    """Start the daemon beside `job_count` jobs that are in no cgroup of their own."""
    previous_count = count_events(pool, "confined")
    with pool.daemon_stopped():
        start_sleep_jobs(pool, job_count, [("own", "xfs"), ("own", "ext4")])
        start_seconds = float(pool.run_script("cut -d ' ' -f 1 /proc/uptime"))
    limit_seconds = float(pool.run_script(WAIT_FOR_CGROUPS.format(job_count=job_count)))
    wait_slowly(lambda: count_events(pool, "confined") >= previous_count + job_count, "the entries")
    entry_seconds = int(pool.read_journal("confined")[-1]["__monotonic_timestamp"]) / 1e6
    print_row(
        f"Daemon start beside {job_count} jobs: to the limits, to `confined`",
        f"{limit_seconds - start_seconds:.0f} s, {entry_seconds - start_seconds:.0f} s",
    )


def main(release="forky"):
    with boot_pool(release) as pool:
        time_job_start(pool)
        time_allocation(pool)
        count_recorded_spikes(pool)
        measure_turnover(pool)
        for is_startd_stopped in (False, True):
            time_limit_application(pool, is_startd_stopped)
        compare_start_rates(pool)
        measure_idle_jobs(pool, 32)
        pool.remove_all_jobs()
        time_daemon_start(pool, 64)
        pool.remove_all_jobs()
        time_daemon_start(pool, 128)


if __name__ == "__main__":
    main(*sys.argv[1:])
