"""Drive one job's state machine: turn what happens into events, and run the effects."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from slotguard.condor.sandbox import Sandbox
from slotguard.condor.starter import Starter
from slotguard.daemon.admission import Admission
from slotguard.daemon.job_resources import JobResources
from slotguard.daemon.job_view import JobView
from slotguard.daemon.job_warnings import JobWarnings
from slotguard.daemon.limit_reporter import LimitReporter
from slotguard.daemon.node import Node
from slotguard.daemon.payload import call_on_exit
from slotguard.daemon.peak_publisher import PeakPublisher
from slotguard.daemon.task_scope import TaskScope
from slotguard.daemon.termination import JobTerminator
from slotguard.daemon.violation_handler import ViolationHandler
from slotguard.linux.process import ProcessStat
from slotguard.model.events import Event
from slotguard.model.resources import Outcome, ResourceSpec
from slotguard.model.state import Effect, JobEvent, JobState, apply_event

# A child that may be a hook shows what it is at its exec. It is checked again after each of these.
SPAWN_RECHECK_SECONDS = (0.005, 0.02, 0.1, 0.5, 2.0, 10.0)
# An effect cancels the pending retry of the one that it undoes.
UNDONE_EFFECTS = {Effect.DETACH: Effect.ATTACH, Effect.CANCEL_TERMINATION: Effect.TERMINATE}


class JobController:
    """Takes over `sandbox`. All of the job's descriptors close with `scope`."""

    def __init__(
        self, node: Node, sandbox: Sandbox, starter: Starter, on_closed: Callable[[], None]
    ) -> None:
        self._node, self._on_closed = node, on_closed
        self.view = view = JobView(node, sandbox, starter)
        self.scope, self.record = view.scope, view.record
        self.scope.exit_stack.callback(sandbox.close)
        self.resources = resources = JobResources(
            view,
            on_applied=lambda: self._reporter.report_limits(),
            on_violation=lambda violation: self._violations.handle_violation(violation),
        )
        self._reporter: LimitReporter = LimitReporter(view, resources)
        self._violations: ViolationHandler = ViolationHandler(view, resources, self._dispatch)
        self._admission = Admission(view, resources, self._dispatch, self.find_spawns)
        self._warnings, self._peaks = JobWarnings(view, resources), PeakPublisher(view)
        view.on_usage = self._handle_usage
        self._payload_processes: list[ProcessStat] = []
        self._termination_scope: TaskScope | None = None
        # Each is idempotent, because one that raises is retried.
        self._effect_handlers: dict[Effect, Callable[[], None]] = {
            Effect.ATTACH: self._attach_payload,
            Effect.DETACH: self._detach_payload,
            Effect.CHECK_UNVERIFIED: self._admission.check_spawned_job,
            Effect.LOAD_POLICY: self._load_policy,
            Effect.APPLY_LIMITS: resources.apply_limits,
            Effect.TERMINATE: self._terminate_job,
            Effect.CANCEL_TERMINATION: self._cancel_termination,
            Effect.UNMANAGE: self._unmanage_job,
            Effect.FINISH: self._finish_job,
        }

    def start(self) -> None:
        on_starter_exit = partial(self._dispatch, JobEvent.CLOSE)
        watch_starter = partial(
            call_on_exit, self.scope, self.view.starter.process, on_starter_exit
        )
        for step in (watch_starter, self.resources.open, self._admission.start, self.find_spawns):
            self.scope.call(step)

    def reload_policy(self) -> None:
        if self.view.state is not JobState.UNMANAGED:
            self.scope.call(self._load_policy, Effect.LOAD_POLICY)

    def wait_for_limits(self, callback: Callable[[], None]) -> AbstractContextManager[None]:
        self.scope.call(self.find_spawns)
        return self._reporter.wait_for_limits(callback)

    # Events.

    def _dispatch(self, event: JobEvent) -> None:
        self.view.state, effects = apply_event(self.view.state, event)
        for effect in effects:
            self.scope.cancel(UNDONE_EFFECTS.get(effect))
            self.scope.call(self._effect_handlers[effect], effect)

    def _handle_usage(self, spec: ResourceSpec, amount: float) -> None:
        self._peaks.publish_growth(is_near_limit=self._warnings.check_usage(spec, amount))

    def handle_spawn_event(self, event_time: float) -> None:
        """A child of the starter has given up root at `event_time`."""
        if not self.view.is_running:
            self.view.spawn_event_time = event_time
        self.scope.call(partial(self._find_spawns_with_retries, SPAWN_RECHECK_SECONDS))

    def find_spawns(self) -> None:
        view = self.view
        if payload := self.resources.payload:
            payload.migrate_new_processes()
        elif not view.is_running and view.state is not JobState.UNMANAGED:
            self._payload_processes = view.starter.find_payloads(self._node.config)
            if processes := self._payload_processes:
                self.record.spawn_time = self.record.spawn_time or processes[0].start_time
                self._dispatch(JobEvent.SPAWN)

    def _find_spawns_with_retries(self, delays: Sequence[float]) -> None:
        self.find_spawns()
        if delays and not self.view.is_running:
            retry = partial(self._find_spawns_with_retries, delays[1:])
            self.scope.call_later(delays[0], retry, JobEvent.SPAWN)

    # Effects.

    def _attach_payload(self) -> None:
        self.resources.attach_payload(
            self._payload_processes, partial(self._dispatch, JobEvent.EXIT)
        )

    def _detach_payload(self) -> None:
        self._peaks.publish_now()
        self.resources.detach_payload()
        self.scope.call_later(0, self.find_spawns)  # Its event may have come before the exit's.

    def _load_policy(self) -> None:
        self.resources.load_policy()
        self._violations.resolve_deferred_violations()
        self._warnings.check_signal_name()

    def _terminate_job(self) -> None:
        assert self.record.violation
        self.resources.stop_if_required()  # first, because the job is at most throttled
        self.view.logger.log_violation(self.record.violation, Outcome(self.record.action))
        self.resources.sample_usage()
        self._peaks.publish_now()
        if not self._termination_scope:
            terminator = JobTerminator(self.view, scope := self.scope.create_child())
            self._termination_scope = scope
            scope.call(terminator.terminate_job)

    def _cancel_termination(self) -> None:
        scope, self._termination_scope = self._termination_scope, None
        if scope:
            scope.close()

    def _unmanage_job(self) -> None:
        self.resources.close()
        self.record.limits = None  # so that it gets no closing record
        self.view.logger.log_event_once(Event.NOT_ENFORCED, self.view.exclusion_reason)

    def _finish_job(self) -> None:
        self.resources.sample_usage()
        self.resources.close()
        self.scope.close()
        try:
            self.view.logger.log_closing_record()
        finally:
            self._on_closed()
