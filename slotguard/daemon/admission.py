"""Get a job's ads: first from its sandbox, and then from the startd, whose answer replaces them.

The job's user can forge the sandbox's ads. So they give limits, but never a hold, and they name
the job only if they are older than its first process.
"""

from collections.abc import Callable
from contextlib import suppress

from slotguard import SlotguardError
from slotguard.condor.claim import Claim
from slotguard.condor.sandbox import SandboxAds
from slotguard.daemon.job_resources import JobResources
from slotguard.daemon.job_view import JobView
from slotguard.model.resources import Unit
from slotguard.model.state import JobEvent
from slotguard.model.units import GIB
from slotguard.resources import SPECS

# The starter needs about 10 events to write the ads, and events of other sandboxes count too.
MAX_READ_COUNT = 200
# A job that uses more memory or disk is verified at once.
MAX_UNVERIFIED_BYTES, GROWTH_CHECK_INTERVAL_SECONDS = GIB, 1.0
SIZE_KEYS = [key for key, spec in SPECS.items() if spec.setting and spec.unit is Unit.BYTES]


class Admission:
    """`find_spawns` brings the job's spawn time up to date."""

    def __init__(
        self,
        job: JobView,
        resources: JobResources,
        dispatch: Callable[[JobEvent], None],
        find_spawns: Callable[[], None],
    ) -> None:
        self._job, self._resources = job, resources
        self._dispatch, self._find_spawns = dispatch, find_spawns
        self._scope = job.scope.create_child()  # closed by the startd's answer
        self._sandbox_ads: SandboxAds | None = None
        self._is_reading = self._is_read_due = False
        self._read_count = 0

    def start(self) -> None:
        job, claim = self._job, self._job.record.claim
        if job.starter.problem:
            self._dispatch(JobEvent.EXCLUDE)
            return
        if claim and claim.is_verified:
            self._handle_claim(claim)
            return
        job.query.request(self._scope, self._handle_claim, is_urgent=not job.is_watched_from_start)
        if claim:  # from before a restart of the daemon
            self._dispatch(JobEvent.READ_ADS)
        else:
            job.node.ad_watcher.listeners.add(self._request_read)
            self._scope.exit_stack.callback(self._stop_reading)
            self._request_read()

    def check_spawned_job(self) -> None:
        """Verify at once if the ads are missing or have changed, or when the job has grown."""
        if not self._sandbox_ads and not self._job.record.claim:
            self._request_read()
        self._scope.call_later(GROWTH_CHECK_INTERVAL_SECONDS, self._check_ad_files)

    def _request_read(self) -> None:
        self._is_read_due = self._is_reading
        if not self._is_reading:
            self._is_reading = True
            self._scope.run_in_thread(self._read_or_watch, self._handle_sandbox_ads)

    def _stop_reading(self) -> None:
        self._job.node.ad_watcher.listeners.discard(self._request_read)

    def _read_or_watch(self) -> SandboxAds | None:
        """Runs in a worker thread. The second read covers the time before the watches."""
        sandbox = self._job.sandbox
        for directories in ((), sandbox.ad_directories):
            for directory in directories:
                self._job.node.ad_watcher.watch_once(directory)
            with suppress(OSError, SlotguardError):
                return sandbox.read_ads()
        return None

    def _handle_sandbox_ads(self, sandbox_ads: SandboxAds | None) -> None:
        job = self._job
        self._is_reading, self._read_count = False, self._read_count + 1
        if sandbox_ads:
            self._stop_reading()
            self._accept_ads(sandbox_ads)
        elif self._is_read_due and self._read_count < MAX_READ_COUNT:
            self._request_read()
        elif job.has_spawned or self._read_count >= MAX_READ_COUNT:
            self._stop_reading()
            job.query.expedite_requests()

    def _accept_ads(self, sandbox_ads: SandboxAds) -> None:
        job = self._job
        self._find_spawns()
        self._sandbox_ads = sandbox_ads
        is_older_than_job = job.spawn_time is None or sandbox_ads.change_time < job.spawn_time
        claim = sandbox_ads.build_claim(job.starter.slot)
        if claim and is_older_than_job and job.is_watched_from_start:
            job.set_claim(claim)
        else:
            job.anonymous_ads = sandbox_ads.ads
        self._dispatch(JobEvent.READ_ADS)
        policy = self._resources.limits.policy
        if not job.record.claim or not policy or policy.problems:
            job.query.expedite_requests()

    def _check_ad_files(self) -> None:
        def handle_result(are_unchanged: bool) -> None:
            if not are_unchanged:
                self._job.query.expedite_requests()

        if sandbox_ads := self._sandbox_ads:
            sandbox = self._job.sandbox
            if self._job.is_running:  # After the exit HTCondor removes them.
                self._scope.run_in_thread(lambda: sandbox.has_ads(sandbox_ads), handle_result)
        self._check_growth()

    def _check_growth(self) -> None:
        job, limits = self._job, self._resources.limits
        if all(limits.is_enforced_below(key, MAX_UNVERIFIED_BYTES) for key in SIZE_KEYS):
            return
        self._resources.sample_usage()
        if any(self._resources.usage.get(key, 0) > MAX_UNVERIFIED_BYTES for key in SIZE_KEYS):
            job.query.expedite_requests()
        else:
            self._scope.call_later(GROWTH_CHECK_INTERVAL_SECONDS, self._check_growth)

    def _handle_claim(self, claim: Claim) -> None:
        job = self._job
        event = JobEvent.EXCLUDE if claim.is_data_slot else JobEvent.VERIFY
        job.set_claim(claim)
        self._scope.close()
        self._sandbox_ads = None
        stored_violation = job.record.violation  # from before a restart of the daemon
        self._dispatch(event)
        if stored_violation:
            job.must_freeze = SPECS[stored_violation.resource].requires_freeze
            self._dispatch(JobEvent.VIOLATE)
        job.scope.call(job.logger.save_record)
