"""The facts about one job that the parts of its controller, and its resources, share."""

from collections.abc import Callable
from typing import Any

from slotguard.condor.claim import DATA_SLOT_PROBLEM, Claim
from slotguard.condor.sandbox import Sandbox
from slotguard.condor.starter import Starter
from slotguard.daemon.claim_query import ClaimQuery
from slotguard.daemon.job_logger import JobLogger
from slotguard.daemon.node import Node
from slotguard.daemon.task_scope import TaskScope
from slotguard.model.resources import Amounts, ResourceSpec
from slotguard.model.state import EXITED_STATES, RUNNING_STATES, JobState
from slotguard.policy.expressions import Ads
from slotguard.policy.recommendation import RequestRecommender
from slotguard.resources.base import JobCgroup


class JobView:
    """Implements `JobContext`. Only `JobController` changes `state`."""

    def __init__(self, node: Node, sandbox: Sandbox, starter: Starter) -> None:
        self.node, self.sandbox, self.starter = node, sandbox, starter
        self.starter_pid, self.sandbox_path, self.sandbox_fd = starter.pid, sandbox.path, sandbox.fd
        self.logger = JobLogger(node, starter.key, sandbox.path)
        self.record = self.logger.record
        self.get_owner_uid, self.log_exception = sandbox.get_owner_uid, self.logger.log_exception
        self.has_volume, self.find_scratch_path = starter.has_volume, sandbox.find_scratch_path
        self.exclusion_reason = starter.problem or DATA_SLOT_PROBLEM  # if it is UNMANAGED
        self.on_usage: Callable[[ResourceSpec, float], None] = lambda spec, amount: None
        self.scope = TaskScope(node.environment.sampler, self.log_exception)
        self.query = ClaimQuery(node.claims, starter, self.logger, self.scope)
        self.state = JobState.UNVERIFIED
        self.discovery_time = self.spawn_event_time = node.get_time()
        self.is_watched_from_start = starter.process.start_time >= node.start_time
        self.anonymous_ads: Ads | None = None  # the sandbox's, if they may not name the job
        self.submitted_job_pid: str | None = None
        self.cgroup: JobCgroup | None = None
        self.cores: int | None = None
        self.must_freeze = False  # false during the grace period of a violation
        self.must_throttle = False  # while a violation waits for the startd

    @property
    def is_verified(self) -> bool:
        return bool(self.record.claim and self.record.claim.is_verified)

    @property
    def ads(self) -> Ads | None:
        return self.record.claim.ads if self.record.claim else self.anonymous_ads

    def set_claim(self, claim: Claim) -> None:
        if not (previous := self.record.claim):
            self.submitted_job_pid = claim.job_pid
        elif (previous.job_id, previous.owner) != (claim.job_id, claim.owner):
            # All that was logged named another job.
            self.record.logged_keys, self.record.exceeded = set(), {}
        self.record.claim, self.anonymous_ads = claim, None

    @property
    def is_running(self) -> bool:
        return self.state in RUNNING_STATES

    @property
    def has_spawned(self) -> bool:
        return self.record.spawn_time is not None or self.has_exited

    @property
    def has_exited(self) -> bool:
        return self.state in EXITED_STATES

    @property
    def is_terminating(self) -> bool:
        return self.record.violation is not None

    @property
    def is_stopping(self) -> bool:
        return self.is_terminating or self.must_throttle

    @property
    def description(self) -> str:
        claim = self.record.claim
        return f"job {claim.job_id} of {claim.owner}" if claim else "not yet identified"

    @property
    def spawn_time(self) -> float | None:
        return self.record.spawn_time

    @property
    def peaks(self) -> Amounts:
        return self.record.peaks

    @property
    def stored_state(self) -> dict[str, Any]:
        return self.record.resource_state

    @property
    def scratch_prefix(self) -> str:
        return self.sandbox.scratch_prefix

    def evaluate(self, text: str) -> object:
        return ads.evaluate(text) if (ads := self.ads) else None

    def record_peak(self, key: str, amount: float) -> None:
        previous = self.peaks.get(key, 0)
        self.peaks[key] = max(previous, amount)
        if key in self.node.usage_totals:
            self.node.usage_totals[key] += max(0, amount - previous)

    def record_usage(self, spec: ResourceSpec, amount: float) -> None:
        self.record_peak(spec.key, amount)
        self.on_usage(spec, amount)

    def format_recommendation(self, spec: ResourceSpec, usage: float) -> str:
        if not (ads := self.ads):
            return ""
        recommender = RequestRecommender(
            self.node.settings, ads, self.node.config.get_request_rounding
        )
        return recommender.format_recommendation(spec, usage)

    def query_suspension(self, callback: Callable[[bool, int], None]) -> None:
        self.query.request(
            self.scope, lambda claim: callback(claim.is_suspended, claim.suspended_seconds)
        )
