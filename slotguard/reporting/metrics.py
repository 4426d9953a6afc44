"""Writes metrics for node_exporter's textfile collector. No label names a job, slot or user."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, write_to_textfile
from prometheus_client.metrics import disable_created_metrics

from slotguard.model.resources import Amounts, Outcome, ResourceSpecs, Unit
from slotguard.model.status import NodeStatus, PublicState

ERROR_EVENTS = ("hold_failed", "startd_silent", "disk_shortage", "fault")


def write_metrics(
    path: str,
    specs: ResourceSpecs,
    status: NodeStatus,
    usage_totals: Amounts,
    violation_counts: Mapping[tuple[str, str], int],
    event_counts: Mapping[str, int],
) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry, jobs = CollectorRegistry(), status.jobs

    def create_gauge(name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"slotguard_{name}", description, labels, registry=registry)

    def create_counter(name: str, description: str, *labels: str) -> Counter:
        return Counter(f"slotguard_{name}", description, labels, registry=registry)

    create_gauge("info", "The daemon's version.", "version").labels(status.version).set(1)
    create_gauge(
        "heartbeat_timestamp_seconds", "Time of the last metrics update."
    ).set_to_current_time()
    create_gauge("settings_valid", "0 if the settings were rejected.").set(
        not status.settings_problem
    )
    not_enforced_gauge = create_gauge(
        "jobs_not_enforced", "Jobs with a limit that cannot be enforced."
    )
    not_enforced_gauge.set(sum(bool(job.not_enforced) for job in jobs))
    state_gauge = create_gauge("jobs", "Jobs on the node.", "state")
    for state in PublicState:
        state_gauge.labels(state).set(sum(job.state == state for job in jobs))
    create_gauge("healthy", "0 if a violating job would not be held.").set(not status.health_errors)
    for name, description, field in (
        ("requested", "Sum of the requests of all jobs.", "requested"),
        ("limit", "Sum of the limits of all jobs.", "limits"),
        ("usage", "Sum of the usage of all jobs.", "usage"),
    ):
        byte_gauge = create_gauge(f"{name}_bytes", description, "resource")
        core_gauge = create_gauge(f"{name}_cores", description)
        for key, spec in specs.items():
            total = sum(getattr(job, field).get(key, 0) for job in jobs)
            if spec.unit is Unit.CORES:
                core_gauge.set(total)
            elif spec.unit is Unit.BYTES and not spec.is_cumulative:
                byte_gauge.labels(key).set(total)
    rate_gauge = create_gauge("io_bytes_per_second", "I/O on the sandboxes' disks.", "resource")
    for key in (key for key, spec in specs.items() if spec.unit is Unit.BYTES_PER_SECOND):
        rate_gauge.labels(key).set(sum(job.usage.get(key, 0) for job in jobs))
    total_counters = {
        unit: create_counter(f"used_{unit.name.lower()}", "Usage of all jobs so far.", "resource")
        for unit in (Unit.BYTES, Unit.SECONDS)
    }
    for key, total in usage_totals.items():
        total_counters[specs[key].unit].labels(key).inc(total)
    # Initialize every series, or Prometheus would miss its first increase.
    violation_counter = create_counter(
        "violations", "Limit violations, by resource and action.", "resource", "action"
    )
    for resource in (key for key, spec in specs.items() if spec.subcode):
        for outcome in Outcome:
            violation_counter.labels(resource, outcome).inc(
                violation_counts.get((resource, outcome), 0)
            )
    error_counter = create_counter(
        "troubles", "Journal events that require an administrator's attention.", "event"
    )
    for event in ERROR_EVENTS:
        error_counter.labels(event).inc(event_counts.get(event, 0))
    write_to_textfile(path, registry)
