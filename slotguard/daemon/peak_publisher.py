"""Keep a job's peaks in its `.update.ad`, which the starter reads before each report."""

import math
from contextlib import suppress

from slotguard.condor import update_ad
from slotguard.daemon.job_view import JobView
from slotguard.model.resources import Amounts, select_requested_sizes
from slotguard.model.units import MIB
from slotguard.reporting.slot_attributes import get_peak_name
from slotguard.resources import SPECS

PUBLISHED_SPECS = select_requested_sizes(SPECS)
# While a job runs, smaller or more frequent changes wait.
MIN_GROWTH_FACTOR, MIN_INTERVAL_SECONDS = 1.02, 2.0
# A peak that has grown by this factor and this amount does not wait, because the write at the job's
# exit can come after the starter's last report.
LARGE_GROWTH_FACTOR, LARGE_GROWTH_BYTES = 1.1, 16 * MIB
# The startd replaces the file at each update of the collector, so it is written again at this
# interval, and at the shorter one before a hold.
REWRITE_INTERVAL_SECONDS, HOLD_REWRITE_INTERVAL_SECONDS = 60.0, 0.5


class PeakPublisher:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._written: Amounts = {}
        self._write_time = job.node.get_time()
        self._is_writing = self._is_write_due = False

    def publish_growth(self, is_near_limit: bool) -> None:
        """The starter reports within milliseconds of the job's exit, also at an OOM kill."""
        job = self._job
        is_urgent = is_near_limit or (job.has_spawned and not job.is_running)
        if self._has_grown(1 if is_urgent and not job.is_running else MIN_GROWTH_FACTOR):
            is_large = job.has_spawned and self._has_grown(LARGE_GROWTH_FACTOR, LARGE_GROWTH_BYTES)
            if is_urgent or is_large:
                self.publish_now()
            elif job.has_spawned:
                job.scope.call_at(self._write_time + MIN_INTERVAL_SECONDS, self.publish_now)
        elif job.node.get_time() > self._write_time + REWRITE_INTERVAL_SECONDS:
            self.publish_now()

    def publish_now(self) -> None:
        job = self._job
        job.scope.cancel(self.publish_now)
        self._is_write_due = self._is_writing
        if not self._is_writing:
            self._written = {key: job.peaks.get(key, 0) for key in PUBLISHED_SPECS}
            self._write_time = job.node.get_time()
            job.scope.run_in_thread(self._write_file, self._finish_writing)
            self._is_writing = True

    def _has_grown(self, factor: float, min_bytes: float = 0) -> bool:
        pairs = ((self._job.peaks.get(k, 0), self._written.get(k, 0)) for k in PUBLISHED_SPECS)
        return any(peak > max(factor * written, written + min_bytes) for peak, written in pairs)

    def _build_attributes(self) -> dict[str, int]:
        return {
            get_peak_name(spec): math.ceil(self._written[key] / spec.scale)
            for key, spec in PUBLISHED_SPECS.items()
        }

    def _write_file(self) -> None:
        with suppress(OSError):  # The sandbox is gone or full.
            path = self._job.sandbox.find_update_ad_path()
            if self._job.is_running:  # Later, a new file could keep the starter from cleaning up.
                update_ad.create_update_ad(path)
            update_ad.write_attributes(path, self._build_attributes())

    def _finish_writing(self, _: None) -> None:
        self._is_writing = False
        if self._is_write_due:
            self.publish_now()
        elif self._job.is_terminating:
            self._job.scope.call_later(HOLD_REWRITE_INTERVAL_SECONDS, self.publish_now)
