"""Benchmark the commands and the wrapper natively, with a stub server in place of the daemon.

Run as root under `unshare --mount`: it mounts a private /run.
"""

import compileall
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from slotguard import paths, wrapper
from slotguard.model.events import Event
from slotguard.model.units import GIB
from slotguard.resources import SPECS

from .table import format_milliseconds, print_row

# Uses VmHWM, because `getrusage` would include journalctl's mappings of the journal files.
RUN_AND_PRINT_PEAK_RSS = """
import atexit, re, runpy, sys
read_peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(read_peak(), file=sys.stderr))
runpy.run_module("slotguard", run_name="__main__")
"""
VIOLATION_RESOURCES = [key for key, spec in SPECS.items() if spec.subcode]
JOURNAL_COMMANDS = {
    "history": ["history"],
    "report": ["report"],
    "report --by batch": ["report", "--by=batch"],
    "report --set": ["report", "--set=SLOTGUARD_DISK_LIMIT_KB = max({1.2 * RequestDisk, Disk})"],
}
SLOTGUARD = [sys.executable, "-m", "slotguard"]


def start_stub_server(path, response):
    listener = socket.create_server(str(path), family=socket.AF_UNIX)

    def serve_requests():
        while True:
            with listener.accept()[0] as connection:
                connection.recv(256)
                connection.sendall(json.dumps(response).encode())

    threading.Thread(target=serve_requests, daemon=True).start()


def time_command(command, trial_count=15, **options):
    durations = []
    for _ in range(trial_count):
        start_time = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
        durations.append(time.monotonic() - start_time)
    return durations


def measure_peak_rss_mib(arguments):
    command = [sys.executable, "-c", RUN_AND_PRINT_PEAK_RSS, *arguments]
    return int(subprocess.run(command, check=True, capture_output=True).stderr) / 1024


def generate_amounts(keys=SPECS):
    return {key: random.randrange(1, 8 * GIB) for key in keys}


def build_status(job_count):
    common_fields = {"state": "running", "only_logged": [], "exceeded": {}, "not_enforced": []}
    common_fields["verified"] = True
    jobs = [
        {"job": f"{index}.0", "owner": "alice", "slot": f"slot1_{index}@node"}
        | {
            "limits": generate_amounts(),
            "usage": generate_amounts(),
            "requested": {},
            **common_fields,
        }
        for index in range(job_count)
    ]
    return {"version": "0", "settings_problem": None, "jobs": jobs, "health_errors": []}


def write_journal(directory, record_count):
    entries = []
    for index in range(2 * record_count):
        record = {"time": 1, "job": f"{index}.0", "owner": f"user{index % 49}", "slot": "slot1_1"}
        if index % 2:
            event = Event.EXCEEDED
            record |= {"resource": "disk", "action": "hold", "limit": GIB, "usage": GIB + index}
            record |= {"reason": "x" * 160}
        else:
            event = Event.FINISHED
            record |= {
                "requested": generate_amounts(VIOLATION_RESOURCES[:3]),
                "limits": generate_amounts(VIOLATION_RESOURCES[:4]),
            }
            record |= {"peaks": generate_amounts((*VIOLATION_RESOURCES, "swap"))}
            attributes = {f"MY.{name}": random.randrange(1, 8 * GIB) for name in ("Memory", "Disk")}
            attributes |= {"MY.Cpus": 1, "TARGET.JobBatchName": f"batch{index}"}
            record |= {"exceeded": {}, "attributes": attributes}
        entries.append(
            f"__REALTIME_TIMESTAMP={10**15 + index}\n__MONOTONIC_TIMESTAMP={index + 1}\n"
            f"_BOOT_ID={'1' * 32}\n_UID=0\nMESSAGE_ID={event.message_id}\nMESSAGE=x\n"
            f"SLOTGUARD_RECORD={json.dumps(record, separators=(',', ':'))}\n\n"
        )
    command = ["/lib/systemd/systemd-journal-remote", "-o", f"{directory}/bench.journal", "-"]
    subprocess.run(command, input="".join(entries).encode(), check=True, stderr=subprocess.DEVNULL)


def main():
    assert os.readlink("/proc/self/ns/mnt") != os.readlink(f"/proc/{os.getppid()}/ns/mnt")
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    paths.RUN_DIRECTORY.mkdir()
    compileall.compile_dir(Path(paths.__file__).parent, quiet=1)  # as an installation does
    start_stub_server(paths.ROOT_SOCKET, build_status(256))
    start_stub_server(paths.PUBLIC_SOCKET, True)
    print_row("status, 256 jobs", format_milliseconds(time_command([*SLOTGUARD, "status"])))
    wrapped = [Path(sys.executable).resolve(), "-IS", wrapper.__file__, "/bin/true"]
    print_row(
        "the wrapper and /bin/true",
        format_milliseconds(time_command(wrapped, env={"_CONDOR_JOB_AD": "x"})),
    )
    for record_count in (1000, 100_000):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            write_journal(directory, record_count)
            for name, command in JOURNAL_COMMANDS.items():
                arguments = [*command, "--directory", directory]
                summary = format_milliseconds(time_command(SLOTGUARD + arguments, trial_count=3))
                print_row(
                    f"{name}, {record_count:,} records",
                    f"{summary}, {measure_peak_rss_mib(arguments):.0f} MiB",
                )


if __name__ == "__main__":
    main()
