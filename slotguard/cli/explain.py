from dataclasses import asdict
from typing import BinaryIO

import click

from slotguard import SlotguardError
from slotguard.cli import output
from slotguard.cli.client import send_request
from slotguard.model.resources import Amounts, format_amounts
from slotguard.model.status import JobExplanation, LimitExplanation, PolicyExplanation
from slotguard.model.units import format_bytes
from slotguard.resources import SPECS

EXAMPLES = """\b
Examples:
  slotguard explain 12.0
  slotguard explain --machine-ad slot.ad --job-ad job.ad \\
      --set 'SLOTGUARD_DISK_LIMIT_KB = 1.2 * RequestDisk'
"""


def print_limit(key: str, limit: LimitExplanation, usage: float | None) -> None:
    summary = output.format_value(key, limit.limit) if limit.limit is not None else "no limit"
    summary += f", uses {output.format_value(key, usage)}" if usage is not None else ""
    qualifiers = ["may burst"] * limit.may_burst + [f"action {limit.action}"]
    click.echo(f"\n{output.style_text(key, bold=True)}: {summary} ({', '.join(qualifiers)})")
    lines = [f"{limit.setting} = {limit.expression}  [{limit.origin}]"]
    if references := [f"{name} = {value}" for name, value in limit.reads.items()]:
        lines.append(f"read {', '.join(references)}")
    if limit.unresolved:
        lines.append(f"in neither ad, so undefined: {', '.join(limit.unresolved)}")
    lines += [f"problem: {limit.problem}"] * bool(limit.problem)
    click.echo("\n".join(map(output.wrap_paragraph, lines)))


def print_policy(policy: dict[str, LimitExplanation], notes: list[str], usage: Amounts) -> None:
    for note in notes:
        click.echo(output.wrap_paragraph(note))
    unlimited_keys = []
    for key, limit in policy.items():
        if limit.limit is None and limit.origin == "default" and not limit.problem:
            unlimited_keys.append(key)
        else:
            print_limit(key, limit, usage.get(key))
    if unlimited_keys:
        click.echo("\n" + output.wrap_paragraph(f"No limit on: {', '.join(unlimited_keys)}", ""))


def print_largest(kind: str, entries: list[tuple[str, int]]) -> None:
    if entries:
        click.echo(output.style_text(f"\nLargest {kind}", bold=True))
    for label, size in entries:
        click.echo(f"  {format_bytes(size):>10}  {label[-86:]}")


def print_job(job: JobExplanation) -> None:
    title = f"Job {job.job or '?'} of {job.owner or '?'} in {job.slot}: {job.state}"
    click.echo(f"{output.style_text(title, bold=True)}\n  {job.sandbox}")
    print_policy(job.policy, [*filter(None, [job.reason]), *job.not_enforced], job.usage)
    if measured := {key: n for key, n in job.usage.items() if not SPECS[key].setting}:
        click.echo(f"Only measured: {format_amounts(SPECS, measured)}")
    print_largest("files", [(file.path or "(deleted)", file.bytes) for file in job.largest_files])
    print_largest("processes", [(entry.name, entry.bytes) for entry in job.largest_processes])
    if job.sub_cgroups:
        click.echo(output.style_text("\nSub-cgroups", bold=True))
    for entry in job.sub_cgroups:
        click.echo(output.wrap_paragraph(f"{entry.path}: {format_amounts(SPECS, entry.usage)}"))


def explain_offline(
    machine_ad: BinaryIO, job_ad: BinaryIO, overrides: list[str]
) -> PolicyExplanation:
    from slotguard.condor.ads import read_ad
    from slotguard.condor.config import Config
    from slotguard.policy.expressions import Ads
    from slotguard.policy.job_policy import JobPolicy
    from slotguard.policy.settings import parse_settings

    config = Config.read() if Config.is_installed() else Config({})
    config = config.copy_with_settings(overrides, "--set")
    ads = Ads(read_ad(machine_ad), read_ad(job_ad))
    policy = JobPolicy(parse_settings(config.definitions, SPECS), ads)
    return PolicyExplanation(policy.explain_limits(config.origins), policy.problems)


@click.command("explain", epilog=EXAMPLES)
@click.argument("selector", metavar="[JOB|SLOT]", required=False)
@click.option(
    "--machine-ad", type=click.File("rb"), help="A slot's ad, from condor_status -long or -json."
)
@click.option("--job-ad", type=click.File("rb"), help="A job's ad, from condor_q -long or -json.")
@click.option(
    "--set", "overrides", multiple=True, metavar="'NAME = VALUE'", help="Override a setting."
)
@output.json_option
def run_explain(
    selector: str | None,
    machine_ad: BinaryIO | None,
    job_ad: BinaryIO | None,
    overrides: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show a job's limits, their origins and its usage.

    Inside a job or its ssh session, it needs no JOB and no root, and shows that job.
    With --machine-ad and --job-ad instead of JOB or SLOT, it needs neither root nor the daemon.
    """
    jobs: list[PolicyExplanation | JobExplanation]
    if machine_ad and job_ad and not selector:
        jobs = [explain_offline(machine_ad, job_ad, list(overrides))]
    elif not (machine_ad or job_ad or overrides):
        jobs = [*map(JobExplanation.from_json, send_request("explain", selector or "")["jobs"])]
        if not jobs:
            raise SlotguardError(
                f"no job on this node matches {selector}; try: slotguard history {selector}"
            )
    else:
        raise click.UsageError("specify either JOB or SLOT, or both --machine-ad and --job-ad")
    if as_json:
        return output.print_json({"jobs": [asdict(job) for job in jobs]})
    for index, job in enumerate(jobs):
        click.echo("\n" * bool(index), nl=False)
        if isinstance(job, JobExplanation):
            print_job(job)
        else:
            print_policy(job.policy, job.not_enforced, {})
    return None
