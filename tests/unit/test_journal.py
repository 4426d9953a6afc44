import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from slotguard.model.events import Event
from slotguard.reporting.journal import Journal

TIMEOUT_SECONDS = 10


@pytest.fixture
def journal(monkeypatch):
    monkeypatch.delenv("JOURNAL_STREAM", raising=False)
    monkeypatch.setattr("slotguard.reporting.journal.MAX_QUEUED_ENTRIES", 3)
    return Journal()


def list_events(entries):
    return [entry["SLOTGUARD_EVENT"] for entry in entries]


def test_queue_overflow_is_counted_and_reported_once(journal):
    entries, write_started, write_allowed = [], threading.Event(), threading.Event()

    def write_entry(entry):
        write_started.set()
        write_allowed.wait(TIMEOUT_SECONDS)
        entries.append(entry)

    journal._write_entry = write_entry
    journal.log(Event.STARTED, "blocks the writer")
    assert write_started.wait(TIMEOUT_SECONDS)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: journal.log(Event.CONFINED, "message"), range(103)))
    write_allowed.set()
    journal.flush()
    assert list_events(entries) == ["started", *["confined"] * 3, "fault"]
    assert "dropped 100 " in entries[-1]["MESSAGE"]
    assert (journal.dropped_count, journal.event_counts["fault"]) == (100, 1)


@pytest.mark.parametrize("error_type", [OSError, ValueError, SystemExit])
def test_failed_write_is_reported_and_writer_continues(journal, error_type):
    entries = []

    def write_entry(entry):
        if entry["MESSAGE"] == "invalid":
            raise error_type
        entries.append(entry)

    journal._write_entry = write_entry
    for message in ("invalid", "valid", "invalid"):
        journal.log(Event.STARTED, message)
        journal.flush()
    assert list_events(entries) == ["fault", "started", "fault"]
    assert "dropped 1 " in entries[-1]["MESSAGE"]
    assert journal.dropped_count == 2


def test_failed_fault_entry_is_retried_only_after_next_entry(journal):
    attempts, entries = [], []

    def fail_write(entry):
        attempts.append(entry)
        raise OSError

    journal._write_entry = fail_write
    for _ in range(2):
        journal.log(Event.STARTED, "message")
        journal.flush()
    assert list_events(attempts) == ["started", "fault"] * 2
    assert journal.event_counts["fault"] == 2
    journal._write_entry = entries.append
    journal.log(Event.STARTED, "message")
    journal.flush()
    assert list_events(entries) == ["started", "fault"]
    assert "dropped 2 " in entries[-1]["MESSAGE"]
    assert journal.dropped_count == 2
