"""The rows and warnings shared by `status` and `status --watch`."""

import math
import shutil
from collections import defaultdict
from functools import partial

import click

from slotguard.cli import output
from slotguard.model.status import JobStatus, NodeStatus

HEADER = (
    *("JOB", "OWNER", "SLOT", "STATE", "MEMORY", "SWAP", "DISK"),
    *("CORES", "READ/s", "WRITE/s", "REMOTE", "TIME"),
)
RESOURCE_COLUMNS = ("memory", "swap", "disk", "cpu", "io_read", "io_write")
# A table that is too wide loses these, in this order. Each is given with a part of its sort keys.
OPTIONAL_COLUMNS = {"SWAP": "swap", "READ/s": "io_read", "WRITE/s": "io_write", "REMOTE": "remote"}
MAX_LISTED_JOBS = 6


def sort_jobs(status: NodeStatus, resource: str | None = None) -> list[JobStatus]:
    """Sort by slot, or by the usage of `resource`, largest first."""
    jobs = sorted(status.jobs, key=lambda job: output.build_natural_sort_key(job.slot))
    return sorted(jobs, key=lambda job: -job.usage.get(resource, 0)) if resource else jobs


def compute_usage_ratio(job: JobStatus, key: str) -> float:
    return job.usage.get(key, 0) / (job.limits.get(key, math.inf) or 1)


def select_time_resource(job: JobStatus) -> str:
    """Return `wall_time` or `cpu_time`, whichever has the higher usage/limit ratio in `job`."""
    return max(("wall_time", "cpu_time"), key=partial(compute_usage_ratio, job))


def format_row(job: JobStatus) -> list[str]:
    cells = [job.job or "?", output.truncate_text(job.owner or "?", 10)]
    cells += [job.slot.partition("@")[0].removeprefix("slot"), job.state]

    def format_cell(key: str) -> str:
        return output.format_usage_and_limit(key, job.usage.get(key), job.limits.get(key))

    remote = "+".join(map(format_cell, ("remote_read", "remote_write")))
    return [
        *cells,
        *map(format_cell, RESOURCE_COLUMNS),
        remote,
        format_cell(select_time_resource(job)),
    ]


def build_table(jobs: list[JobStatus], sort_key: str | None) -> list[list[str]]:
    """Return the header and the rows."""
    columns = dict(zip(HEADER, zip(HEADER, *map(format_row, jobs), strict=True), strict=True))
    widths = {name: 1 + max(map(len, map(click.unstyle, cells))) for name, cells in columns.items()}
    max_width = max(output.MAX_LINE_CHARS, shutil.get_terminal_size().columns)
    for name, key in OPTIONAL_COLUMNS.items():
        if sum(map(widths.__getitem__, columns)) > max_width + 1 and key not in (sort_key or ""):
            del columns[name]
    return [list(row) for row in zip(*columns.values(), strict=True)]


def collect_warnings(status: NodeStatus) -> list[str]:
    """Return one line per unenforced limit or violation in `status`, grouping jobs by cause."""
    jobs_by_cause = defaultdict(list)
    for job in sort_jobs(status):
        log_only = [f"only logged: {', '.join(job.only_logged)}"] * bool(job.only_logged)
        violations = [
            f"exceeded its {key} limit ({action})" for key, action in job.exceeded.items()
        ]
        for cause in (*job.not_enforced, *log_only, *violations):
            jobs_by_cause[cause].append(job.job or job.slot)
    problem = status.settings_problem
    lines = [f"Unhealthy: {finding.problem}" for finding in status.health_errors]
    lines += [f"The last valid settings remain in effect. {problem}"] * bool(problem)
    return lines + [
        f"{', '.join(jobs) if len(jobs) <= MAX_LISTED_JOBS else f'{len(jobs)} jobs'}: {cause}"
        for cause, jobs in jobs_by_cause.items()
    ]
