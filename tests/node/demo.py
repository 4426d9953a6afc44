"""`make demo` and `make shell`: run real HTCondor jobs on an execute node in a guest."""

import subprocess
import sys
import time

from .pool import Pool

SETTINGS = "SLOTGUARD_IO_WRITE_MBPS = TARGET.DemoWriteMbps ?: undefined\n"
MEASURE_WRITE_RATE = """
    wait_until(lambda: read_cgroup_file("io.max"))
    start_time = time.monotonic()
    write_file("data", 30, os.O_DIRECT)
    print_line(f"wrote at {30 / (time.monotonic() - start_time):.1f} MiB/s")
"""
SAVE_ON_WARNING = """
    def delete_cache(*_):
        os.truncate("cache", 0)
        print_line("got SIGUSR1 near its disk limit, and emptied its cache")
    signal.signal(signal.SIGUSR1, delete_cache)
    for size_mib in (30, 7, 0, 0, 0, 20):
        os.close(write_file("cache", size_mib))
        time.sleep(2)
"""
JOBS = {
    "compliant job": ("allocate_memory(60); write_file('result', 20); wait_for_disk_scan()", {}),
    "over memory limit": (
        "time.sleep(3); allocate_memory(400); sleep_until_held()",
        {"cgroup_mode": "own"},
    ),
    "over disk limit": (
        "time.sleep(3); write_file('unbounded.log', 10000)",
        {"request_disk": "200M"},
    ),
    "saves itself on the warning": (SAVE_ON_WARNING, {"SlotguardWarningSignal": '"SIGUSR1"'}),
    "writer limited to 5 MiB/s": (MEASURE_WRITE_RATE, {"DemoWriteMbps": 5}),
}
START_TIME = time.monotonic()


def print_step(text):
    print(f"[{time.monotonic() - START_TIME:3.0f} s] {text}", flush=True)


def print_command_output(pool, command):
    print(f"\n$ {command}\n{pool.run_script(command).strip()}", flush=True)


def run_demo(pool):
    jobs = {}
    for name, (code, submit_commands) in JOBS.items():
        jobs[name] = pool.submit_job(code, **submit_commands)
        print_step(f"Submitted {jobs[name].id}: {name}")
    for name, job in jobs.items():
        state = job.wait_for_outcome().state
        print_step(f"{job.id} ({name}): {state} {job.read_output().replace('ready', '').strip()}")
    print_command_output(pool, "condor_q -hold -allusers -wide")
    print_command_output(pool, "journalctl -t slotguard -o cat")


def main(mode):
    print_step("Booting a Debian 13 guest")
    with Pool("trixie") as pool:
        print_step("Installing the package, and starting slotguard and HTCondor")
        pool.write_file("/etc/condor/config.d/60-demo.conf", SETTINGS)
        pool.set_up()
        run_demo(pool)
        if mode == "shell":
            print("\nYou are root on the node. `su - alice` submits jobs; `exit` stops the guest.")
            subprocess.run([*pool.ssh_command[:-1], "-t", pool.ssh_command[-1]])


if __name__ == "__main__":
    main(sys.argv[1])
