"""Warn a job that nears a limit: in the journal, and with the signal that it asks for."""

import signal
from contextlib import suppress

from slotguard.daemon.job_resources import JobResources
from slotguard.daemon.job_view import JobView
from slotguard.linux import process
from slotguard.model.events import Event
from slotguard.model.resources import Action, ResourceSpec
from slotguard.policy.expressions import get_expression_text

SIGNAL_ATTRIBUTE = "SlotguardWarningSignal"
# A process needs time to install its handler. It gets the signal between these ages, as soon as
# it has one.
MIN_AGE_SECONDS, MAX_AGE_SECONDS, RETRY_SECONDS = 1.0, 10.0, 0.25
PENDING_KEY = "warning_signal"  # in the job's stored state


def parse_signal(value: object) -> signal.Signals | None:
    """Return `None` unless `value` names or numbers a signal that a process can catch."""
    text = str(value).strip().upper()
    with suppress(KeyError, ValueError):
        name = f"SIG{text.removeprefix('SIG')}"
        parsed = signal.Signals(int(text)) if text.isdigit() else signal.Signals[name]
        return None if parsed in (signal.SIGKILL, signal.SIGSTOP) else parsed
    return None


class JobWarnings:
    def __init__(self, job: JobView, resources: JobResources) -> None:
        self._job, self._resources = job, resources

    def check_signal_name(self) -> None:
        """Call this after each load of the policy."""
        job, ads = self._job, self._job.record.claim and self._job.record.claim.ads
        if ads and get_expression_text(ads.job, SIGNAL_ATTRIBUTE) and not self._read_signal():
            text = f"gets no warning signal: its {SIGNAL_ATTRIBUTE} is not one that it can catch"
            job.logger.log_event_once(Event.NOT_ENFORCED, text)
        self._send_pending_signal()

    def check_usage(self, spec: ResourceSpec, amount: float) -> bool:
        """Return whether `amount` is near the limit."""
        job, limits, key = self._job, self._resources.limits, spec.key
        if amount < limits.get_warning_amount(key):
            return False
        may_warn = job.record.claim and not job.is_terminating and not job.has_exited
        is_violation = amount > limits.amounts[key] and not limits.may_burst(key)
        if may_warn and not is_violation and job.logger.mark_logged(f"WARNING {key}"):
            limit = limits.amounts[key]
            text = f"is near its {key} limit: {spec.format_amount(amount)} of"
            text += f" {spec.format_amount(limit)}"
            if limits.get_action(key) is not Action.LOG and (number := self._read_signal()):
                job.stored_state[PENDING_KEY] = number.value
                text += f", and gets {number.name}"
            job.logger.log_event(Event.WARNING, text, resource=key, limit=limit, usage=amount)
            self._send_pending_signal()
            job.logger.save_record()
        return True

    def _read_signal(self) -> signal.Signals | None:
        return parse_signal(self._job.evaluate(f"TARGET.{SIGNAL_ATTRIBUTE}"))

    def _send_pending_signal(self) -> None:
        job = self._job
        if not (number := job.stored_state.get(PENDING_KEY)):
            return
        if target := job.cgroup and job.cgroup.payload:
            age = job.node.get_time() - target.start_time
            is_expected = age >= MIN_AGE_SECONDS and process.is_expecting_signal(target.pid, number)
            if is_expected or age >= MAX_AGE_SECONDS:
                del job.stored_state[PENDING_KEY]
                job.logger.save_record()
                process.send_signal(target, number)
                return
        if not job.has_exited:
            job.scope.call_later(RETRY_SECONDS, self._send_pending_signal)
