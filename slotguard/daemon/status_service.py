"""Build the status and the explanations that the commands, the metrics and the slot ads show."""

import asyncio
from collections.abc import Iterable
from dataclasses import asdict

from slotguard import __version__
from slotguard.daemon.claim_batcher import BATCH_DELAY_SECONDS
from slotguard.daemon.explanation import explain_job, is_inside_job
from slotguard.daemon.job import JobController
from slotguard.daemon.node import Node
from slotguard.daemon.server import Peer
from slotguard.model.resources import Action, serialize_amounts
from slotguard.model.state import EXITED_STATES, RUNNING_STATES, JobState
from slotguard.model.status import JobStatus, NodeStatus, PublicState
from slotguard.resources import SPECS

# However often it is requested, the status is computed at most this often.
ROOT_CACHE_SECONDS, PUBLIC_CACHE_SECONDS = 0.2, 2.0
OUTSIDE_JOB_PROBLEM = "only root, and a process of the job itself, may explain a running job"
# Every job waits for the startd at first. Only a longer wait is reported.
MAX_NORMAL_WAIT_SECONDS = BATCH_DELAY_SECONDS + 10


def get_public_state(job: JobController, is_overdue: bool) -> PublicState:
    if job.record.violation:
        return PublicState.HOLDING if job.record.action is Action.HOLD else PublicState.EVICTING
    if job.view.state is JobState.UNMANAGED:
        return PublicState.UNGUARDED
    if not job.record.claim or not job.resources.limits.policy:
        return PublicState.UNGUARDED if is_overdue else PublicState.STARTING
    if job.resources.limits.is_bursting:
        return PublicState.BURSTING
    if job.view.state in RUNNING_STATES:
        return PublicState.RUNNING
    return PublicState.EXITED if job.view.state in EXITED_STATES else PublicState.STARTING


def list_problems(job: JobController, is_overdue: bool) -> list[str]:
    if job.view.state is JobState.UNMANAGED:
        return [job.view.exclusion_reason]
    if not job.record.claim:
        return ["waits for the startd"] * is_overdue
    if not job.resources.limits.policy:
        return ["its limits cannot be computed: see the journal"]
    has_ever_applied = job.resources.sandbox_group.has_ever_applied
    return [
        *["waits for the startd"] * (is_overdue and not job.view.is_verified),
        *job.resources.limits.policy.problems,
        *dict.fromkeys(job.resources.problems.values()),
        *job.resources.limits.problems,
        *["waits for its file system"] * (is_overdue and not has_ever_applied),
        *["is older than slotguard"] * job.resources.limits.predates_daemon,
    ]


def build_job_status(job: JobController, now: float) -> JobStatus:
    claim, is_overdue = job.record.claim, now - job.view.discovery_time > MAX_NORMAL_WAIT_SECONDS
    problems = job.resources.problems
    amounts = {k: v for k, v in job.resources.limits.amounts.items() if claim and k not in problems}
    return JobStatus(
        job=claim.job_id if claim else None,
        owner=claim.owner if claim else None,
        slot=claim.slot if claim else job.view.starter.slot,
        state=get_public_state(job, is_overdue),
        requested=serialize_amounts(SPECS, job.resources.requests if claim else {}),
        limits=serialize_amounts(SPECS, amounts),
        usage=serialize_amounts(SPECS, job.resources.usage),
        only_logged=[key for key in amounts if job.resources.limits.get_action(key) is Action.LOG],
        exceeded=dict(job.record.exceeded),
        not_enforced=list_problems(job, is_overdue),
        verified=job.view.is_verified,
    )


def matches_selector(job: JobController, selector: str) -> bool:
    """As in HTCondor's tools: a job, a whole cluster, or a slot with or without its host."""
    claim = job.record.claim
    names = [claim.job_id, claim.job_id.partition(".")[0], claim.slot] if claim else []
    return selector.lower() in map(str.lower, [job.view.starter.slot, *names])


class StatusService:
    def __init__(self, node: Node, jobs: Iterable[JobController]) -> None:
        """`jobs` is a live view."""
        self._node, self.jobs = node, jobs
        self._cache: tuple[float, object] = (-PUBLIC_CACHE_SECONDS, None)
        self._explanations: dict[JobController, tuple[float, asyncio.Task[object]]] = {}

    async def handle_request(self, request: list[str], peer: Peer) -> object:
        max_age = PUBLIC_CACHE_SECONDS if peer.uid else ROOT_CACHE_SECONDS
        match request:
            case ["status"]:
                if (now := self._node.get_time()) - self._cache[0] > max_age:
                    for job in self.jobs:
                        job.resources.sample_usage()
                    self._cache = (now, self.build_status().to_json())
                return self._cache[1]
            case ["explain", *selectors] if len(selectors) <= 1:
                jobs = [
                    job for job in self.jobs if all(matches_selector(job, s) for s in selectors)
                ]
                if peer.uid or not selectors:
                    jobs = [job for job in jobs if is_inside_job(job, *peer)]
                    if not jobs:
                        return {"error": OUTSIDE_JOB_PROBLEM}
                return {"jobs": [await self._get_explanation(job, max_age) for job in jobs]}
        return {"error": "the daemon does not know this request"}

    def build_status(self) -> NodeStatus:
        """Usage is that of each job's last sample."""
        node, now = self._node, self._node.get_time()
        jobs = [build_job_status(job, now) for job in self.jobs]
        return NodeStatus(__version__, node.settings_problem, jobs, node.health_errors)

    async def _get_explanation(self, job: JobController, max_age: float) -> object:
        """A job's requests share one result, so that it cannot keep the daemon busy."""

        async def build_explanation() -> object:
            job.resources.sample_usage()
            return asdict(await explain_job(job, build_job_status(job, now)))

        now = self._node.get_time()
        self._explanations = {
            other: (start_time, task)
            for other, (start_time, task) in self._explanations.items()
            if now - start_time <= max_age or not task.done()
        }
        if job not in self._explanations:
            self._explanations[job] = (now, asyncio.create_task(build_explanation()))
        return await asyncio.shield(self._explanations[job][1])
