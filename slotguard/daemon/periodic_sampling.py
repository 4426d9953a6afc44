"""Sample a running job's usage for its peaks and its status. No limit depends on these samples."""

import math
import os
from collections.abc import Callable

from slotguard.daemon.job_view import JobView
from slotguard.daemon.payload import Payload
from slotguard.model.resources import Amounts

# The interval doubles. A larger node has more jobs, and sampling all of them should cost the same.
MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 1.0, max(20, (os.cpu_count() or 1) / 4)
# At the longest interval, samples are taken at multiples of this, so that many share a wake-up.
ALIGNMENT_SECONDS = 10.0
# The record is saved when a peak has grown by this factor, but not in a job's first seconds.
SAVED_GROWTH_FACTOR, MIN_SAVED_INTERVAL_SECONDS = 1.05, 4.0
# Rates are zero in the first sample after the job has stopped running. Later ones are skipped.
MAX_IDLE_SAMPLE_COUNT = 1


class PeriodicSampling:
    def __init__(self, job: JobView, payload: Payload, sample_usage: Callable[[], None]) -> None:
        self._job, self._payload, self._sample_usage = job, payload, sample_usage
        # After a restart of the daemon, the intervals continue from the job's age.
        age_seconds = job.node.get_time() - payload.start_time
        self._interval_seconds = min(max(MIN_INTERVAL_SECONDS, age_seconds), MAX_INTERVAL_SECONDS)
        self._saved_peaks: Amounts = {}
        self._cpu_stat, self._idle_count = "", 0

    def start(self) -> None:
        self._payload.scope.call_later(self._interval_seconds, self._sample_and_save)

    def _sample_and_save(self) -> None:
        job, interval = self._job, self._interval_seconds
        if interval == MAX_INTERVAL_SECONDS and job.cgroup:
            previous, self._cpu_stat = self._cpu_stat, job.cgroup.cgroup.read("cpu.stat")
            self._idle_count = (
                self._idle_count + 1 if previous and previous == self._cpu_stat else 0
            )
        if self._idle_count <= MAX_IDLE_SAMPLE_COUNT:
            self._sample_usage()
            if interval >= MIN_SAVED_INTERVAL_SECONDS and self._have_peaks_grown():
                self._saved_peaks = dict(job.peaks)
                job.logger.save_record()
        self._interval_seconds = min(2 * interval, MAX_INTERVAL_SECONDS)
        deadline = job.node.get_time() + self._interval_seconds
        if self._interval_seconds == MAX_INTERVAL_SECONDS:
            deadline = ALIGNMENT_SECONDS * math.floor(deadline / ALIGNMENT_SECONDS)
        self._payload.scope.call_at(deadline, self._sample_and_save)

    def _have_peaks_grown(self) -> bool:
        saved, peaks = self._saved_peaks, self._job.peaks
        return any(peaks[key] > SAVED_GROWTH_FACTOR * saved.get(key, 0) for key in peaks)
