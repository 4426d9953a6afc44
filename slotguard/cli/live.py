"""`slotguard status --watch`."""

import time
from contextlib import suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slotguard import SlotguardError
from slotguard.cli import output
from slotguard.cli.client import fetch_node_status
from slotguard.cli.status_table import (
    HEADER,
    collect_warnings,
    compute_usage_ratio,
    format_row,
    select_time_resource,
    sort_jobs,
)

BAR_WIDTH_CHARS = 8


def render_status(height: int, sort_key: str | None = None) -> RenderableType:
    try:
        status = fetch_node_status()
    except SlotguardError as error:
        return Text(str(error))
    lines = [Text(output.escape_control_characters(line)) for line in collect_warnings(status)]
    jobs, max_rows = sort_jobs(status, sort_key), max(1, height - len(lines) - 3)
    if len(jobs) > max_rows and sort_key:
        lines.append(Text(f"Showing the {max_rows} of {len(jobs)} jobs that use most {sort_key}."))
    elif len(jobs) > max_rows:
        lines.append(
            Text(f"Showing the {max_rows} of {len(jobs)} jobs with the highest usage/limit ratio.")
        )
        jobs.sort(
            key=lambda job: (
                -max(
                    compute_usage_ratio(job, key)
                    for key in ("memory", "disk", select_time_resource(job))
                )
            )
        )
    columns = (*HEADER[:4], "MEMORY", "", "DISK", "", "TIME", "")
    table = Table(*columns, box=None, padding=(0, 1, 0, 0))
    for job in jobs[:max_rows]:
        row: list[RenderableType] = [Text(cell) for cell in format_row(job)[:4]]
        for key in ("memory", "disk", select_time_resource(job)):
            usage_ratio = compute_usage_ratio(job, key)
            color = "green" if usage_ratio < 0.9 else "yellow" if usage_ratio <= 1 else "red"
            bar = ProgressBar(
                1, usage_ratio, BAR_WIDTH_CHARS, complete_style=color, finished_style=color
            )
            text = output.format_usage_and_limit(key, job.usage.get(key), job.limits.get(key))
            row += [Text.from_ansi(text), bar if key in job.limits else ""]
        table.add_row(*row)
    return Group(table, *lines)


def show_live_status(sort_key: str | None) -> None:
    console = Console()
    if not console.is_terminal:
        raise SlotguardError("--watch requires standard output to be a terminal")
    with (
        suppress(KeyboardInterrupt),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(render_status(console.height, sort_key), refresh=True)
            time.sleep(1)
