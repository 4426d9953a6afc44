"""One job's resource controllers: create them, give them the job's limits, and sample them."""

from collections.abc import Callable, Iterator, Sequence

from slotguard.daemon.controller_group import ControllerGroup
from slotguard.daemon.job_events import read_requests
from slotguard.daemon.job_limits import JobLimits
from slotguard.daemon.job_view import JobView
from slotguard.daemon.payload import Payload, call_on_exit
from slotguard.daemon.periodic_sampling import PeriodicSampling
from slotguard.linux.process import ProcessStat
from slotguard.model.events import Event
from slotguard.model.resources import Amounts, Limits, Violation
from slotguard.policy.job_policy import JobPolicy
from slotguard.resources import CONTROLLERS, SPECS
from slotguard.resources.base import Problems, ResourceController


class JobResources:
    """`sandbox_group` lasts as long as the sandbox, and the group of `payload` for one spawn."""

    def __init__(
        self,
        job: JobView,
        on_applied: Callable[[], None],
        on_violation: Callable[[Violation], None],
    ) -> None:
        self._job, self._on_applied, self._on_violation = job, on_applied, on_violation
        predates_daemon = (
            job.starter.process.start_time < job.node.environment.store.first_start_time
        )
        self.limits = JobLimits(job.node, job.record, predates_daemon, self.request_apply)
        self.sandbox_group = self._create_group()
        self.payload: Payload | None = None
        self.usage: Amounts = {}
        self.requests: Amounts = {}
        self._applied_limits: Limits | None = None

    @property
    def problems(self) -> Problems:
        """Why a limit is not in force, by resource."""
        problems, payload = self.sandbox_group.problems, self.payload
        if payload and payload.problem:
            keys = (key for key in self.limits.amounts if SPECS[key].requires_cgroup)
            return problems | dict.fromkeys(keys, payload.problem)
        return problems | (payload.group.problems if payload else {})

    def iterate_controllers(self) -> Iterator[ResourceController]:
        yield from self.payload.group.controllers if self.payload else ()
        yield from self.sandbox_group.controllers

    def open(self) -> None:
        group = self.sandbox_group
        group.controllers = [
            controller_type(self._job, group, None)
            for controller_type in CONTROLLERS
            if not controller_type.specs[0].requires_cgroup
        ]
        for controller in group.controllers:
            group.scope.exit_stack.callback(controller.close)

    def close(self) -> None:
        self.detach_payload()
        self.limits.set_policy(None)
        self.sandbox_group.scope.close()
        self.sandbox_group.controllers = ()

    def attach_payload(self, processes: Sequence[ProcessStat], on_exit: Callable[[], None]) -> None:
        def handle_exit() -> None:
            # HTCondor removes its cgroup, with the evidence of an OOM kill, within milliseconds.
            payload.group.check_all_limits()
            self.sample_usage()
            on_exit()

        self.detach_payload()
        payload = Payload(self._job, processes, self._create_group(), self._handle_cgroup_opened)
        self.payload = payload
        call_on_exit(payload.scope, processes[0], handle_exit)
        payload.open_cgroup()
        PeriodicSampling(self._job, payload, self.sample_usage).start()

    def detach_payload(self) -> None:
        payload, self.payload, self._job.cgroup = self.payload, None, None
        self.limits.reset_for_payload()
        if payload:
            payload.scope.close()

    def load_policy(self) -> None:
        job = self._job
        if not (ads := job.ads):
            return
        policy = JobPolicy(job.node.settings, ads)
        is_verification = job.is_verified and not self.limits.is_verified
        previous = (self._applied_limits, job.cores, job.cgroup)
        self.limits.set_policy(policy, job.is_verified)
        job.cores, self.requests = policy.cores, read_requests(ads)
        self._select_cgroup()
        for problem in policy.problems if job.is_verified else ():
            job.logger.log_event_once(Event.NOT_ENFORCED, problem)
        current = (self.limits.build_limits(job.must_freeze), job.cores, job.cgroup)
        if is_verification and current == previous:
            self._on_applied()
        else:
            self.apply_limits()

    def apply_limits(self) -> None:
        if not self.limits.policy:
            return
        self._applied_limits = limits = self.limits.build_limits(self._job.must_freeze)
        if self.payload and self._job.cgroup:
            self.payload.group.apply_limits(limits)
        self.sandbox_group.apply_limits(limits)

    def request_apply(self) -> None:
        self._job.scope.call(self.apply_limits)

    def stop_if_required(self) -> None:
        """Freeze or throttle the job, or end a throttle that is no longer required."""
        if payload := self.payload:
            stop = payload.freeze if self._job.must_freeze else payload.update_throttle
            payload.scope.call(stop)

    def sample_usage(self) -> None:
        """A controller that raises keeps its previous sample."""
        for controller in self.iterate_controllers():
            try:
                for key, amount in controller.sample_usage().items():
                    self.usage[key] = amount
                    self._job.record_peak(key, amount)
            except Exception as error:
                self._job.log_exception(error)

    def _create_group(self) -> ControllerGroup:
        scope = self._job.scope.create_child()
        return ControllerGroup(scope, self._on_applied, self._on_violation, self._job.log_exception)

    def _select_cgroup(self) -> None:
        policy = self.limits.policy
        is_external = policy and policy.is_vm_job
        self._job.cgroup = self.payload.cgroup if self.payload and not is_external else None

    def _handle_cgroup_opened(self) -> None:
        assert self.payload
        job, payload = self._job, self.payload
        self._select_cgroup()
        self.stop_if_required()
        if payload.problem:
            job.logger.log_event_once(Event.NOT_ENFORCED, payload.problem, "cgroup")
        inherited = (controller.get_inherited_limits() for controller in payload.group.controllers)
        self.limits.set_inherited({k: v for limits in inherited for k, v in limits.items()})
        job.scope.call(self.apply_limits)
        if payload.cgroup:
            payload.scope.call(payload.migrate_new_processes)  # a session that started meanwhile
