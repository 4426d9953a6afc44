"""End a violating job: with a hold by the startd, else by the schedd, else with an eviction."""

from slotguard import SlotguardError
from slotguard.condor.claim import Claim
from slotguard.daemon.job_view import JobView
from slotguard.daemon.task_scope import TaskScope
from slotguard.model.events import Event
from slotguard.model.resources import Action
from slotguard.resources import SPECS

# Between SIGTERM and SIGKILL, for a job that is not frozen. The drop-in has the same value.
GRACE_SECONDS = 10
# From when the startd is seen preempting such a job until the daemon evicts it.
PREEMPTION_SECONDS, KILL_INTERVAL_SECONDS = GRACE_SECONDS + 5, 5
# Each repeated hold request costs the startd time, so a slow startd gets fewer.
MIN_FEED_INTERVAL_SECONDS, MAX_FEED_INTERVAL_SECONDS = 2.0, 30.0
SCHEDD_RETRY_SECONDS = 10.0
# With `auto`, the shares of SLOTGUARD_HOLD_TIMEOUT after which the schedd is asked: if the startd
# lacks the request, and in any case. If both held the job, it would count two holds.
STARTD_TIMEOUT_RATIO, SLOW_STARTD_TIMEOUT_RATIO = 0.2, 0.8
# For the shadow to learn of a hold at the schedd, before the starter reports the job's end.
SHADOW_DELAY_SECONDS = 2.0


class JobTerminator:
    """Works on the violation in the job's record until `scope` closes, which the job's end does."""

    def __init__(self, job: JobView, scope: TaskScope) -> None:
        record = job.record
        assert record.claim and record.violation, "only a verified job has a violation"
        self._node, self._scope, self._starter = job.node, scope, job.starter
        self._job_scope = job.scope
        self._logger, self._query = job.logger, job.query
        self._claim, self._reason, self._action = (
            record.claim,
            record.violation.reason,
            record.action,
        )
        self._spec = SPECS[record.violation.resource]
        # The starter suspends a VM by saving its memory in the sandbox.
        self._may_suspend = not record.claim.ads.is_vm_job and all(
            job.peaks.get(key, 0) <= spec.max_reported_peak for key, spec in SPECS.items()
        )
        self._options = job.node.settings.options
        self._hold_scope = scope.create_child()
        self._problems: dict[str, str] = {}  # by route
        self._feed_interval_seconds = MIN_FEED_INTERVAL_SECONDS
        self._is_asking_schedd = False

    def terminate_job(self) -> None:
        self._scope.call(self._request_hold if self._action is Action.HOLD else self._evict_job)
        if not self._spec.requires_freeze:
            self._job_scope.call(self._wait_for_preemption)

    def _request_hold(self) -> None:
        scope, route, timeout = self._hold_scope, self._options.hold_via, self._options.hold_timeout
        scope.call_later(timeout, self._handle_timeout)
        if route != "schedd":
            scope.exit_stack.callback(
                self._node.environment.feed.send_hold, self._claim, None, None
            )
            scope.call(self._feed_startd)
        if route == "auto" and self._claim.startd_holds:
            scope.call_later(STARTD_TIMEOUT_RATIO * timeout, self._check_startd)
            scope.call_later(SLOW_STARTD_TIMEOUT_RATIO * timeout, self._start_asking_schedd)
        elif route != "startd":
            scope.call(self._start_asking_schedd)

    def _feed_startd(self) -> None:
        """Repeats, because a reconfig drops the request."""
        # The end of a suspension can overwrite a hold at the schedd, which then removes the job.
        is_startds = self._claim.startd_holds and not self._node.health_errors
        suspends = is_startds and self._may_suspend and not self._is_asking_schedd
        is_read = self._node.environment.feed.send_hold(
            self._claim, self._reason, self._spec.subcode, suspends
        )
        if not is_read:
            self._problems["startd"] = "it does not read the feed"
        elif not self._claim.startd_holds:
            self._problems["startd"] = "its policy lacks the drop-in: run slotguard doctor"
        else:
            self._problems["startd"] = "it did not act"
            self._logger.log_event_once(Event.HOLD_SENT, "is being held through the startd")
        doubled = min(2 * self._feed_interval_seconds, MAX_FEED_INTERVAL_SECONDS)
        self._feed_interval_seconds = doubled if is_read else MIN_FEED_INTERVAL_SECONDS
        self._hold_scope.call_later(self._feed_interval_seconds, self._feed_startd)

    def _check_startd(self) -> None:
        def handle_claim(claim: Claim) -> None:
            if claim.held_run == self._claim.run_id:
                self._hold_scope.call_later(SCHEDD_RETRY_SECONDS, self._check_startd)
            else:
                self._start_asking_schedd()

        if not self._is_asking_schedd:
            self._query.request(self._hold_scope, handle_claim)

    def _start_asking_schedd(self) -> None:
        if not self._is_asking_schedd:
            self._is_asking_schedd = True
            self._problems["schedd"] = "it did not answer"
            if self._options.hold_via == "auto":
                self._hold_scope.call(self._feed_startd)
            self._hold_scope.call(self._ask_schedd)
            self._logger.log_event_once(Event.HOLD_SENT, "is being held through the schedd")

    def _ask_schedd(self) -> None:
        retry_time, subcode = self._node.get_time() + SCHEDD_RETRY_SECONDS, self._spec.subcode or 0

        def try_hold() -> str | None:
            try:
                self._node.environment.schedd.hold_job(self._claim, self._reason, subcode)
            except SlotguardError as error:
                return str(error)
            return None

        def handle_result(problem: str | None) -> None:
            if problem:
                self._problems["schedd"] = problem
                self._hold_scope.call_at(retry_time, self._ask_schedd)
            else:  # A frozen job, or one that ignores SIGTERM, would stay for the vacate time.
                self._hold_scope.cancel(self._handle_timeout)
                self._scope.call_later(SHADOW_DELAY_SECONDS, self._evict_job)

        self._hold_scope.run_in_thread(try_hold, handle_result)

    def _handle_timeout(self) -> None:
        causes = "; ".join(f"the {route}: {problem}" for route, problem in self._problems.items())
        text = f"is evicted, as no hold came in {self._options.hold_timeout} s: {causes}"
        self._logger.log_event_once(Event.HOLD_FAILED, text)
        self._scope.call(self._evict_job)

    def _evict_job(self) -> None:
        self._hold_scope.close()
        if self._spec.requires_freeze:
            self._starter.evict_job()
        else:
            self._starter.evict_job(is_graceful=True)
            self._job_scope.call_later(GRACE_SECONDS, self._starter.evict_job)

    def _wait_for_preemption(self) -> None:
        """A starter that has lost its shadow to the hold may ignore the startd's kill.

        It may also outlast the job's first process, and so this outlasts `scope`.
        """

        def handle_claim(claim: Claim) -> None:
            scope = self._job_scope
            if claim.is_preempting:
                scope.call_later(PREEMPTION_SECONDS, self._starter.evict_job)
                scope.call_later(PREEMPTION_SECONDS + KILL_INTERVAL_SECONDS, self._kill_job)
            elif not was_cancelled:
                scope.call_later(GRACE_SECONDS, self._wait_for_preemption)

        was_cancelled = self._scope.is_closed
        self._query.request(self._job_scope, handle_claim)

    def _kill_job(self) -> None:
        """A starter that has passed on a hold may ignore the eviction too."""
        self._starter.kill_job(self._node.config)
        self._job_scope.call_later(KILL_INTERVAL_SECONDS, self._kill_job)
