"""Find a job's processes among those in HTCondor's own cgroup.

A double fork loses its parent, so a process also matches by the job's mount namespace, its session,
or HTCondor's environment marker. Anyone can set the marker, so it counts only for processes of the
job's own user.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from slotguard.condor.starter import Starter
from slotguard.linux import process
from slotguard.linux.cgroup import Cgroup
from slotguard.linux.process import ProcessStat

MARKER = re.compile(rb"_CONDOR_ANCESTOR_(\d+=\d+):")
# Each search drops the pids that have left. After a longer gap a pid could have been reused:
# systemd's pid_max of 2**22 lasts 26 s at 160,000 forks a second.
MAX_SEARCH_GAP_SECONDS = 10.0


class Entry:
    def __init__(self, stat: ProcessStat) -> None:
        self.stat, self.order = stat, (stat.start_time, stat.pid)

    @cached_property
    def keys(self) -> set[Hashable]:
        """Related pids, the mount namespace, and pairs of the uid and a marker."""
        pid, stat = self.stat.pid, self.stat
        keys: set[Hashable] = {pid, stat.parent_pid, stat.session, process.read_link(pid, "ns/mnt")}
        if uid := process.read_real_uid(pid):
            markers = MARKER.findall(process.read_file(pid, "environ"))
            keys.update((uid, marker) for marker in markers)
        return keys


def read_entry(pid: int) -> Entry | None:
    return Entry(stat) if (stat := process.read_stat(pid)) else None


class ProcessCensus:
    """Searches that follow each other read each process once, however many jobs they are for."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._entries: dict[int, Entry | None] = {}
        self._search_time = 0.0

    def find_unmigrated_pids(
        self, starter: Starter, payloads: Sequence[ProcessStat], job_cgroup: Cgroup
    ) -> list[int]:
        """Return the job's processes that are still in the starter's cgroup. May block."""
        if not (starter_path := starter.read_cgroup_path()):
            return []
        job_keys: set[Hashable] = {*job_cgroup.list_pids()}
        for payload in payloads:
            uid, marker = process.read_real_uid(payload.pid), f"{starter.pid}={payload.pid}"
            job_keys |= {payload.pid, (uid, marker.encode())}
            if namespace := starter.find_own_mount_namespace(payload.pid):
                job_keys.add(namespace)
        pids = []
        for entry in self._list_entries(starter_path, starter.process.parent_pid):
            is_young = entry.stat.start_time >= starter.process.start_time
            if is_young and not job_keys.isdisjoint(entry.keys):
                job_keys.add(entry.stat.pid)
                pids.append(entry.stat.pid)
        return pids

    def _list_entries(self, cgroup_path: Path, startd_pid: int) -> list[Entry]:
        """Return parents before their children."""
        with Cgroup(cgroup_path) as cgroup:
            pids = set(cgroup.read("cgroup.procs").split())
        # Nearly all of them are starters, and no job can become the startd's child.
        pids.difference_update(map(str, process.list_children(startd_pid)))
        is_recent = self._clock() - self._search_time <= MAX_SEARCH_GAP_SECONDS
        known = self._entries if is_recent else {}
        entries = {pid: known.get(pid) for pid in map(int, pids)}
        self._entries, self._search_time = entries, self._clock()
        for pid in entries:  # A later search, which has replaced `_entries`, may be ahead.
            entries[pid] = entries[pid] or self._entries.get(pid) or read_entry(pid)
        return sorted(filter(None, entries.values()), key=attrgetter("order"))
