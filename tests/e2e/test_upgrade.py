"""An upgrade from the first package preserves running jobs, a pending hold and the journal."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.node.guest import wait_until
from tests.node.image import PROJECT
from tests.node.pool import EXECUTED, HELD

from .cases import AFTER_TRIGGER, EXCEED_DISK, MIB, assert_held, finish_jobs, start_jobs

pytestmark = [pytest.mark.on("trixie"), pytest.mark.soak]

BASELINE_COMMIT = "692c73a"
CURRENT_PACKAGE = "/root/slotguard.deb"
BASELINE_PACKAGE = "/root/slotguard-baseline.deb"
# The job releases its memory and disk before the upgrade, so only its stored record has the peaks.
PEAK_THEN_IDLE = """
    wait_for_limits()
    memory = allocate_memory(90)
    os.close(write_file('data', 30))
    print_line('ready')
    wait_for_trigger('release')
    memory.close()
    os.unlink('data')
    wait_for_trigger()
"""
MIN_PEAK_BYTES = {"memory": 90 * MIB, "disk": 30 * MIB}
STATUS_KEYS = {"version", "settings_problem", "jobs"}
JOB_KEYS = {
    *("job", "owner", "slot", "state", "limits", "usage"),
    *("only_logged", "exceeded", "not_enforced"),
}
EXPLAIN_KEYS = JOB_KEYS | {"sandbox", "reason", "largest_files", "largest_processes", "policy"}


def build_baseline_package(output_directory):
    archive = output_directory / "source.tar"
    subprocess.run(["git", "-C", PROJECT, "archive", "-o", archive, BASELINE_COMMIT], check=True)
    subprocess.run(["tar", "-xf", archive, "-C", output_directory], check=True)
    subprocess.run([sys.executable, output_directory / "packaging/deb/build.py"], check=True)
    (package,) = output_directory.glob("dist/slotguard_*.deb")
    return package


def install_clean(pool, package):
    """Remove slotguard before installing `package`, to delete other versions' /run/slotguard."""
    pool.run_script(f"dpkg --remove slotguard; dpkg -i {package}")
    pool.start_daemon()


@pytest.fixture
def baseline_installed(pool, tmp_path):
    pool.write_file(BASELINE_PACKAGE, build_baseline_package(tmp_path).read_bytes())
    try:
        install_clean(pool, BASELINE_PACKAGE)
        yield
    finally:
        try:
            pool.remove_all_jobs()
        finally:
            install_clean(pool, CURRENT_PACKAGE)
            pool.wait_for_slots()


@contextmanager
def suspend_startd(pool):
    pid = int(pool.run_script("pgrep -x condor_startd"))
    try:
        pool.run_script(f"kill -STOP {pid}")
        yield
    finally:
        pool.run_script(f"kill -CONT {pid}")


def run_json_command(pool, arguments):
    return json.loads(pool.run_script(f"slotguard {arguments} --json"))


def get_statuses(pool, jobs):
    statuses = {status["job"]: status for status in run_json_command(pool, "status")["jobs"]}
    return [statuses.get(job.id, {}) for job in jobs]


def wait_for_states(pool, jobs, expected_states):
    def has_states():
        return [status.get("state") for status in get_statuses(pool, jobs)] == expected_states

    wait_until(has_states, f"the states {expected_states}", interval_seconds=1)


def get_identities_and_limits(pool, jobs):
    keys = ("job", "owner", "slot", "limits", "exceeded")
    return [{key: status[key] for key in keys} for status in get_statuses(pool, jobs)]


def read_cgroup_files(pool, name):
    """Return the content of the control file `name` in each slot's cgroup, by path."""
    script = f"find /sys/fs/cgroup -path '*slot[1-4]_*' -name {name} -exec grep -H . {{}} +"
    return dict(line.rsplit(":", 1) for line in pool.run_script(script).splitlines())


def list_frozen_cgroups(pool):
    return {
        path for path, value in read_cgroup_files(pool, "cgroup.freeze").items() if value == "1"
    }


def read_kernel_limits(pool, frozen_cgroups):
    """Omit `frozen_cgroups`, whose memory limit is removed until the hold, and the empty cgroups
    that HTCondor 23.9 leaves behind. `memory.max` must stay finite."""
    excluded = {os.path.dirname(path) for path in frozen_cgroups}
    populated = {os.path.dirname(path) for path in read_cgroup_files(pool, "cgroup.procs")}
    return {
        path: value != "max" if name == "memory.max" else value
        for name in ("memory.max", "memory.swap.max", "pids.max")
        for path, value in read_cgroup_files(pool, name).items()
        if os.path.dirname(path) in populated - excluded
    }


def wait_for_stored_peaks(pool, job):
    """Return the peaks that the baseline daemon has stored. `status` does not show peaks."""

    def read_peaks():
        records = map(json.loads, pool.run_script("awk 1 /run/slotguard/jobs/*").splitlines())
        (peaks,) = (
            record["peaks"]
            for record in records
            if record["claim"] and record["claim"]["job_id"] == job.id
        )
        return all(peaks.get(key, 0) >= size for key, size in MIN_PEAK_BYTES.items()) and peaks

    return wait_until(read_peaks, f"the stored peaks of job {job.id}", interval_seconds=1)


def wait_for_release(pool, jobs):
    def is_released():
        usages = [status["usage"] for status in get_statuses(pool, jobs)]
        return all(
            usage[key] < size / 2 for usage in usages for key, size in MIN_PEAK_BYTES.items()
        )

    wait_until(is_released, "the usage to fall below the peaks", interval_seconds=1)


def assert_contains(actual, expected):
    """A later version may add keys to a JSON object, and must keep the others."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_live_json_keys(pool, job):
    """Only a running daemon produces these keys."""
    status = run_json_command(pool, "status")
    assert status.keys() >= STATUS_KEYS
    assert status["jobs"][0].keys() >= JOB_KEYS
    (explanation,) = run_json_command(pool, f"explain {job.id}")["jobs"]
    assert explanation.keys() >= EXPLAIN_KEYS
    assert explanation["largest_files"][0].keys() >= {"path", "bytes"}
    assert explanation["largest_processes"][0].keys() >= {"name", "bytes"}
    assert float(job.wait_for_journal_event("confined")["delay"]) >= 0


@pytest.mark.usefixtures("baseline_installed")
def test_upgrade_preserves_running_jobs_pending_hold_and_journal_records(pool):
    held_job = pool.submit_job(EXCEED_DISK, user="bob")
    violating_job = pool.submit_job(AFTER_TRIGGER + EXCEED_DISK)
    compliant_jobs = start_jobs(pool, PEAK_THEN_IDLE)
    live_jobs = [*compliant_jobs, violating_job]
    assert_held(held_job, 104)
    held_job.wait_for_journal_event("finished")
    violating_job.wait_for_output("ready")
    stored_peaks = [wait_for_stored_peaks(pool, job) for job in compliant_jobs]
    for job in compliant_jobs:
        job.send_trigger("release")
    wait_for_release(pool, compliant_jobs)

    with suspend_startd(pool):
        violating_job.send_trigger()
        violation = json.loads(violating_job.wait_for_journal_event("exceeded")["record"])
        wait_for_states(pool, live_jobs, ["running", "running", "holding"])
        frozen_cgroups = wait_until(lambda: list_frozen_cgroups(pool), "the freeze")
        kernel_limits = read_kernel_limits(pool, frozen_cgroups)
        assert len(kernel_limits) == 3 * len(compliant_jobs)
        # `pids.max` for 8192 processes is now 16,384 above the limit, and was 1 above.
        kernel_limits = {k: "24576" if v == "8193" else v for k, v in kernel_limits.items()}
        statuses = get_identities_and_limits(pool, live_jobs)
        history = run_json_command(pool, "history")
        report = run_json_command(pool, "report")
        assert [row["job"] for row in history["violations"][-2:]] == [held_job.id, violating_job.id]
        assert any(row["owner"] == "bob" and row["stopped"] for row in report["owners"])
        assert [status["limits"]["memory"] for status in statuses] == [128 * MIB] * 3
        baseline_pid = pool.run_script("systemctl show -P MainPID slotguard")

        pool.run_script(f"dpkg -i {CURRENT_PACKAGE}")

        assert pool.run_script("systemctl show -P MainPID slotguard") not in (baseline_pid, "0\n")
        wait_for_states(pool, live_jobs, ["running", "running", "holding"])
        wait_until(lambda: list_frozen_cgroups(pool) == frozen_cgroups, "the freeze to be restored")
        wait_until(
            lambda: read_kernel_limits(pool, frozen_cgroups) == kernel_limits,
            f"the cgroup limits {kernel_limits}",
        )
        assert_contains(get_identities_and_limits(pool, live_jobs), statuses)
        assert_contains(run_json_command(pool, "history"), history)
        assert_contains(run_json_command(pool, "report"), report)
        assert_live_json_keys(pool, violating_job)
        assert not violating_job.read_events(HELD)

    assert violation["reason"] in assert_held(violating_job, 104)
    finish_jobs(*compliant_jobs)
    for job in live_jobs:
        job.wait_for_journal_event("finished")
        assert len(job.read_journal("confined")) == len(job.read_journal("finished")) == 1
        assert len(job.read_events(EXECUTED)) == 1
    assert len(violating_job.read_events(HELD)) == len(violating_job.read_journal("exceeded")) == 1
    for job, expected_peaks in zip(compliant_jobs, stored_peaks, strict=True):
        peaks = json.loads(job.wait_for_journal_event("finished")["record"])["peaks"]
        assert all(peaks[key] >= expected_peaks[key] for key in MIN_PEAK_BYTES), peaks
    assert_contains(run_json_command(pool, "history"), history)
