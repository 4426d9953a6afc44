from dataclasses import replace

import click

from slotguard.cli import output
from slotguard.cli.client import fetch_node_status
from slotguard.cli.status_table import build_table, collect_warnings, sort_jobs
from slotguard.resources import SPECS


@click.command("status", epilog="Example: slotguard status --watch")
@click.option("--watch", is_flag=True, help="Show a live view with usage bars, until Ctrl-C.")
@click.option("--pool", is_flag=True, help="Show one row per node, from HTCondor's collector.")
@click.option(
    "--sort",
    "sort_key",
    type=click.Choice(list(SPECS)),
    metavar="RESOURCE",
    help="Put the jobs that use most of RESOURCE first: memory, cpu, remote_read, ...",
)
@output.json_option
def run_status(watch: bool, pool: bool, sort_key: str | None, as_json: bool) -> None:
    """Show each job's usage and limits."""
    if watch and (pool or as_json):
        raise click.UsageError("--watch cannot be combined with --pool or --json")
    if pool and sort_key:
        raise click.UsageError("--sort cannot be combined with --pool")
    if watch:
        from slotguard.cli.live import show_live_status

        return show_live_status(sort_key)
    if pool:
        from slotguard.cli.pool import print_pool_status

        return print_pool_status(as_json)
    status = fetch_node_status()
    jobs = sort_jobs(status, sort_key)
    if as_json:
        return output.print_json(replace(status, jobs=jobs).to_json())
    if jobs:
        header, *rows = build_table(jobs, sort_key)
        output.print_table(header, rows)
    else:
        click.echo("slotguard is running, and the node has no jobs.")
    if lines := collect_warnings(status):
        click.echo("\n" + "\n".join(output.wrap_paragraph(line, "") for line in lines))
    return None
