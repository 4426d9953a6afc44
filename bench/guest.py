"""Compare slotguard with HTCondor's three disk limit mechanisms, on one guest in one run."""

import base64
import random
import sys
import time
from dataclasses import dataclass
from statistics import median

from slotguard.model.units import GIB, KIB, MIB
from tests.node.image import PROJECT

from . import admission, chart, writer
from .pool import boot_pool
from .table import format_milliseconds, print_row

DISK_LIMIT_BYTES = 200 * MIB
MAX_WRITE_BYTES = 2 * GIB
DEFAULT_POLICY_CONFIG = "use POLICY: HOLD_IF_DISK_EXCEEDED\n"
FAST_POLLING_CONFIG = (
    "STARTER_UPDATE_INTERVAL = 1\nSTARTER_INITIAL_UPDATE_INTERVAL = 1\nPOLLING_INTERVAL = 1"
)
LVM_CONFIG = """
    STARTD_ENFORCE_DISK_LIMITS = true
    LVM_VOLUME_GROUP_NAME = jobs
    LVM_USE_THIN_PROVISIONING = false
"""
FALLOCATE_AMONG_FILES = """
    for index in range(99_000):
        os.mknod(str(index))
    for name in map(str, range(7, 99_000, 990)):
        os.rename(name, f"moved{name}")
    print_line(time.monotonic())
    os.system("fallocate -l 400M data")
    sleep_until_held()
"""
HISTORY_COMMANDS = {
    "slotguard report --pool": "slotguard report --pool",
    "peer: condor_history, from the local file": "condor_history -af Owner",
}
# Repeats the history file's last job, which ends with a line of asterisks.
FILL_HISTORY = """python3 - $(condor_config_val HISTORY) <<'END'
import re, sys
with open(sys.argv[1], "r+") as file:
    file.write(re.findall(r"(?ms).*?^\\*\\*\\* .*?\\n", file.read())[-1] * {job_count})
END"""


@dataclass
class WriterRun:
    state: str
    limit_bytes: int  # The startd can round the request up.
    trace: bytes

    @property
    def overshoot_seconds(self):
        return writer.compute_overshoot_seconds(self.limit_bytes, self.trace)

    @property
    def written_bytes(self):
        return writer.parse_samples(self.trace)[-1][1]


def run_writer(pool, pattern, delay_seconds, remove_jobs=True):
    max_bytes = MAX_WRITE_BYTES // 4 if pattern == "small_files" else MAX_WRITE_BYTES
    code = f"""
        import writer
        with open(os.environ["_CONDOR_MACHINE_AD"]) as file:
            print_line(*(line.split()[2] for line in file if line.startswith("Disk = ")))
        trace_path = os.environ["TEST_DIRECTORY"] + "/trace"
        writer.main("{pattern}", trace_path, {max_bytes}, {delay_seconds})
    """
    job = pool.submit_job(code, request_disk=f"{DISK_LIMIT_BYTES // MIB}M", request_memory="3G")
    outcome = job.wait_for_outcome()
    if remove_jobs:
        pool.remove_all_jobs()
    trace = base64.b64decode(pool.run_script(f"base64 {job.directory}/trace"))
    return WriterRun(outcome.state, KIB * int(job.read_output()), trace)


def format_excess(runs):
    excess_mib = [max(0, run.written_bytes - run.limit_bytes) / MIB for run in runs]
    return f"{median(excess_mib):.0f} MiB over, worst {max(excess_mib):.0f}"


def time_writers(pool, label, trial_counts, delay_seconds=2):
    """Print each pattern's overshoot, and return the samples of the first pattern's median run."""
    median_samples = None
    for pattern, trial_count in trial_counts.items():
        runs = [
            run_writer(pool, pattern, delay_seconds + random.random()) for _ in range(trial_count)
        ]
        runs.sort(key=lambda run: run.overshoot_seconds)
        median_run, held_count = runs[trial_count // 2], sum(run.state == "held" for run in runs)
        median_samples = median_samples or writer.parse_samples(median_run.trace)
        summary = f"{format_milliseconds([run.overshoot_seconds for run in runs])}; "
        summary += f"{format_excess(runs)}; {held_count} of {trial_count} held"
        if median_run.written_bytes < 0.95 * median_run.limit_bytes:
            summary = f"{median_run.state} at {median_run.written_bytes // MIB} MiB"
        print_row(f"{label}: {pattern}", summary)
    return median_samples


def time_job_start(pool, label):
    delays = [admission.measure_job_seconds(pool, admission.PRINT_START_DELAY) for _ in range(3)]
    print_row(f"{label}: starter's start to job's start", format_milliseconds(delays))


def measure_full_node(pool, trial_count=10):
    """Measure the daemon with 255 idle jobs, and then with a writer in the last slot."""
    admission.measure_idle_jobs(pool, 255)
    runs = [
        run_writer(pool, "one_file", 2 + random.random(), remove_jobs=False)
        for _ in range(trial_count)
    ]
    # Measured in bytes, because elapsed time includes throttling while the startd is slow.
    summary = f"{format_excess(runs)}; {sum(run.state == 'held' for run in runs)} held"
    print_row("slotguard: one_file, beside 255 jobs", summary)
    durations = [time_detection(pool, scratch) for scratch in ("xfs", "ext4")]
    print_row("slotguard: detection among 99,000 files there", format_milliseconds(durations))


def time_detection(pool, scratch):
    """Return the seconds from a job's `fallocate` to the journal's `exceeded` entry."""
    job = pool.submit_job(FALLOCATE_AMONG_FILES, "own", scratch, request_disk="200M")
    job.wait_for_output(r"^[0-9]+\.")
    start_seconds = float(job.read_output().split()[0])
    end_seconds = int(job.wait_for_journal_event("exceeded")["__monotonic_timestamp"]) / 1e6
    job.wait_for_journal_event("finished")
    return end_seconds - start_seconds


def time_pool_report(pool, job_count=2000):
    pool.run_script(FILL_HISTORY.format(job_count=job_count))
    for label, command in HISTORY_COMMANDS.items():
        start_time = time.monotonic()
        pool.run_script(command)
        print_row(f"{label}, {job_count} jobs", f"{time.monotonic() - start_time:.1f} s")


def time_cpu_violation(pool):
    with pool.override_config("SLOTGUARD_CPU_TIME_LIMIT = TARGET.Seconds"):
        overshoots = []
        for index in range(6):
            limit = round(3 + random.random(), 2)
            job = pool.submit_job("consume_cpu(600)", ("condor", "own")[index % 2], Seconds=limit)
            overshoots.append(float(job.wait_for_journal_event("exceeded")["usage"]) - limit)
            pool.remove_all_jobs()
    print_row(
        "slotguard: processor time past the limit, at detection", format_milliseconds(overshoots)
    )


def count_completed_jobs(pool, policy):
    """Count the jobs that complete under burst `policy`. Half have a short memory or disk spike."""
    with pool.override_config(f"SLOTGUARD_BURST = {policy}"):
        spikes = (
            "pass",
            "allocate_memory(200).close()",
            "pass",
            "os.ftruncate(write_file('x', 300), 0)",
        )
        code = "wait_for_limits(); allocate_memory(30); {}; time.sleep(2)"
        jobs = [
            pool.submit_job(code.format(spikes[index % 4]), ("condor", "own")[index // 8])
            for index in range(16)
        ]
        completed = [job.wait_for_outcome().state == "exit 0" for job in jobs]
    summary = f"{sum(completed[1::2])} of 8 spiky, {sum(completed[::2])} of 8 others"
    print_row(f"slotguard: jobs that finish, SLOTGUARD_BURST = {policy}", summary)


def main(release="forky"):
    all_trial_counts = dict.fromkeys(writer.WRITE_PATTERNS, 5) | {"one_file": 10}
    with boot_pool(release) as pool:
        traces = {"slotguard": time_writers(pool, "slotguard", all_trial_counts)}
        time_cpu_violation(pool)
        for policy in ("false", "true"):
            count_completed_jobs(pool, policy)
        time_pool_report(pool)
        pool.run_script("systemctl stop slotguard")
        pool.daemon_enabled = False
        with pool.override_config(DEFAULT_POLICY_CONFIG + FAST_POLLING_CONFIG):
            label = "HTCondor, polling every second"
            trial_counts = dict.fromkeys(writer.WRITE_PATTERNS, 5)
            traces[label] = time_writers(pool, label, trial_counts)
        with pool.override_config(DEFAULT_POLICY_CONFIG):
            # HTCondor measures disk usage after 8 s, and then every 5 minutes.
            label = "HTCondor's default"
            traces[label] = time_writers(pool, label, {"one_file": 1}, delay_seconds=10)
            time_job_start(pool, label)
        pool.run_script("vgcreate -q jobs /dev/vde")
        with pool.restart_with_config(LVM_CONFIG):
            time_writers(pool, "HTCondor with LVM", {"one_file": 1})
            time_job_start(pool, "HTCondor with LVM")
    chart.draw_chart(traces, DISK_LIMIT_BYTES, PROJECT / "docs/runaway.svg")
    # Use a separate guest, because removing this many jobs takes minutes.
    with boot_pool(release) as pool:
        measure_full_node(pool)


if __name__ == "__main__":
    main(*sys.argv[1:])
