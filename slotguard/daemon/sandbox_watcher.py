"""Find sandboxes, give each a `JobController`, and clean up after starters that have exited."""

import os
import select
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path

from asyncinotify import Inotify, Mask

from slotguard.condor.sandbox import Sandbox, parse_starter_pid
from slotguard.condor.starter import Starter
from slotguard.daemon.job import JobController
from slotguard.daemon.job_cgroup import get_cgroup_name, remove_job_cgroup, remove_unused_cgroups
from slotguard.daemon.job_events import log_closing_record
from slotguard.daemon.node import Node
from slotguard.model.events import Event

# Finds execute directories that were created or mounted after the daemon's start. So does the
# spawn of a job in one of them.
RESCAN_INTERVAL_SECONDS = 30.0
# A sandbox that has no starter in only one scan is just being removed.
ORPHAN_SCAN_COUNT = 2

type RegistrationCallback = Callable[[JobController | None], None]


class SandboxWatcher:
    def __init__(self, node: Node) -> None:
        self._node, self._scope = node, node.scope
        self.jobs: dict[Path, JobController] = {}
        self._inotify = Inotify(sync_timeout=0)
        self._scope.exit_stack.callback(self._inotify.close)
        self._scanning: set[Path] = set()
        self._opening: dict[Path, list[RegistrationCallback]] = {}
        self._orphan_scan_counts: dict[Path, dict[str, int]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._scanning or self._opening)

    def start(self) -> None:
        self._scope.call(self._read_events)
        self._scope.call(self._run_periodic_cleanup)

    def rescan_directories(self) -> None:
        for directory in self._node.config.execute_directories - self._scanning:
            work = partial(self._watch_and_list, directory)
            self._scope.run_in_thread(work, partial(self._register_entries, directory))
            self._scanning.add(directory)

    def register_sandbox(self, path: Path, callback: RegistrationCallback = lambda _: None) -> None:
        """`callback` gets `None` unless `path` is the sandbox of a running starter."""
        if path in self.jobs:
            callback(self.jobs[path])
        elif path in self._opening:
            self._opening[path].append(callback)
        else:
            self._scope.run_in_thread(partial(self._try_open, path), partial(self._start_job, path))
            self._opening[path] = [callback]

    def _try_open(self, path: Path) -> tuple[Sandbox, Starter] | None:
        """Runs in a worker thread."""
        if (pid := parse_starter_pid(path.name)) and (starter := Starter.from_pid(pid, path)):
            with suppress(OSError):
                volume_pid = pid if starter.has_volume else None
                return Sandbox(path, self._node.config.condor_uid, volume_pid), starter
        return None

    def _start_job(self, path: Path, opened: tuple[Sandbox, Starter] | None) -> None:
        if opened:
            sandbox, starter = opened
            try:
                job = JobController(self._node, sandbox, starter, partial(self._remove_job, path))
            except Exception as error:  # The next scan tries again.
                sandbox.close()
                self._node.log_exception(error)
            else:
                self.jobs[path] = job
                job.start()
        for callback in self._opening.pop(path):
            self._scope.call(partial(callback, self.jobs.get(path)))

    def _remove_job(self, path: Path) -> None:
        starter = self.jobs.pop(path).view.starter
        remove_job_cgroup(self._node.environment.cgroup_root, get_cgroup_name(starter))

    def _read_events(self) -> None:
        for event in self._inotify:
            if Mask.Q_OVERFLOW in event.mask or not event.watch:  # The watch is just being added.
                self._scope.call_later(0.1, self.rescan_directories)
            elif Mask.ISDIR in event.mask and (path := event.path):
                self.register_sandbox(path)
        self._scope.watch_once(self._inotify.fd, select.EPOLLIN, self._read_events)

    def _run_periodic_cleanup(self) -> None:
        self._scope.call(self._remove_leftovers)
        self._scope.call_later(RESCAN_INTERVAL_SECONDS, self._run_periodic_cleanup)
        self.rescan_directories()
        # A failed read of /proc can hide a spawn at the time of its event.
        for job in [job for job in self.jobs.values() if not job.view.is_running]:
            job.scope.call(job.find_spawns)

    def _remove_leftovers(self) -> None:
        """Remove the cgroups and records of starters that have exited, also before our start."""
        environment = self._node.environment
        current_keys = {job.view.starter.key for job in self.jobs.values()}

        def is_in_use(key: str) -> bool:
            return key in current_keys or Starter.is_key_running(key)

        remove_unused_cgroups(environment.cgroup_root, is_in_use)
        for key in filterfalse(is_in_use, environment.store.list_record_keys()):
            record = environment.store.load_record(key)
            environment.store.remove_record(key)
            log_closing_record(environment.journal, record, self._node.settings)

    def _watch_and_list(self, directory: Path) -> list[str] | OSError:
        """Runs in a worker thread."""
        try:
            self._inotify.add_watch(directory, Mask.CREATE | Mask.ONLYDIR)
            return os.listdir(directory)
        except OSError as error:
            return error

    def _register_entries(self, directory: Path, names: list[str] | OSError) -> None:
        self._scanning.discard(directory)
        if isinstance(names, OSError):
            text = f"Cannot watch {directory} yet: {names.strerror}"
            # The first failure is normal: at boot HTCondor creates it just after our start.
            if not self._node.mark_logged(f"missed {directory}") and self._node.mark_logged(text):
                self._node.log(Event.NOT_ENFORCED, text)
            return
        previous_counts = self._orphan_scan_counts.get(directory, {})
        scan_counts = self._orphan_scan_counts[directory] = {}

        def count_orphan(name: str, job: JobController | None) -> None:
            if not job:
                scan_counts[name] = previous_counts.get(name, 0) + 1
                if scan_counts[name] == ORPHAN_SCAN_COUNT:
                    text = f"{directory / name} has no live starter, and is left alone"
                    self._node.log(Event.ORPHAN, text)

        known_names = {path.name for path in self.jobs if path.parts[:-1] == directory.parts}
        for name in filter(parse_starter_pid, set(names) - known_names):
            self.register_sandbox(directory / name, partial(count_orphan, name))
