"""Job parametrization for tests, and assertions on job outcomes."""

import re
from dataclasses import dataclass
from zlib import crc32

import pytest

MIB = 1 << 20
# The releases use opposite mappings, so together they cover every pair of cgroup mode and
# filesystem.
SCRATCH_BY_RELEASE = {
    "trixie": {"condor": "xfs", "own": "ext4"},
    "forky": {"condor": "ext4", "own": "xfs"},
}
CGROUP_MODES = ("condor", "own")


@dataclass
class JobCase:
    code: str
    cgroup_mode: str
    submit_commands: dict

    def submit_job(self, pool):
        submit_commands = {
            "scratch": SCRATCH_BY_RELEASE[pool.release][self.cgroup_mode]
        } | self.submit_commands
        job = pool.submit_job(self.code, self.cgroup_mode, **submit_commands)
        job.cgroup_mode, job.scratch = self.cgroup_mode, submit_commands["scratch"]
        return job


def make_cases(
    name, code, cgroup_modes=CGROUP_MODES, only_release=None, marks=(), **submit_commands
):
    """Return a pytest parameter for each of `cgroup_modes`.

    To limit its duration, `make test` runs one mode, chosen by checksum. `make soak` runs the
    other.
    """
    marks = [*marks, pytest.mark.on(only_release)] if only_release else [*marks]
    quick_mode = cgroup_modes[crc32((name + code).encode()) % len(cgroup_modes)]
    return [
        pytest.param(
            JobCase(code, cgroup_mode, submit_commands),
            id=f"{name}-{cgroup_mode}".lstrip("-"),
            marks=marks + [pytest.mark.soak] * (cgroup_mode != quick_mode),
        )
        for cgroup_mode in cgroup_modes
    ]


def parametrize_jobs(*cases):
    return pytest.mark.parametrize(
        "job", [parameter for group in cases for parameter in group], indirect=True
    )


def parametrize_job(code, **options):
    return parametrize_jobs(make_cases("", code, **options))


def assert_completes(job):
    outcome = job.wait_for_outcome()
    assert outcome.state == "exit 0", outcome
    assert job.read_journal("confined"), "the journal has no `confined` event for the job"
    assert not job.read_journal("exceeded")


def assert_held(job, subcode, code=21):
    outcome = job.wait_for_outcome()
    assert outcome.code == (code, subcode), outcome
    return outcome.reason


def assert_held_for_memory(job, limit_mb=128):
    """Assert that `job` is held for exceeding a memory limit of `limit_mb`.

    At HTCondor's own limit the kernel kills the job and HTCondor holds it (code 34). Otherwise
    slotguard holds it (code 21).
    """
    outcome = job.wait_for_outcome()
    assert outcome.code in ((21, 102), (34, 102), (34, 0)), outcome
    assert re.search(r"memory limit of (\d+)", outcome.reason)[1] == str(limit_mb)
    if outcome.code[0] == 21:
        assert int(re.search(r"Last measured usage: (\d+)", outcome.reason)[1]) >= 0.95 * limit_mb
    # On a busy guest the kernel may kill a job before the startd query has identified it.
    if outcome.code[0] == 21 or job.read_journal("confined"):
        assert job.wait_for_journal_event("exceeded")["resource"] == "memory"
    return outcome


DENY_SCHEDD_WRITE = "SCHEDD.DENY_WRITE = root@*/* condor@*/*"
EXCEED_DISK = "write_file('excess', 100); sleep_until_held()"
EXCEED_MEMORY = "wait_for_limits(); allocate_memory(400); sleep_until_held()"
WITHIN_LIMITS = "wait_for_limits(); print_line('ready'); wait_for_trigger()"
AFTER_TRIGGER = f"{WITHIN_LIMITS}; "


def start_jobs(pool, code=WITHIN_LIMITS, **submit_commands):
    """Submit a job in each cgroup mode, and return the jobs once each has printed "ready"."""
    jobs = [
        JobCase(code, cgroup_mode, submit_commands).submit_job(pool) for cgroup_mode in CGROUP_MODES
    ]
    for job in jobs:
        job.wait_for_output("ready")
    return jobs


def finish_jobs(*jobs):
    for job in jobs:
        job.send_trigger()
    for job in jobs:
        assert_completes(job)
