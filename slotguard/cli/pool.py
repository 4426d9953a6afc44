"""`slotguard status --pool`."""

from dataclasses import asdict

import click

from slotguard.cli import output
from slotguard.condor.tools import run_command
from slotguard.model.resources import Amounts, select_requested_sizes
from slotguard.model.status import PoolNodeStatus
from slotguard.reporting.slot_attributes import get_attribute_names
from slotguard.resources import SPECS

PUBLISHED_SPECS = select_requested_sizes(SPECS)
# A node has the last of these that a slot has. A slot's ad can be older than the daemon's start.
HEALTH_ORDER = ("absent", "stale", "ok", "unhealthy")
QUERY_EXPRESSIONS = [
    "Machine",
    "SlotguardVersion",
    'SlotguardVersion =?= undefined ? "absent" : SlotguardHealthy =?= true ? "ok"'
    ' : SlotguardHealthyUntil =?= 0 ? "unhealthy" : "stale"',
    "JobId =!= undefined",
    # Compare job IDs, because a slot briefly retains the attributes of its previous job.
    *(
        f"ifThenElse(SlotguardJobId =?= JobId, {name} ?: 0, 0)"
        for spec in PUBLISHED_SPECS.values()
        for name in reversed(get_attribute_names(spec))
    ),
]


def query_nodes() -> list[PoolNodeStatus]:
    nodes: dict[str, PoolNodeStatus] = {}
    for line in run_command("condor_status", "-af:t", *QUERY_EXPRESSIONS).splitlines():
        name, version, health, has_job, *amounts = line.split("\t")
        if name not in nodes:
            zeros: Amounts = dict.fromkeys(PUBLISHED_SPECS, 0)
            nodes[name] = PoolNodeStatus(name, "absent", None, 0, zeros, zeros.copy())
        node = nodes[name]
        if health != "absent":
            node.version = version
            node.health = max(node.health, health, key=HEALTH_ORDER.index)
        node.jobs += has_job == "true"
        values = (int(text) if text.isdigit() else 0 for text in amounts)
        for key, spec in PUBLISHED_SPECS.items():
            node.usage[key] += next(values) * spec.scale
            node.limits[key] += next(values) * spec.scale
    return sorted(nodes.values(), key=lambda node: output.build_natural_sort_key(node.node))


def print_pool_status(as_json: bool) -> None:
    nodes = query_nodes()
    if as_json:
        return output.print_json({"nodes": [asdict(node) for node in nodes]})
    if not nodes:
        return click.echo("The collector returned no execute nodes.")
    rows = [
        [
            output.truncate_text(output.escape_control_characters(node.node), 45),
            output.style_text(node.health, "green" if node.health == "ok" else "red"),
            output.escape_control_characters(node.version or "-"),
            str(node.jobs),
            *(
                output.format_usage_and_limit(key, node.usage[key], node.limits[key] or None)
                for key in PUBLISHED_SPECS
            ),
        ]
        for node in nodes
    ]
    header = ("NODE", "HEALTH", "VERSION", "JOBS", *map(str.upper, PUBLISHED_SPECS))
    return output.print_table(header, rows)
