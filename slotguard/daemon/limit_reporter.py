"""Once a running job's limits are applied, log them and let its wrapper continue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slotguard.daemon.job_resources import JobResources
from slotguard.daemon.job_view import JobView
from slotguard.model.events import Event
from slotguard.model.resources import Action, format_amounts
from slotguard.resources import SPECS


class LimitReporter:
    def __init__(self, job: JobView, resources: JobResources) -> None:
        self._job, self._resources = job, resources
        self._waiters: set[Callable[[], None]] = set()

    @contextmanager
    def wait_for_limits(self, callback: Callable[[], None]) -> Iterator[None]:
        """Call `callback` once all of the job's processes so far are under its limits, unless the
        context has ended by then."""
        self._waiters.add(callback)
        try:
            self._job.scope.call(self.report_limits)
            yield
        finally:
            self._waiters.discard(callback)

    def report_limits(self) -> None:
        job, resources, payload = self._job, self._resources, self._resources.payload
        is_running = job.is_running and not job.is_terminating
        if not (is_running and job.record.claim and payload and payload.is_opened):
            return
        if not resources.sandbox_group.is_applied or (job.cgroup and not payload.group.is_applied):
            return
        for problem in dict.fromkeys([*resources.problems.values(), *resources.limits.problems]):
            if problem != payload.problem and job.node.mark_logged(problem):
                job.logger.log_event(Event.NOT_ENFORCED, f"and others like it: {problem}")
        delay = job.node.get_time() - job.spawn_event_time
        job.logger.log_event_once(Event.CONFINED, self._format_limits(), delay=delay)
        while self._waiters:
            payload.migrate_new_processes(self._waiters.pop())
        if job.is_verified and job.logger.mark_logged("ads checked"):
            # Parsed in the worker, because all jobs of a query can be queued for it at once.
            claim, find_mismatches = job.record.claim, job.sandbox.find_ad_mismatches
            job.scope.run_in_thread(lambda: find_mismatches(claim.ads), self._log_ad_mismatches)

    def _format_limits(self) -> str:
        """Leaves out each limit that is not in force."""
        limits, problems = self._resources.limits, self._resources.problems
        amounts = {key: amount for key, amount in limits.amounts.items() if key not in problems}
        logged = {key: amounts[key] for key in amounts if limits.get_action(key) is Action.LOG}
        enforced = {key: amounts[key] for key in amounts if key not in logged}
        parts = (
            [f"is confined: {format_amounts(SPECS, enforced)}"] if enforced or not logged else []
        )
        parts += [f"is only watched: {format_amounts(SPECS, logged)}"] if logged else []
        return "; and ".join(parts)

    def _log_ad_mismatches(self, mismatches: list[str]) -> None:
        if mismatches:
            text = f"has ads that differ from the startd's, which apply: {'; '.join(mismatches)}"
            self._job.logger.log_event_once(Event.ADS_DIFFER, text, "ads")
