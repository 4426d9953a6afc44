"""A seeded mix of real jobs, 10% of them violating, with the daemon killed at random times."""

import random
import time
from collections import Counter

import pytest

from tests.node.guest import wait_until

pytestmark = pytest.mark.soak
MIN_CONCURRENT_JOBS, JOB_COUNT = 64, 500
# This limits the node to 84 jobs. MAX_JOBS_RUNNING is unsuitable: the schedd exceeds it, and then
# evicts jobs.
CORES_PER_JOB = 3
# Of the 84 jobs, 10 start or exit at a time. With 20, HTCondor 25's startd lags by a minute.
STEADY_JOB_COUNT = 74
CONFIG = """
    CLAIM_WORKLIFE = 3600
    NEGOTIATOR_INTERVAL = 15
    NEGOTIATOR_MIN_INTERVAL = 10
    POLLING_INTERVAL = 5
    TIMEOUT_MULTIPLIER = 5
    # The multiplier does not apply to this. At its end the startd kills a job that it was to hold.
    KILLING_TIMEOUT = 150
"""
# The guest advertises 256 cores and has 2. At default priority these daemons would take over 20 s
# to respond.
RENICE_DAEMONS = """python3 - $(pgrep -f '^condor_(startd|procd|schedd|shared_port)') <<END
import os, sys
for pid in map(int, sys.argv[1:]):
    os.sched_setscheduler(pid, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    os.setpriority(os.PRIO_PROCESS, pid, {nice})
END"""
START_COUNTER_PATH = "/var/lib/jobs/starts"
# A violating job sleeps for longer than any hold delay. A compliant job runs until STEADY_JOB_COUNT
# more have started.
MIXED_WORKLOAD = f"""
    import random
    index = int(os.environ["JOB_INDEX"])
    rng = random.Random(index)
    if index % 10 == 0:
        wait_for_limits()
        write_file("excess", 150) if index % 20 else allocate_memory(200)
        time.sleep(3600)
    allocate_memory(rng.randrange(100, 115) if index % 25 == 2 else rng.randrange(1, 8))
    write_file("data", rng.randrange(80, 95) if index % 25 == 1 else rng.randrange(0, 4))
    os.write(counter_fd := os.open("{START_COUNTER_PATH}", os.O_WRONLY | os.O_APPEND), b".")
    target = min(os.lseek(counter_fd, 0, os.SEEK_CUR) + {STEADY_JOB_COUNT}, {JOB_COUNT * 9 // 10})
    while os.fstat(counter_fd).st_size < target:
        time.sleep(5)
    time.sleep(rng.uniform(0, 5))
"""
HELD, COMPLETED = "5", "4"
HOLD_CODES = ("21", "34", "1")  # "1" is a hold through the schedd, if the startd is slow.


@pytest.fixture(autouse=True)
def reniced_daemons(pool):
    pool.run_script(RENICE_DAEMONS.format(nice=-10))
    yield
    pool.run_script(RENICE_DAEMONS.format(nice=0))


def measure_daemon_resources(pool):
    script = """
        cd /proc/$(systemctl show -P MainPID slotguard)
        awk '/VmRSS/ {print int($2 / 1024)}' status; ls fd | wc -l; ls task | wc -l
        cat fdinfo/* 2>/dev/null | grep -c ^inotify; pgrep -fc 'cat /run/slotguard/[f]eed'
        condor_status -direct $(head -1 /var/log/condor/.startd_address) -snapshot -long:new |
            grep -c Machine.Extra
    """
    values = map(int, pool.run_script(script).split())
    names = ("MiB", "descriptors", "threads", "watches", "feeds", "feed ads")
    return dict(zip(names, values, strict=True))


def read_job_logs(pool, job_id):
    script = f"""
        journalctl -o short -t slotguard SLOTGUARD_JOB={job_id} | cut -c 1-200
        grep -hF '({job_id})' /var/log/condor/ShadowLog | tail -20
        grep -E 'Failed to (send )?vacate|not responding' /var/log/condor/StartLog | tail -20
    """
    return pool.try_script(script).stdout


def test_only_violating_jobs_are_held_and_no_job_is_lost_under_load(pool):
    rng, start_time = random.Random(1), time.monotonic()
    baseline = measure_daemon_resources(pool)
    pool.write_file(START_COUNTER_PATH, "", mode="666")
    first_job = pool.submit_job(
        MIXED_WORKLOAD,
        job_count=JOB_COUNT,
        requirements="true",
        job_machine_attrs="Cgroups",
        request_cpus=CORES_PER_JOB,
        environment='"PYTHONPATH=/usr/local/lib/jobs JOB_INDEX=$(Process)"',
        request_disk="100M",
        output=None,
        stream_output=None,
        leave_in_queue="JobStatus == 4",
        Load="true",
    )
    query = "condor_q -allusers -const Load -af"
    kill_count, samples = 0, []
    while (state_counts := Counter(pool.run_script(f"{query} JobStatus").split())).keys() - {
        HELD,
        COMPLETED,
    }:
        assert time.monotonic() - start_time < 5400, state_counts
        time.sleep(rng.uniform(30, 150))
        # The last daemon process runs for half of the jobs, so that a leak is measurable.
        if state_counts[HELD] + state_counts[COMPLETED] < JOB_COUNT / 2:
            kill_count += not pool.try_script(
                "systemctl kill -s KILL --kill-whom=main slotguard"
            ).returncode
        else:
            samples.append(measure_daemon_resources(pool) | {"running": state_counts["2"]})
    unexpected_rows = []
    fields = "ProcId JobStatus HoldReasonCode ExitCode NumJobStarts NumHolds HoldReason"
    for line in pool.run_script(f"{query} {fields}").splitlines():
        index, status, code, exit_code, start_count, hold_count, *_ = line.split()
        if int(index) % 10 == 0:
            is_expected = (status, hold_count) == (HELD, "1") and code in HOLD_CODES
        else:
            is_expected = (status, exit_code) == (COMPLETED, "0")
        if not is_expected or start_count != "1":
            job_id = f"{first_job.id.partition('.')[0]}.{index}"
            unexpected_rows += [line, read_job_logs(pool, job_id)]
    print(
        f"\n{pool.release}: {dict(state_counts)}, {kill_count} kills, "
        f"{time.monotonic() - start_time:.0f} s"
    )
    mode_counts = Counter(pool.run_script(f"{query} MachineAttrCgroups0").split())
    print(dict(mode_counts), "before", baseline, *samples, sep="\n")
    assert state_counts.total() == JOB_COUNT
    assert min(mode_counts["condor"], mode_counts["own"]) > JOB_COUNT / 3
    assert max(sample["running"] for sample in samples) >= MIN_CONCURRENT_JOBS
    assert not unexpected_rows, "\n".join(unexpected_rows)

    def get_resources_if_idle():
        current = measure_daemon_resources(pool)
        return (
            all(current[key] <= baseline[key] + 2 for key in ("descriptors", "watches")) and current
        )

    final = wait_until(
        get_resources_if_idle,
        "the daemon to close its job descriptors and watches",
        interval_seconds=5,
    )
    print("after", final)
    assert final["MiB"] < 80
    assert final["threads"] < MIN_CONCURRENT_JOBS  # Threads from the peak load remain for reuse.
    assert final["feeds"] == 1
    slots = {entry["slot"] for entry in pool.read_journal("confined")}
    assert final["feed ads"] <= len(slots) + 2
