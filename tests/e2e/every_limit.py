"""Check a row of the table in docs/job-kinds.md: each limit, and the freeze."""

import re

from tests.node.guest import wait_until

from .cases import MIB, assert_held, assert_held_for_memory

EVERY_LIMIT_CONFIG = """
SLOTGUARD_PROCESS_LIMIT = 60
SLOTGUARD_FILE_LIMIT = TARGET.MaxFiles ?: undefined
SLOTGUARD_WALL_TIME_LIMIT = TARGET.MaxRuntime ?: undefined
SLOTGUARD_CPU_TIME_LIMIT = TARGET.CpuSeconds ?: undefined
SLOTGUARD_CPU_LIMIT = TARGET.MaxCores ?: undefined
SLOTGUARD_IO_WRITE_MBPS = TARGET.WriteMbps ?: undefined
"""
# By resource: a script that BusyBox can run too, its job attributes, and the hold's subcode.
VIOLATIONS = {
    "memory": ("dd if=/dev/zero of=/dev/null bs=400M count=1", {}, 102),
    "disk": ("fallocate -l 100M data", {}, 104),
    "processes": ("for n in $(seq 70); do sleep 300 & done", {}, 101),
    "cpu_time": ("while :; do :; done", {"CpuSeconds": 8}, 103),
    "wall_time": (":", {"MaxRuntime": 15}, 103),
}
CREATE_FILES_ON_TRIGGER = """
    sleep 777 &
    until [ -e go ]; do sleep 0.5; done
    for n in $(seq 150); do : > file$n; done
"""
# Prints the named files of the cgroup of a process, and of each of its ancestors.
READ_CGROUP_FILES = """
    cd /sys/fs/cgroup$(cut -d: -f3 /proc/{pid}/cgroup)
    while [ -e cgroup.type ]; do cat {names} 2>/dev/null || true; cd ..; done
"""


def assert_has_every_limit(pool, submit_script, resources=tuple(VIOLATIONS)):
    """`submit_script(script, **submit_commands)` returns a job of the kind that runs `script`."""
    jobs = {
        resource: submit_script(f"{script}\nsleep 300", **attributes)
        for resource, (script, attributes, _) in VIOLATIONS.items()
        if resource in resources
    }
    for resource, job in jobs.items():
        if resource == "memory":
            assert_held_for_memory(job)
        else:
            assert_held(job, VIOLATIONS[resource][2])
            assert job.wait_for_journal_event("exceeded")["resource"] == resource
    assert_has_rate_limits_and_is_frozen_at_file_limit(pool, submit_script)
    for job in jobs.values():
        job.wait_for_journal_event("finished")


def assert_has_rate_limits_and_is_frozen_at_file_limit(pool, submit_script):
    options = {"MaxCores": 0.5, "WriteMbps": 20, "MaxFiles": 100}
    job = submit_script(f"{CREATE_FILES_ON_TRIGGER}\nsleep 300", **options)
    pid = wait_until(
        lambda: pool.try_script("pgrep -fx 'sleep 777'").stdout.strip(),
        "the script to start",
        interval_seconds=1,
    )

    def read_cgroup_files(names):
        return pool.run_script(READ_CGROUP_FILES.format(pid=pid, names=names))

    job.wait_for_journal_event("confined")
    pool.wait_for_verification()
    limits = read_cgroup_files("memory.swap.max cpu.max io.max")
    assert re.search(rf"^0\n50000 100000\n\S+ rbps=max wbps={20 * MIB} ", limits, re.M), limits
    with pool.startd_stopped() as stop_startd:
        stop_startd()
        pool.run_script(f"touch /proc/{pid}/cwd/go")
        wait_until(lambda: "frozen 1" in read_cgroup_files("cgroup.events"), "the freeze")
    assert "100 files" in assert_held(job, 104)
    job.wait_for_journal_event("finished")
