"""Benchmark the disk monitor on loop-mounted file systems. SIGSTOP simulates the throttle."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from slotguard.daemon.main import GIL_SWITCH_INTERVAL_SECONDS
from slotguard.disk.filesystem_monitor import FilesystemMonitor
from slotguard.disk.monitor_threads import MonitorThreads
from slotguard.disk.scan_schedule import DiskLimits
from slotguard.linux import process
from slotguard.model.units import GIB, MIB
from tests.node import disk_guarantee_check
from tests.node.real_programs import PROGRAMS

from . import writer
from .table import format_milliseconds, print_row

TRIAL_COUNT = 9
PYTHON = [sys.executable, "-IS"]
CREATE_FILES_SCRIPT = """
import os, sys
for directory in range(int(sys.argv[1]) // 1000):
    os.mkdir(f"d{directory}")
    for number in range(1000):
        os.mknod(f"d{directory}/{number}")
"""
STEADY_WRITER_SCRIPT = """
import os, time
fd = os.open("log", os.O_WRONLY | os.O_CREAT)
while True:
    os.write(fd, bytes(100_000))
    time.sleep(0.1)
"""
ADVERSARIAL_SCRIPTS = {
    "nests 100,000 deep": "for _ in range(100_000): os.mkdir('d'); os.chdir('d')",
    "creates files": "for n in range(10**9): os.mknod(str(n))",
    "swaps links and churns": """
os.makedirs("a/b"); os.symlink("/usr", "l")
while True:
    for name in "al": os.rename(name, "s"); os.rename("s", name)
    with open("x", "wb") as file: file.write(bytes(30 << 20))
    os.unlink("x")
""",
}
# Keeps the directories of CREATE_FILES_SCRIPT.
DELETE_WRITER_FILES = "ls | grep -vxE 'd[0-9]+' | xargs rm -rf; sync -f ."
WORKLOADS = {
    "4 KiB writes": "dd if=/dev/zero of=x bs=4k count=100000 status=none",
    "1 MiB writes": "dd if=/dev/zero of=x bs=1M count=1000 status=none",
    "unpacking 50,000 files": "tar -xf ../../files.tar",
} | PROGRAMS


class BenchmarkJob:
    """Implements both `MonitoredJob` and its throttle."""

    def __init__(self, filesystem_monitor, path, headroom_bytes=GIB):
        self.filesystem_monitor, self.path, self.process = filesystem_monitor, path, None
        self.is_stopped = False
        self.violation_reported = threading.Event()
        fd = os.open(path, os.O_RDONLY)
        self.monitor = filesystem_monitor.add(fd, self)
        os.close(fd)
        while not self.monitor.scan_count:
            time.sleep(0.001)
        limits = DiskLimits(self.monitor.usage.total_bytes + headroom_bytes)
        self.monitor.set_limits(limits, limits)

    def start(self, command):
        self.process = subprocess.Popen(command, cwd=self.path)
        return self.process

    def close(self):
        self.filesystem_monitor.remove(self.monitor)
        if self.process:
            self.process.kill()
            self.process.wait()

    def list_pids(self):
        pids = [self.process.pid] if self.process else []
        for pid in pids:
            pids += process.list_children(pid)
        return pids

    def get_owner_uid(self):
        return os.getuid()

    def get_throttle(self):
        return self if self.process else None

    def acquire(self, holder):
        self.is_stopped = True
        self.process.send_signal(signal.SIGSTOP)

    def refill_quota(self):
        """Not needed: a stopped process holds no lock."""

    def release(self, holder):
        was_stopped, self.is_stopped = self.is_stopped, False
        if was_stopped and not self.violation_reported.is_set():
            self.process.send_signal(signal.SIGCONT)
        return was_stopped

    def on_violation(self, usage):
        self.violation_reported.set()

    def on_error(self, error):
        raise error


@contextmanager
def mount_filesystem(filesystem_type):
    with tempfile.TemporaryDirectory(prefix="slotguard-bench-", dir="/var/tmp") as directory:
        options = {"xfs": "-K", "ext4": "-N 4500000 -E nodiscard"}[filesystem_type]
        mkfs_command = f"mkfs.{filesystem_type} -q {options} disk"
        script = f"truncate -s 40G disk; {mkfs_command}; mkdir top; mount disk top"
        subprocess.run(["sh", "-ec", script], cwd=directory, check=True)
        mount_point = Path(directory, "top")
        fd = os.open(mount_point, os.O_RDONLY)
        filesystem_monitor = FilesystemMonitor(fd, print)
        MonitorThreads(filesystem_monitor)
        os.close(fd)
        try:
            yield mount_point, filesystem_monitor
        finally:
            filesystem_monitor.close()
            subprocess.run(["umount", "--lazy", mount_point], check=True)


def create_sandboxes(mount_point, name, count, file_count):
    paths = [mount_point / f"{name}{index}" for index in range(count)]
    for pair in zip(paths[::2], [*paths[1::2], None], strict=False):
        with ExitStack() as creator_processes:
            for path in filter(None, pair):
                path.mkdir()
                command = [*PYTHON, "-c", CREATE_FILES_SCRIPT, str(file_count)]
                creator_processes.enter_context(subprocess.Popen(command, cwd=path))
    subprocess.run(["sync", "-f", mount_point], check=True)
    return paths


def measure_overshoot(filesystem_monitor, path, style):
    """Return the seconds for which a writer of `style` kept writing beyond its limit."""
    limit_bytes = random.randrange(150, 400) * MIB
    job = BenchmarkJob(filesystem_monitor, path, limit_bytes)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as trace:
        delay_seconds = str(random.uniform(0.1, 0.4))
        job.start([*PYTHON, writer.__file__, style, trace.name, str(8 * GIB), delay_seconds])
        assert job.violation_reported.wait(30), "no violation was reported within 30 s"
        job.close()
        subprocess.run(DELETE_WRITER_FILES, shell=True, cwd=path, check=True)
        return writer.compute_overshoot_seconds(limit_bytes, trace.read())


def measure_writer(label, filesystem_monitor, path, style="one_file", trial_count=TRIAL_COUNT):
    print_row(
        label,
        format_milliseconds(
            [measure_overshoot(filesystem_monitor, path, style) for _ in range(trial_count)]
        ),
    )


def measure_cpu_usage(seconds=20):
    start_time = time.process_time()
    time.sleep(seconds)
    return f"{(time.process_time() - start_time) / seconds:.2%} of a core"


def get_resident_mib():
    return process.read_int_fields(os.getpid(), "status")["VmRSS"] / 1024


def measure_write_styles(filesystem_type, mount_point, filesystem_monitor):
    (empty_path,) = create_sandboxes(mount_point, "empty", 1, 0)
    (populated_path,) = create_sandboxes(mount_point, "full", 1, 80_000)
    for style in writer.WRITE_PATTERNS:
        path, trial_count = (
            (populated_path, 3) if style == "small_files" else (empty_path, TRIAL_COUNT)
        )
        measure_writer(f"{filesystem_type}: {style}", filesystem_monitor, path, style, trial_count)


def measure_large_sandbox(mount_point, filesystem_monitor):
    (path,) = create_sandboxes(mount_point, "huge", 1, 1_000_000)
    initial_resident_mib = get_resident_mib()
    job = BenchmarkJob(filesystem_monitor, path)
    print_row("memory for 1,000,000 files", f"{get_resident_mib() - initial_resident_mib:.1f} MiB")
    job.close()
    measure_writer("xfs: one_file, among 1,000,000 files", filesystem_monitor, path, trial_count=3)


def measure_full_node(mount_point, filesystem_monitor):
    paths = create_sandboxes(mount_point, "job", 256, 10_000)
    start_time = time.monotonic()
    subprocess.run(["du", "-s", *paths], check=True, stdout=subprocess.DEVNULL)
    print_row(
        "peer: `du` of 256 sandboxes of 10,000 files",
        f"{time.monotonic() - start_time:.1f} s a walk",
    )
    initial_resident_mib = get_resident_mib()
    jobs = [BenchmarkJob(filesystem_monitor, path) for path in paths[1:]]
    try:
        for job in jobs:
            job.start(["sleep", "600"])
        print_row(
            "memory for 256 sandboxes", f"{get_resident_mib() - initial_resident_mib:.1f} MiB"
        )
        print_row("CPU, 256 sandboxes, idle", measure_cpu_usage())
        measure_writer("xfs: one_file, beside 255 jobs", filesystem_monitor, paths[0])
        for job in jobs[:32]:
            job.process.kill()
            job.process.wait()
            job.start([*PYTHON, "-c", STEADY_WRITER_SCRIPT])
        time.sleep(10)
        print_row("CPU, 256 sandboxes, 32 writing 1 MB/s each", measure_cpu_usage(60))
    finally:
        for job in jobs:
            job.close()


def measure_slowdown(mount_point, filesystem_monitor):
    (path,) = create_sandboxes(mount_point, "work", 1, 0)
    (source_path,) = create_sandboxes(mount_point, "files", 1, 50_000)
    subprocess.run(["tar", "-cf", mount_point / "files.tar", "-C", source_path, "."], check=True)

    def time_workload(script, is_monitored):
        job = BenchmarkJob(filesystem_monitor, path, 2 * GIB) if is_monitored else None
        command = ["sh", "-ec", f"exec >/dev/null; mkdir x; cd x\n{script}"]
        start_time = time.monotonic()
        assert not (job.start(command) if job else subprocess.Popen(command, cwd=path)).wait()
        elapsed_seconds = time.monotonic() - start_time
        if job:
            job.close()
        subprocess.run("rm -rf x; sync -f .", shell=True, cwd=path, check=True)
        return elapsed_seconds

    for name, script in WORKLOADS.items():
        # Alternate the order, because the second run of a pair has warmer caches.
        pairs = [{m: time_workload(script, m) for m in (n % 2 == 0, n % 2 == 1)} for n in range(10)]
        ratios = sorted(pair[True] / pair[False] - 1 for pair in pairs)
        print_row(
            f"slowdown: {name}", f"{median(ratios):+.1%} ({ratios[0]:+.0%} to {ratios[-1]:+.0%})"
        )


def measure_with_adversarial_jobs(mount_point, filesystem_monitor):
    (path,) = create_sandboxes(mount_point, "writer", 1, 0)
    for (name, code), adversarial_path in zip(
        ADVERSARIAL_SCRIPTS.items(), create_sandboxes(mount_point, "hostile", 3, 0), strict=True
    ):
        job = BenchmarkJob(
            filesystem_monitor, adversarial_path, 40 * MIB if "churns" in name else GIB
        )
        job.start([*PYTHON, "-c", f"import os, time\n{code}\ntime.sleep(600)"])
        print_row(f"CPU beside a job that {name}, first 5 s", measure_cpu_usage(5))
        print_row(f"CPU beside a job that {name}, next 30 s", measure_cpu_usage(30))
        measure_writer(
            f"xfs: one_file, beside a job that {name}", filesystem_monitor, path, trial_count=5
        )
        job.close()


def measure_detection_time(filesystem_type, mount_point):
    """Run the property test in real time, beside 255 jobs. Then repeat it among 100,000 files."""
    check = disk_guarantee_check
    with check.open_timeline(mount_point, check.RealTime) as timeline, ExitStack() as stack:
        for path in create_sandboxes(mount_point, "idle", 255, 0):
            sleeper = stack.enter_context(subprocess.Popen(["sleep", "3600"]))
            stack.callback(sleeper.kill)
            check.Job(timeline, path, pids=[sleeper.pid])
        results = [
            r for seed in range(7) for r in check.check_guarantee(timeline, mount_point, seed)
        ]
        name, seconds = max(results, key=lambda result: result[1])
        print_row(
            f"{filesystem_type}: detection, worst of {len(results)}",
            f"{seconds * 1000:.0f} ms ({name})",
        )
        for label, directory_count in (("1 directory", 1), ("100 directories", 100)):
            durations = check.time_violations_among_files(timeline, mount_point, directory_count)
            print_row(
                f"{filesystem_type}: detection, 100,000 files in {label}",
                format_milliseconds(durations),
            )


def measure_short_jobs(mount_point, filesystem_monitor, job_count=20):
    """Measure the disk threads' CPU time for jobs that sleep for a second, one after another."""
    start_seconds = time.process_time() - time.thread_time()
    for path in create_sandboxes(mount_point, "short", job_count, 0):
        job = BenchmarkJob(filesystem_monitor, path)
        job.start(["sh", "-c", "mkdir -p tmp var/tmp; exec sleep 1 >out 2>err"]).wait()
        job.close()
    cpu_seconds = time.process_time() - time.thread_time() - start_seconds
    print_row("CPU for a job of 1 s", f"{cpu_seconds / job_count * 1000:.1f} ms")


def measure_logging_jobs(mount_point, filesystem_monitor, job_count=255, seconds=10):
    """Measure the disk threads' CPU time while each job's log gains a line 5 times a second."""
    with ExitStack() as stack:
        logs = []
        for path in create_sandboxes(mount_point, "logging", job_count, 0):
            logs.append(log := stack.enter_context(open(path / "log", "ab", buffering=0)))
            stack.callback((job := BenchmarkJob(filesystem_monitor, path)).close)
            job.process = subprocess.Popen(["sleep", "600"], stdout=log)
        start_time, start_seconds = time.monotonic(), time.process_time() - time.thread_time()
        while time.monotonic() < start_time + seconds:
            for log in logs:
                log.write(bytes(80))
            time.sleep(0.2)
        cpu_seconds = time.process_time() - time.thread_time() - start_seconds
        share = cpu_seconds / (time.monotonic() - start_time)
    print_row(f"CPU, {job_count} jobs that each keep logging", f"{share:.1%} of a core")


BENCHMARKS = {
    "logging": measure_logging_jobs,
    "short": measure_short_jobs,
    "huge": measure_large_sandbox,
    "node": measure_full_node,
    "slowdown": measure_slowdown,
    "hostile": measure_with_adversarial_jobs,
}


def main(benchmark_names):
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    for filesystem_type in ("xfs", "ext4"):
        with mount_filesystem(filesystem_type) as (mount_point, filesystem_monitor):
            if "styles" in benchmark_names:
                measure_write_styles(filesystem_type, mount_point, filesystem_monitor)
            if "detection" in benchmark_names:
                measure_detection_time(filesystem_type, mount_point)
    for name in filter(BENCHMARKS.get, benchmark_names):
        with mount_filesystem("xfs") as (mount_point, filesystem_monitor):
            BENCHMARKS[name](mount_point, filesystem_monitor)


if __name__ == "__main__":
    main(sys.argv[1:] or ["styles", "detection", *BENCHMARKS])
