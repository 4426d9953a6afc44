import json
import sys
import time

import click

from slotguard.cli import output
from slotguard.cli.journal_options import add_journal_options, check_journal_access
from slotguard.model.records import ViolationRecord
from slotguard.reporting.journal_reader import read_violations
from slotguard.resources import SPECS

# Column widths are fixed, so that rows can be printed as they are read.
ROW_FORMAT = "{:<16}  {:<12} {:<14} {:<10} {:<10} {:>10} {:>10}  {}\n"
HEADER = ROW_FORMAT.format("TIME", "JOB", "OWNER", "SLOT", "RESOURCE", "LIMIT", "USAGE", "ACTION")


def format_row(record: ViolationRecord) -> str:
    resource = record["resource"]
    return ROW_FORMAT.format(
        time.strftime("%Y-%m-%d %H:%M", time.localtime(record["time"])),
        record["job"],
        output.truncate_text(record["owner"], 14),
        record["slot"].partition("@")[0],
        resource,
        output.format_value(resource, record["limit"]),
        output.format_value(resource, record["usage"]),
        record["action"],
    )


@click.command("history", epilog="Example: slotguard history --owner alice --since 7d")
@click.argument("selector", metavar="[JOB|SLOT]", required=False)
@click.option("--resource", type=click.Choice([key for key in SPECS if SPECS[key].subcode]))
@add_journal_options
def run_history(
    selector: str | None,
    resource: str | None,
    owner: str | None,
    since: str | None,
    directory: str | None,
    as_json: bool,
) -> None:
    """List violations from the journal. With a job, cluster or slot, also print the reasons."""
    check_journal_access(directory)
    row_count = 0
    for record in read_violations(since, directory, owner=owner, resource=resource):
        job, slot = record["job"], record["slot"]
        if selector and selector not in (job, job.partition(".")[0], slot, slot.partition("@")[0]):
            continue
        if as_json:
            sys.stdout.write((",\n" if row_count else '{"violations": [\n') + json.dumps(record))
        else:
            if not row_count:
                click.echo(output.style_text(HEADER.rstrip(), bold=True))
            sys.stdout.write(format_row(record))
            if selector:
                print(output.wrap_paragraph(record["reason"]))
        row_count += 1
    if as_json:
        print("\n]}" if row_count else '{"violations": []}')
    elif not row_count:
        print("No violations found in the journal.")
