"""Log job events. `JobRecord.logged_keys` deduplicates them across daemon restarts."""

import traceback
from pathlib import Path

from slotguard.daemon import job_events
from slotguard.daemon.node import Node
from slotguard.model.events import Event
from slotguard.model.resources import Outcome, Violation


class JobLogger:
    def __init__(self, node: Node, record_key: str, sandbox_path: Path) -> None:
        self._node, self._record_key, self._sandbox_path = node, record_key, sandbox_path
        self._store, self._journal = node.environment.store, node.environment.journal
        self.record = self._store.load_record(record_key)
        self._is_finished = False

    def save_record(self) -> None:
        if not self._is_finished:
            self._store.save_record(self._record_key, self.record)

    def mark_logged(self, key: str) -> bool:
        """Return true the first time."""
        is_new = key not in self.record.logged_keys
        self.record.logged_keys.add(key)
        return is_new

    def log_event(self, event: Event, text: str, /, **fields: str | float | None) -> None:
        if claim := self.record.claim:
            job_events.log_job_event(self._journal, claim, event, text, fields)
        else:
            self._journal.log(event, f"The job in {self._sandbox_path} {text}", **fields)

    def log_event_once(
        self, event: Event, text: str, key: str = "", /, **fields: str | float | None
    ) -> None:
        """Events are the same if their `key`s are, or without one, their `text`s."""
        if self.mark_logged(f"{event.public_name.upper()} {key or text}"):
            self.log_event(event, text, **fields)
            self.save_record()

    def log_exception(self, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        text = f"caused an unexpected error: {error!r}"
        self.log_event_once(Event.FAULT, text, type(error).__name__, trace=trace)

    def log_violation(self, violation: Violation, outcome: Outcome) -> None:
        record, key = self.record, violation.resource
        if record.claim and record.exceeded.get(key) != outcome:
            record.exceeded[key] = outcome
            record.peaks[key] = max(record.peaks.get(key, 0), violation.usage)
            self._node.violation_counts[key, outcome] += 1
            job_events.log_violation(self._journal, record.claim, violation, outcome)
            self.save_record()

    def log_closing_record(self) -> None:
        """Also removes the stored record. Nothing saves it again."""
        self._is_finished = True
        self._store.remove_record(self._record_key)
        job_events.log_closing_record(self._journal, self.record, self._node.settings)
