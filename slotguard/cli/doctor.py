import os
from collections.abc import Callable
from itertools import chain

import click

from slotguard import SlotguardError, health
from slotguard.cli import output
from slotguard.cli.client import fetch_node_status
from slotguard.condor import startd
from slotguard.condor.config import Config
from slotguard.doctor import node, policy
from slotguard.linux import cgroup
from slotguard.model.status import Finding

CHECK_NAMES = (
    *("cgroups", "pressure", "io-device", "service", "settings", "metrics", "drop-in"),
    *("hold-route", "memory-policy", "site-holds", "slot-disk", "overcommit", "tmp", "orphans"),
)


def get_result_or_error[T](query: Callable[[], T]) -> T | str:
    """Return the result of `query`, or the message of the `SlotguardError` that it raises."""
    try:
        return query()
    except SlotguardError as error:
        return str(error)


def run_checks() -> list[Finding]:
    config = Config.read()
    status = get_result_or_error(fetch_node_status)
    slots_or_error = get_result_or_error(lambda: list(startd.query_slots(config)))
    slots = [] if isinstance(slots_or_error, str) else slots_or_error
    expects_health = not isinstance(status, str) and not status.health_errors
    findings = chain(
        health.check_cgroups(cgroup.ROOT),
        health.check_drop_in(config),
        node.check_pressure(),
        node.check_io_device(config),
        node.check_service(status),
        node.check_metrics(config),
        node.check_hold_route(config, slots_or_error, expects_health),
        node.check_overcommit(config, slots),
        node.check_orphans(config),
        policy.check_settings(config, status),
        policy.check_memory_policy(config),
        policy.check_site_holds(config),
        policy.check_slot_disk(config, [slot.ads for slot in slots]),
        policy.check_tmp(config),
    )
    return sorted(dict.fromkeys(findings), key=lambda finding: CHECK_NAMES.index(finding.check))


def print_findings(findings: list[Finding]) -> None:
    for name in CHECK_NAMES:
        selected = [finding for finding in findings if finding.check == name]
        if not selected:
            click.echo(f"{output.style_text('ok     ', 'green')}  {name}")
        for _, level, problem, fix, _ in selected:
            label = output.style_text(f"{level:7}", "red" if level == "error" else "yellow")
            click.echo(f"{label}  {name}")
            for text in (problem, f"Fix: {fix}"):
                click.echo(output.wrap_paragraph(text, " " * 9))


@click.command("doctor", epilog="Example: slotguard doctor --fail-on error")
@click.option(
    "--fail-on",
    type=click.Choice(["warning", "error"]),
    default="warning",
    show_default=True,
    help="The lowest level of finding at which to exit 1.",
)
@output.json_option
def run_doctor(fail_on: str, as_json: bool) -> None:
    """Check this node, and print a fix for each finding."""
    if os.geteuid():
        raise SlotguardError("doctor must run as root")
    findings = run_checks()
    if as_json:
        output.print_json({"checks": CHECK_NAMES, "findings": [f._asdict() for f in findings]})
    else:
        print_findings(findings)
    raise SystemExit(any(finding.level in ("error", fail_on) for finding in findings))
