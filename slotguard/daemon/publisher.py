"""Keep the jobs' attributes in the slot ads, and the metrics file, up to date."""

from functools import partial

from slotguard.daemon.job import JobController
from slotguard.daemon.node import Node
from slotguard.daemon.status_service import StatusService, build_job_status
from slotguard.model.events import Event
from slotguard.reporting.slot_attributes import (
    SlotAttributes,
    build_slot_attributes,
    has_significant_change,
)
from slotguard.resources import SPECS

BUSY_TICK_SECONDS = 2.0
# Each ad makes the startd test every slot's last ad against every slot. This bounds that work.
MAX_AD_TESTS_PER_SECOND = 8192
UPDATE_INTERVAL_SECONDS = 15.0


class Publisher:
    def __init__(self, node: Node, status: StatusService) -> None:
        self._node, self._status, self._feed = node, status, node.environment.feed
        self._sent: dict[str, SlotAttributes] = {}  # by slot, least recently sent first
        self._queue: list[str] = []  # the slots to send, the most overdue last
        self._slot_count = 0
        self._next_scan_time = self._next_send_time = 0.0

    def start(self) -> None:
        for task in (self._publish_ads, self._write_metrics):
            self._node.scope.call(task)

    def _publish_ads(self) -> None:
        now = self._node.get_time()
        # Building every job's status is the expensive part, so it is done rarely.
        if not self._queue and now >= self._next_scan_time:
            self._queue = self._find_outdated_slots()
            self._next_scan_time = now + UPDATE_INTERVAL_SECONDS
        # A job that waits for its verification needs the startd's time more.
        if self._queue and now >= self._next_send_time and not self._node.claims.is_querying:
            self._send_slot(self._queue.pop())
            self._next_send_time = now + self._slot_count**2 / MAX_AD_TESTS_PER_SECOND
        delay_seconds = max(BUSY_TICK_SECONDS, 0 if self._queue else self._next_scan_time - now)
        self._node.scope.call_later(delay_seconds, self._publish_ads)

    def resend_slots(self) -> None:
        """A new startd has none of the attributes."""
        self._sent.clear()

    def _find_jobs(self) -> dict[str, JobController]:
        claims = ((job.record.claim, job) for job in self._status.jobs)
        return {claim.slot: job for claim, job in claims if claim and claim.is_verified}

    def _build_attributes(self, job: JobController | None) -> SlotAttributes:
        """Without a job, the attributes clear the slot."""
        status = build_job_status(job, self._node.get_time()) if job else None
        return build_slot_attributes(SPECS, status)

    def _find_outdated_slots(self) -> list[str]:
        jobs = self._find_jobs()
        slots = [*(slot for slot in jobs if slot not in self._sent), *self._sent]
        self._slot_count = len(slots)
        return [
            slot
            for slot in reversed(slots)
            if slot not in self._sent
            or has_significant_change(self._sent[slot], self._build_attributes(jobs.get(slot)))
        ]

    def _send_slot(self, slot: str) -> None:
        """The usage is sampled now: on a full node a slot waits many minutes in the queue."""
        if job := self._find_jobs().get(slot):
            job.resources.sample_usage()
        attributes = self._build_attributes(job)
        job_id = job.record.claim.job_id if job and job.record.claim else None
        if self._feed.send_slot_attributes(slot, attributes, job_id):
            self._sent.pop(slot, None)
            if job:
                self._sent[slot] = attributes

    def _write_metrics(self) -> None:
        node = self._node
        if not (path := node.settings.options.metrics_file):
            self._schedule_metrics(None)
            return
        # Imported only here, as it takes several MiB.
        from slotguard.reporting.metrics import write_metrics

        counts = (node.violation_counts.copy(), node.environment.journal.event_counts.copy())
        status, totals = self._status.build_status(), node.usage_totals.copy()
        write = partial(write_metrics, path, SPECS, status, totals, *counts)

        def try_write() -> str | None:
            try:
                write()
            except OSError as error:
                return f"Cannot write {path}: {error.strerror}"
            return None

        node.scope.run_in_thread(try_write, self._schedule_metrics)

    def _schedule_metrics(self, problem: str | None) -> None:
        if problem and self._node.mark_logged(problem):
            self._node.log(Event.BAD_SETTINGS, problem)
        self._node.scope.call_later(UPDATE_INTERVAL_SECONDS, self._write_metrics)
