"""Apply limits through the resource controllers of one lifetime, and run their checks."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from slotguard.daemon.task_scope import TaskScope, get_retry_delay
from slotguard.model.resources import Limits, Violation
from slotguard.resources.base import Problems, ResourceController

type ApplyResults = dict[ResourceController, Problems | Exception]


class ControllerGroup:
    """Implements `CheckScheduler`. No check runs while limits are being applied."""

    def __init__(
        self,
        scope: TaskScope,
        on_applied: Callable[[], None],
        on_violation: Callable[[Violation], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.scope = scope
        self.post, self.watch_once = scope.post, scope.watch_once
        self.run_in_thread, self.call_later = scope.run_in_thread, scope.call_later
        self._on_applied, self._on_violation, self._on_error = on_applied, on_violation, on_error
        self.controllers: Sequence[ResourceController] = ()
        self._limits: Limits | None = None
        self._applied_limits: Limits | None = None
        self._problems: dict[ResourceController, Problems] = {}
        self._is_applying = False
        self._failure_count = 0

    @property
    def is_applied(self) -> bool:
        """Whether each of the latest limits is either in force or in `problems`."""
        return self._limits is not None and self._applied_limits is self._limits

    @property
    def has_ever_applied(self) -> bool:
        return self._applied_limits is not None

    @property
    def problems(self) -> Problems:
        return {key: text for entry in self._problems.values() for key, text in entry.items()}

    def apply_limits(self, limits: Limits) -> None:
        self._limits = dict(limits)
        self.scope.call(self._start_applying)

    def reapply_limits(self) -> None:
        self.post(self._apply_again)

    def _apply_again(self) -> None:
        if self._limits is not None:
            self.apply_limits(self._limits)

    def reschedule_check(self, controller: ResourceController) -> None:
        self.post(partial(self._schedule_check, controller))

    def check_all_limits(self) -> None:
        for controller in self.controllers if self.is_applied else ():
            self.scope.call(partial(self._check_limits, controller), controller)

    def _start_applying(self) -> None:
        if self._is_applying or (limits := self._limits) is None:
            return
        controllers = [*self._problems] if self.is_applied else self.controllers
        for controller in controllers:
            self.scope.cancel(controller)
        work = partial(self._apply_each, controllers, limits)
        self.run_in_thread(work, partial(self._finish_applying, limits))
        self._is_applying = True

    @staticmethod
    def _apply_each(controllers: Sequence[ResourceController], limits: Limits) -> ApplyResults:
        results: ApplyResults = {}
        for controller in controllers:
            try:
                results[controller] = controller.apply_limits(limits)
            except Exception as error:
                results[controller] = error
        return results

    def _finish_applying(self, limits: Limits, results: ApplyResults) -> None:
        self._is_applying, self._applied_limits = False, limits
        for controller, result in results.items():
            self._problems.pop(controller, None)
            if isinstance(result, Exception):
                self._problems[controller] = self._describe_failure(controller, limits, result)
            elif result:
                self._problems[controller] = result
        if not self.is_applied:
            self.scope.call(self._start_applying)
            return
        if self._problems:
            self.scope.call_later(get_retry_delay(self._failure_count), self._start_applying)
        self._failure_count = self._failure_count + 1 if self._problems else 0
        for controller in self.controllers:
            self._schedule_check(controller)
        self.scope.call(self._on_applied)

    def _describe_failure(
        self, controller: ResourceController, limits: Limits, error: Exception
    ) -> Problems:
        if not isinstance(error, OSError):
            self._on_error(error)
        keys = [spec.key for spec in controller.specs if spec.key in limits]
        return dict.fromkeys(keys, f"cannot apply the limit on {', '.join(keys)}: {error}")

    def _schedule_check(self, controller: ResourceController) -> None:
        if self._is_applying or not self.is_applied:
            return
        if (deadline := controller.get_next_check_time()) < math.inf:
            self.scope.call_at(deadline, partial(self._check_limits, controller), controller)
        else:
            self.scope.cancel(controller)

    def _check_limits(self, controller: ResourceController) -> None:
        if violation := controller.check_limits():
            self.scope.call(partial(self._on_violation, violation))
        else:
            self._schedule_check(controller)
