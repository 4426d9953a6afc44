"""Logs events: to the journal under systemd, else to standard error."""

import os
import queue
import socket
import sys
import threading
from collections import Counter
from typing import NamedTuple

from slotguard.model.events import Event

# A stalled journal must neither block the daemon nor exhaust its memory.
MAX_QUEUED_ENTRIES = 10_000
FLUSH_TIMEOUT_SECONDS = 1
SOCKET_PATH = "/run/systemd/journal/socket"


def is_stderr_journal() -> bool:
    stderr = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"


def build_entry(event: Event, message: str, **fields: str | float | None) -> dict[str, str]:
    entry = {
        "MESSAGE": message.encode(errors="backslashreplace").decode(),
        "MESSAGE_ID": event.message_id,
        "PRIORITY": str(event.priority),
        "SYSLOG_IDENTIFIER": "slotguard",
        "SLOTGUARD_EVENT": event.public_name,
    }
    for name, value in fields.items():
        if value is not None:
            text = f"{value:.3f}".rstrip("0").rstrip(".") if isinstance(value, float) else value
            entry[f"SLOTGUARD_{name.upper()}"] = str(text)
    return entry


def send_entry(fields: dict[str, str]) -> None:
    """Each value has a length prefix, so that no text in it can start another field.

    systemd-python has no wheel, so using it would need a compiler on each node.
    """
    values = ((name.encode(), text.encode(errors="replace")) for name, text in fields.items())
    parts = (b"%s\n%s%s\n" % (name, len(v).to_bytes(8, "little"), v) for name, v in values)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
        connection.sendto(b"".join(parts), SOCKET_PATH)


class QueuedEntry(NamedTuple):
    fields: dict[str, str]
    reported_drop_count: int = 0  # Nonzero only for the `fault` entry that reports drops.


class Journal:
    """Writes entries from a background thread.

    `dropped_count` is the total number of entries passed to `log` that were lost to a full queue
    or a failed write. A `fault` entry reports the number lost since the previous report.
    """

    def __init__(self) -> None:
        self.event_counts: Counter[str] = Counter()
        self.dropped_count = 0
        self._reported_drop_count = 0  # Used only by the writer thread.
        self._lock = threading.Lock()  # Protects the public counters and the queue's size limit.
        self._write_entry = send_entry if is_stderr_journal() else self._print_entry
        self._queue: queue.Queue[QueuedEntry] = queue.Queue()
        threading.Thread(target=self._run_writer, name="journal", daemon=True).start()

    def log(self, event: Event, message: str, **fields: str | float | None) -> None:
        """Queue an entry, from any thread. In `fields`, `job="12.0"` becomes SLOTGUARD_JOB."""
        entry = build_entry(event, message, **fields)
        with self._lock:
            self.event_counts[event.public_name] += 1
            if self._queue.qsize() < MAX_QUEUED_ENTRIES:
                self._queue.put(QueuedEntry(entry))
            else:
                self.dropped_count += 1

    def flush(self) -> None:
        with self._queue.all_tasks_done:
            self._queue.all_tasks_done.wait_for(
                lambda: not self._queue.unfinished_tasks, FLUSH_TIMEOUT_SECONDS
            )

    @staticmethod
    def _print_entry(fields: dict[str, str]) -> None:
        print(fields["MESSAGE"], file=sys.stderr, flush=True)

    def _queue_drop_report(self) -> bool:
        """Queue a `fault` entry if there are unreported drops, and return whether it did.

        The entry takes the position that the writer freed last. If `log` has refilled that
        position, the queue exceeds `MAX_QUEUED_ENTRIES` by one.
        """
        with self._lock:
            if unreported_count := self.dropped_count - self._reported_drop_count:
                message = f"dropped {unreported_count} journal entries: queue full or write failed"
                self.event_counts[Event.FAULT.public_name] += 1
                self._queue.put(QueuedEntry(build_entry(Event.FAULT, message), unreported_count))
        return unreported_count > 0

    def _run_writer(self) -> None:
        # At most one drop report is queued, so a sustained overload does not multiply entries.
        is_report_queued = False
        while True:
            entry, reported_count = self._queue.get()
            if reported_count:
                is_report_queued = False
            try:
                self._write_entry(entry)
            except BaseException:
                if reported_count:
                    # Retry after the next entry: an immediate retry could loop indefinitely.
                    self._queue.task_done()
                    continue
                with self._lock:
                    self.dropped_count += 1
            self._reported_drop_count += reported_count
            is_report_queued = is_report_queued or self._queue_drop_report()
            self._queue.task_done()
