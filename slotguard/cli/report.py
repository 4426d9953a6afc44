from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from slotguard.cli import output
from slotguard.cli.journal_options import add_journal_options, check_journal_access
from slotguard.model.records import ClosingRecord
from slotguard.model.status import ReportRow, UsageSummary
from slotguard.reporting.journal_reader import parse_since, read_closing_records
from slotguard.reporting.summary import GROUPINGS, summarize_records
from slotguard.resources import SPECS

if TYPE_CHECKING:
    from slotguard.policy.replay import PolicyReplay

EXAMPLES = """\b
Examples:
  slotguard report --since 7d --by group
  slotguard report --pool --set 'SLOTGUARD_DISK_LIMIT_KB = 1.2 * RequestDisk'
"""
USAGE_HEADER = ("USED", "FITS 95%", "UNUSED")
HEADER = ("RUNS", "CPU", "MEMORY", *USAGE_HEADER, "DISK", *USAGE_HEADER, "STOPPED", "WOULD")
LOWER_BOUND_NOTE = "A + marks a lower bound: some of those runs were stopped at a limit."


def format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}"


def format_usage(key: str, usage: UsageSummary) -> list[str]:
    requested, used, fits_95 = (
        output.format_compact(key, value) for value in (usage.requested, usage.used, usage.fits_95)
    )
    return [requested, used, fits_95 + "+" * usage.is_lower_bound, format_ratio(usage.unused_ratio)]


def format_row(row: ReportRow) -> list[str]:
    return [
        output.truncate_text(row.name, 16),
        str(row.jobs),
        format_ratio(row.cpu_efficiency),
        *(cell for key, usage in row.resources.items() for cell in format_usage(key, usage)),
        str(row.stopped),
        str(row.would_stop),
    ]


def format_conclusion(rows: list[ReportRow], is_replay: bool) -> str:
    run_count, stopped_count = sum(row.jobs for row in rows), sum(row.stopped for row in rows)
    counts = sum((Counter(row.would_stop_by_resource) for row in rows), Counter[str]())
    would_stop_count = sum(row.would_stop for row in rows)
    proportion = f"{would_stop_count} of {run_count} runs ({would_stop_count / run_count:.1%})"
    if counts:
        proportion += ": " + ", ".join(f"{count} for {key}" for key, count in counts.most_common())
    if is_replay:
        return f"These settings would have stopped {proportion}."
    sentences = [f"{stopped_count} of {run_count} runs were stopped."] if stopped_count else []
    if would_stop_count:
        sentences.append(f"Enforcing the limits that were only logged would stop {proportion}.")
    return " ".join(sentences) or f"None of {run_count} runs exceeded a limit."


def build_replay(overrides: list[str]) -> "PolicyReplay":
    from slotguard.condor.config import Config
    from slotguard.policy.replay import PolicyReplay
    from slotguard.policy.settings import parse_settings

    definitions = Config({}).copy_with_settings(overrides, "--set").definitions
    return PolicyReplay(parse_settings(definitions, SPECS), definitions)


@click.command("report", epilog=EXAMPLES)
@click.option("--by", "grouping", type=click.Choice(list(GROUPINGS)), default="owner")
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="'NAME = VALUE'",
    help="Count in WOULD the runs that this setting would have stopped.",
)
@click.option("--pool", is_flag=True, help="Read the schedds' job history, and not the journal.")
@add_journal_options
def run_report(
    grouping: str,
    overrides: tuple[str, ...],
    pool: bool,
    owner: str | None,
    since: str | None,
    directory: str | None,
    as_json: bool,
) -> None:
    """Compare resource requests with usage, for each owner, accounting group or batch.

    MEMORY and DISK are the median requests, and USED the median peaks. CPU is the share of the
    requested cores that was used. STOPPED counts holds and evictions, and WOULD the runs that
    exceeded a limit whose action is "log".
    """
    replay = build_replay(list(overrides)) if overrides else None
    silent_schedds: dict[str, str] = {}
    records: Iterable[ClosingRecord]
    if pool and directory:
        raise click.UsageError("--pool cannot be combined with --directory")
    if pool:
        from slotguard.condor.pool_history import PoolHistory

        names = [*filter(None, (g.attribute for g in GROUPINGS.values()))]
        history = PoolHistory(parse_since(since), owner, names + (replay.names if replay else []))
        records, silent_schedds = history.read_records(), history.problems
    else:
        check_journal_access(directory)
        records = read_closing_records(since, directory, owner=owner)
    rows = summarize_records(records, SPECS, grouping, replay.find_violations if replay else None)
    missing_names = replay.list_missing_attributes() if replay and rows else []
    if as_json:
        return output.print_json(
            {
                GROUPINGS[grouping].plural: [row.to_json(grouping) for row in rows],
                "silent_schedds": silent_schedds,
                "unresolved": missing_names,
            }
        )
    notes = [f"The schedd {name} is left out: {cause}" for name, cause in silent_schedds.items()]
    notes += [f"No record has {name}, so it was undefined." for name in missing_names]
    if any(usage.is_lower_bound for row in rows for usage in row.resources.values()):
        notes.append(LOWER_BOUND_NOTE)
    if rows:
        output.print_table((grouping.upper(), *HEADER), [format_row(row) for row in rows])
        notes = ["", *notes, format_conclusion(rows, bool(replay))]
    else:
        notes.append(f"No finished jobs found in the {'history' if pool else 'journal'}.")
    return click.echo("\n".join(output.wrap_paragraph(note, "") for note in notes))
