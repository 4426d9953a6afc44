"""Options and the journal access check shared by `history` and `report`."""

import os
from collections.abc import Callable
from glob import glob

import click

from slotguard import SlotguardError
from slotguard.cli.output import json_option

JOURNAL_DIRECTORIES = ("/var/log/journal", "/run/log/journal")


def add_journal_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        click.option(
            "--directory",
            type=click.Path(exists=True, file_okay=False),
            help="Read the journal files in this directory, such as those of several nodes.",
        ),
        click.option(
            "--since", metavar="WHEN", help="Start time: 2h, 7d, yesterday or 2027-01-31."
        ),
        click.option("--owner", help="Only this user's jobs."),
    ):
        command = option(command)
    return command


def check_journal_access(directory: str | None) -> None:
    """Raise if `directory` is unset and the system journal is unreadable.

    journalctl would return no entries, which is indistinguishable from no violations.
    """
    journal_paths = [
        path for root in JOURNAL_DIRECTORIES for path in glob(f"{root}/*/system.journal")
    ]
    if (
        not directory
        and journal_paths
        and not any(os.access(path, os.R_OK) for path in journal_paths)
    ):
        raise SlotguardError("only root and the group systemd-journal can read the journal")
