"""Decide what comes of a violation: a burst, a journal entry, or the job's termination."""

from collections.abc import Callable
from functools import partial

from slotguard.condor.claim import Claim
from slotguard.daemon.job_resources import JobResources
from slotguard.daemon.job_view import JobView
from slotguard.model.events import Event
from slotguard.model.resources import Action, Amounts, Outcome, Violation, format_amounts
from slotguard.model.state import EXITED_STATES, JobEvent, JobState
from slotguard.resources import SPECS

# A healthy startd answers sooner.
PAUSE_WARNING_SECONDS = 5.0


class ViolationHandler:
    def __init__(
        self, job: JobView, resources: JobResources, dispatch: Callable[[JobEvent], None]
    ) -> None:
        self._job, self._resources, self._dispatch = job, resources, dispatch
        self._deferred: dict[str, Violation] = {}  # by resource
        self._unverified_amounts: Amounts = {}  # those that the deferred violations exceeded

    def handle_violation(self, violation: Violation) -> None:
        job = self._job
        if job.state is JobState.STARTING:
            job.query.request(job.scope, partial(self._handle_early_violation, violation))
        else:
            self._resolve_violation(violation)

    def resolve_deferred_violations(self) -> None:
        """Call this after each load of the policy. A limit that has changed is checked anew."""
        limits = self._resources.limits
        if not self._deferred or not limits.is_verified:
            return
        deferred, self._deferred = self._deferred, {}
        limits.deferred_keys, self._job.must_throttle = (), False
        for key, violation in deferred.items():
            related_keys = [name for name, spec in SPECS.items() if spec.parent == key]
            if limits.amounts.get(key) == violation.limit and all(
                limits.amounts.get(name) == self._unverified_amounts.get(name)
                for name in related_keys
            ):
                self.handle_violation(violation)
        self._resources.stop_if_required()
        self._resources.request_apply()

    def _defer_violation(self, violation: Violation) -> None:
        job, limits, key = self._job, self._resources.limits, violation.resource
        self._deferred[key], limits.deferred_keys = violation, self._deferred
        self._unverified_amounts = limits.amounts
        if SPECS[key].requires_freeze and limits.get_action(key) is not Action.LOG:
            job.must_throttle = True
            self._resources.stop_if_required()
            job.scope.call_later(PAUSE_WARNING_SECONDS, self._log_pause)
        job.query.expedite_requests()

    def _log_pause(self) -> None:
        if self._deferred and not self._job.is_verified:
            amounts = {key: violation.limit for key, violation in self._deferred.items()}
            allowed = format_amounts(SPECS, amounts)
            text = f"is paused until the startd answers: its own ads allow {allowed}"
            self._job.logger.log_event_once(Event.STARTD_SILENT, text, "paused")

    def _handle_early_violation(self, violation: Violation, claim: Claim) -> None:
        """Output transfer looks like input transfer if the payload ran unseen between the two.

        A JobPid that was already there when the sandbox appeared is the submitter's.
        """
        job = self._job
        is_submitted = job.is_watched_from_start and claim.job_pid == job.submitted_job_pid
        has_run = job.has_spawned or (claim.job_pid is not None and not is_submitted)
        is_idle = job.state is JobState.STARTING
        if has_run and is_idle and not job.starter.find_payloads(job.node.config):
            self._dispatch(JobEvent.EXIT)
        self._resolve_violation(violation)

    def _resolve_violation(self, violation: Violation) -> None:
        job, limits, payload = self._job, self._resources.limits, self._resources.payload
        key = violation.resource
        controllers = self._resources.iterate_controllers()
        controller = next((c for c in controllers if SPECS[key] in c.specs), None)
        # The event loop may not have seen the exit yet.
        has_exited = not payload.is_running() if payload else job.state in EXITED_STATES
        if job.must_freeze or key not in limits.amounts:
            pass
        elif not has_exited and controller and limits.try_burst(violation, controller):
            text = f"exceeds its slot's {key} while the node has headroom"
            job.logger.log_event_once(Event.BURSTING, text, resource=key)
        elif not job.record.claim:
            self._defer_violation(violation)
        elif violation.is_held_by_htcondor:
            limits.stop_checking(key)
            job.logger.log_violation(violation, Outcome.HELD_BY_HTCONDOR)
        elif limits.get_action(key) is Action.LOG:
            job.logger.log_violation(violation, Outcome.LOG)
        elif has_exited and limits.tolerate_after_exit(violation):
            job.logger.log_violation(violation, Outcome.ALREADY_EXITED)
        elif not limits.is_verified:
            self._defer_violation(violation)
        else:
            # A job in its grace period is frozen for a second violation, and held for the first.
            job.must_freeze = SPECS[key].requires_freeze
            if not job.record.violation:
                job.record.violation, job.record.action = violation, limits.get_action(key)
            self._dispatch(JobEvent.VIOLATE)
            return
        self._resources.request_apply()
