"""One spawn of a job: its first process, its cgroup, and the controllers that need the cgroup."""

import os
import select
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from slotguard.condor.starter import is_vm_gahp
from slotguard.condor.update_ad import create_update_ad
from slotguard.daemon import job_cgroup
from slotguard.daemon.controller_group import ControllerGroup
from slotguard.daemon.job_view import JobView
from slotguard.daemon.migration import Migration
from slotguard.daemon.task_scope import TaskScope, get_retry_delay
from slotguard.linux import process
from slotguard.linux.freezer import Freezer
from slotguard.linux.process import ProcessStat
from slotguard.resources import CONTROLLERS
from slotguard.resources.base import CgroupOwner, JobCgroup, ResourceController

# HTCondor thaws a job when its suspension ends.
REFREEZE_INTERVAL_SECONDS = 0.25

type OpenResult = tuple[JobCgroup, list[ResourceController]] | OSError


def call_on_exit(scope: TaskScope, target: ProcessStat, callback: Callable[[], None]) -> None:
    if (pidfd := process.open_pidfd(target)) is None:
        scope.call_later(0, callback)
    else:
        scope.exit_stack.callback(os.close, pidfd)
        scope.watch_once(pidfd, select.EPOLLIN, callback)


class Payload:
    """All of it ends with `group.scope`. `on_opened` follows each attempt to open the cgroup."""

    def __init__(
        self,
        job: JobView,
        processes: Sequence[ProcessStat],
        group: ControllerGroup,
        on_opened: Callable[[], None],
    ) -> None:
        self._job, self._starter = job, job.starter
        self._processes, self._on_opened = processes, on_opened
        self.start_time = processes[0].start_time
        self._census = job.node.process_census
        self.group, self.scope = group, group.scope
        self.cgroup: JobCgroup | None = None
        self.problem: str | None = None  # why `cgroup` is `None`
        self.is_opened = False
        self._freezer: Freezer | None = None
        self._failure_count = 0

    def is_running(self) -> bool:
        return process.is_running(self._processes[0])

    def open_cgroup(self) -> None:
        if is_vm_gahp(self._processes[0].pid, self._job.node.config):
            self.is_opened = True  # with no cgroup: the hypervisor's processes are elsewhere
            self.scope.call(self._on_opened)
        else:
            self.scope.run_in_thread(self._try_open, self._finish_opening)

    def freeze(self) -> None:
        """The job stays frozen until the scope closes. If freezing fails, it stays throttled."""
        if self._freezer and (target := self._job.cgroup):
            try:
                self._freezer.freeze()
            except OSError:
                target.limits.throttle.acquire(self)
                raise
            target.limits.throttle.release(self)
            self.scope.call_later(REFREEZE_INTERVAL_SECONDS, self._refreeze)

    def _refreeze(self) -> None:
        """By now no process of the job is forking."""
        self.freeze()
        if self._freezer and self.cgroup and self.cgroup.owner is not CgroupOwner.DAEMON:
            self._freezer.stop_processes()

    def update_throttle(self) -> None:
        if self.cgroup and self._job.must_throttle:
            self.cgroup.limits.throttle.acquire(self)
        elif self.cgroup:
            self.cgroup.limits.throttle.release(self)

    def migrate_new_processes(self, callback: Callable[[], None] = lambda: None) -> None:
        if target := self._job.cgroup:
            payloads = self._starter.find_payloads(self._job.node.config)
            if (migration := Migration(target, self._starter, payloads)).is_required():
                migrate = partial(migration.move_processes, self.group.controllers, self._census)
                self.scope.run_in_thread(migrate, lambda _: callback())
                return
        callback()

    def _try_open(self) -> OpenResult:
        """Runs in a worker thread."""
        node, starter = self._job.node, self._starter
        root, condor_uid = node.environment.cgroup_root, node.config.condor_uid
        # Now, so that no file appears later. In HTCondor 23.9 the sandbox was condor's until now.
        with suppress(OSError):
            create_update_ad(self._job.sandbox.find_update_ad_path())
        try:
            with ExitStack() as stack:
                first = self._processes[0]
                target = job_cgroup.open_job_cgroup(root, starter, first, condor_uid, stack)
                controllers = []
                for controller_type in CONTROLLERS:
                    if controller_type.specs[0].requires_cgroup:
                        controllers.append(controller_type(self._job, self.group, target))
                        stack.callback(controllers[-1].close)
                if (migration := Migration(target, starter, self._processes)).is_required():
                    migration.move_processes(controllers, self._census)
                self.scope.exit_stack.push(stack.pop_all())
        except OSError as error:
            return error
        return target, controllers

    def _finish_opening(self, result: OpenResult) -> None:
        self.is_opened, self.problem = True, None
        if isinstance(result, OSError):
            if not self.is_running():
                self.is_opened = False
                return
            self.problem = f"has no cgroup: {result}"
            self.scope.call_later(get_retry_delay(self._failure_count), self.open_cgroup)
            self._failure_count += 1
        else:
            self.cgroup, self.group.controllers = result
            self._freezer = Freezer(self.cgroup.cgroup)
            self.scope.exit_stack.callback(self._freezer.close)
        self.scope.call(self._on_opened)
