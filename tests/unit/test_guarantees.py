"""Random jobs, failures and daemon restarts on the simulated node, against the six guarantees."""

import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from slotguard.model.state import TRANSITIONS, IllegalEventError, JobEvent, JobState, apply_event
from slotguard.model.units import MIB

from .simulation import CGROUP_FILES, SLOT_DISK, SimulatedNode

MEMORY_LIMIT = 100 * MIB
OPERATIONS = ["mkdir", "cgroup.procs", "memory.high", "pids.max", "cgroup.freeze", "cpu.max"]
OPERATIONS += ["monitor", "feed", "query", "kill"]
# The longest retry delay, and then the startd's poll.
RECOVERY_SECONDS = 60 + 15
FAILURES = st.sets(st.sampled_from(OPERATIONS), max_size=2)
JOB_INDEXES = st.integers(0, 3)


class NodeMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.descriptor_count = len(os.listdir("/proc/self/fd"))
        self.directory, self.patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
        self.node = SimulatedNode(
            Path(self.directory.name), self.patch, memory_limit_mb="100", hold_timeout="100000"
        ).start_daemon()
        self.violating_jobs, self.suspended_jobs, self.forging_jobs = set(), set(), set()
        gc.disable()  # Nothing may depend on it.

    def select_jobs(self, index, is_running=None):
        jobs = [job for job in self.node.jobs if not job.outcome]
        jobs = [job for job in jobs if is_running in (None, bool(job.payload))]
        return [jobs[index % len(jobs)]] if jobs else []

    @initialize(operations=FAILURES, has_startd=st.booleans())
    def start_first_jobs(self, operations, has_startd):
        self.set_failures(operations, has_startd)
        for has_htcondor_cgroup in (False, True):
            self.node.start_job(has_htcondor_cgroup)

    @rule(has_htcondor_cgroup=st.booleans(), is_spawned=st.booleans())
    def submit_job(self, has_htcondor_cgroup, is_spawned):
        job = self.node.submit_job(has_htcondor_cgroup)
        if is_spawned:
            job.spawn()

    @rule(index=JOB_INDEXES)
    def spawn_payload(self, index):
        for job in self.select_jobs(index, is_running=False):
            job.spawn()

    @rule(index=JOB_INDEXES, is_checkpoint=st.booleans())
    def exit_payload(self, index, is_checkpoint):
        for job in self.select_jobs(index, is_running=True):
            if not job.is_frozen:
                job.exit_payload() if is_checkpoint else job.end("completed")

    @rule(index=JOB_INDEXES, disk_bytes=st.sampled_from([MIB, 100 * SLOT_DISK]))
    def forge_ads(self, index, disk_bytes):
        for job in self.select_jobs(index):
            job.write_ads(disk_bytes)
            self.forging_jobs.add(job)

    @rule(index=JOB_INDEXES, ratio=st.sampled_from([0.5, 1, 1.1]), is_disk=st.booleans())
    def use_resource(self, index, ratio, is_disk):
        for job in self.select_jobs(index, is_running=True):
            if is_disk:
                job.use_disk(max(job.disk_bytes, int(ratio * SLOT_DISK)))
            elif job.payload.cgroup_path != self.node.starter_cgroup_path:
                job.use_memory(int(ratio * MEMORY_LIMIT))
            else:
                continue
            if ratio > 1:
                self.violating_jobs.add(job)

    @rule(index=JOB_INDEXES)
    def suspend_job(self, index):
        for job in self.select_jobs(index, is_running=True):
            if job.has_htcondor_cgroup and not job.is_frozen:
                job.write_file("cgroup.freeze", 1)
                self.suspended_jobs.add(job)

    @rule(operations=FAILURES, has_startd=st.booleans())
    def set_failures(self, operations, has_startd):
        self.node.failing_operations, self.node.is_startd_running = operations, has_startd

    @rule(seconds=st.sampled_from([0, 0.05, 1, 6]))
    def advance_clock(self, seconds):
        self.node.advance_clock(seconds)

    @precondition(lambda self: self.node.daemon)
    @rule()
    def run_one_step(self):
        """Leaves background calls pending, so that the next rule overtakes them."""
        self.node.now += 0.05
        self.node.sampler.run_ready()

    @rule()
    def toggle_daemon(self):
        if not self.node.daemon:
            self.node.start_daemon()
            return
        self.node.crash_daemon()
        for job in self.node.jobs:  # 6: The daemon can die at any moment.
            assert not job.is_throttled
            assert not job.is_frozen or job in self.suspended_jobs
            if job.payload and "found-with" in self.node.xattrs.get(job.payload.cgroup_path, {}):
                assert float(job.read_file("memory.high").replace("max", "inf")) >= MEMORY_LIMIT
                assert job.read_file("memory.max").isdigit()

    @precondition(lambda self: self.node.daemon)
    @rule(index=JOB_INDEXES, is_disk=st.booleans(), step_count=st.integers(0, 3))
    def crash_during_violation(self, index, is_disk, step_count):
        self.use_resource(index, 1.1, is_disk)
        for _ in range(step_count):
            self.run_one_step()
        self.toggle_daemon()

    @invariant()
    def check_compliant_jobs(self):
        for job in set(self.node.jobs) - self.violating_jobs:  # 1: A compliant job is unharmed.
            assert job.outcome in (None, "completed")
            assert not job.hold_request and not job.signals
            assert not job.is_throttled or job in self.forging_jobs
            assert job.is_frozen == (job in self.suspended_jobs)  # 5: Suspension keeps working.

    @invariant()
    def check_htcondors_cgroup(self):
        for name in CGROUP_FILES.keys() - {"cgroup.procs"}:  # 5: HTCondor's daemons are untouched.
            assert (self.node.starter_cgroup_path / name).read_text() == CGROUP_FILES[name]

    @precondition(lambda self: self.node.daemon)
    @rule()
    def check_reported_limits(self):
        self.node.advance_clock(0.5)
        for job in self.node.jobs:
            if job.payload and (status := job.status).state == "running":
                # 2: Forged ads change no limit past the startd's answer.
                if job.controller.view.is_verified or job not in self.forging_jobs:
                    assert status.limits.get("disk", SLOT_DISK) == SLOT_DISK
                # 4: What is reported is in force, and what is not in force is reported.
                assert status.not_enforced or {"disk", "memory", "processes"} <= {*status.limits}
                if "memory" in status.limits:
                    assert int(job.read_file("memory.high")) / MEMORY_LIMIT in (0.8, 0.95, 1)
                    assert status.limits["memory"] == MEMORY_LIMIT
                if "processes" in status.limits:
                    assert job.read_file("pids.max") != "max"

    def check_recovery(self):
        node = self.node
        node.failing_operations, node.is_startd_running = set(), True
        if not node.daemon:
            node.start_daemon()
        node.advance_clock(0)
        over_limit = [
            job
            for job in node.jobs
            if job.payload
            and (
                job.disk_bytes > SLOT_DISK
                or f"{int(1.1 * MEMORY_LIMIT)}" in job.read_file("memory.stat")
            )
        ]
        node.advance_clock(RECOVERY_SECONDS)
        for job in over_limit:  # 3: A violating job ends held.
            assert job.outcome in ("held 102", "held 104")
        self.check_compliant_jobs()
        for job in node.jobs:
            assert not job.is_throttled
            assert not job.payload or job.status.not_enforced == []
            holds = [e for e in node.journal.find_entries("exceeded", job) if e["action"] == "hold"]
            assert len(holds) <= 1
            job.end("completed")
        node.advance_clock(1)
        assert not node.controllers
        assert all(len(node.journal.find_entries("finished", job)) <= 1 for job in node.jobs)
        assert all("injected failure" in e["message"] for e in node.journal.find_entries("fault"))

    def teardown(self):
        try:
            self.check_recovery()
        finally:
            self.node.close()
            self.patch.undo()
            self.directory.cleanup()
            descriptor_count = len(os.listdir("/proc/self/fd"))
            gc.enable()
        assert descriptor_count <= self.descriptor_count


TestGuarantees = NodeMachine.TestCase
TestGuarantees.settings = settings(max_examples=60, stateful_step_count=30)


def test_every_state_is_reachable_and_can_close():
    targets = {state for row in TRANSITIONS.values() for state, _ in row.values()}
    assert targets == set(JobState)
    for state in set(JobState) - {JobState.CLOSED}:
        assert apply_event(state, JobEvent.CLOSE)[0] is JobState.CLOSED


def test_illegal_event_raises():
    with pytest.raises(IllegalEventError, match="VIOLATE is illegal in state UNVERIFIED"):
        apply_event(JobState.UNVERIFIED, JobEvent.VIOLATE)
