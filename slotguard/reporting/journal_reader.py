"""Reads slotguard's records back from the journal, one at a time."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from slotguard import SlotguardError
from slotguard.model.events import Event
from slotguard.model.records import ClosingRecord, ViolationRecord


def format_since(since: str) -> str:
    """Return it in systemd's syntax, in which a duration needs a sign."""
    return f"-{since}" if since[0].isdigit() and since[-1].isalpha() else since


def parse_since(since: str | None) -> int:
    """Return the Unix time that journalctl would take `since` for."""
    if not since:
        return 0
    command = ["systemd-analyze", "timestamp", "--", format_since(since)]
    try:
        text = subprocess.run(command, capture_output=True, text=True).stdout
    except FileNotFoundError:
        raise SlotguardError("systemd-analyze is not on PATH") from None
    if not (match := re.search(r"UNIX seconds: @(\d+)", text)):
        raise SlotguardError(f"--since takes a time such as 2h, 7d or 2027-01-31, not {since!a}")
    return int(match[1])


def read_records(
    event: Event, since: str | None, directory: str | None, **fields: str | None
) -> Iterator[Any]:
    """Yield the records of `event` that match `fields`, oldest first.

    Only entries with `_UID=0` are read, because any user can forge the other fields.
    """
    command = ["journalctl", "--quiet", "--all", "--output=cat", "--output-fields=SLOTGUARD_RECORD"]
    if since:
        command.append(f"--since={format_since(since)}")
    command += [f"--directory={directory}"] if directory else []
    command += [f"MESSAGE_ID={event.message_id}", "_UID=0"]
    command += [f"SLOTGUARD_{name.upper()}={value}" for name, value in fields.items() if value]
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
    except FileNotFoundError:
        raise SlotguardError("journalctl is not on PATH") from None
    with process:
        assert process.stdout and process.stderr
        for line in process.stdout:
            with suppress(msgspec.DecodeError):
                yield msgspec.json.decode(line)
        error_output = process.stderr.read().strip()
    if process.returncode:
        raise SlotguardError(f"journalctl: {error_output}")


def read_violations(
    since: str | None, directory: str | None, **fields: str | None
) -> Iterator[ViolationRecord]:
    return read_records(Event.EXCEEDED, since, directory, **fields)


def read_closing_records(
    since: str | None, directory: str | None, **fields: str | None
) -> Iterator[ClosingRecord]:
    return read_records(Event.FINISHED, since, directory, **fields)
