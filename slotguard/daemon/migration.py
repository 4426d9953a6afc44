"""Move all of a job's processes into its one cgroup, so that they share its limits.

They start elsewhere if HTCondor makes no cgroup, and in an ssh session from HTCondor 24.8.1 on.
"""

import errno
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slotguard.condor.process_census import ProcessCensus
from slotguard.condor.starter import Starter
from slotguard.daemon.job_cgroup import SESSION_XATTR
from slotguard.linux import process
from slotguard.linux.cgroup import Cgroup, is_below
from slotguard.linux.process import ProcessStat
from slotguard.resources.base import CgroupOwner, JobCgroup, ResourceController

# Set once all processes are moved, so that the next daemon need not search for them.
MIGRATED_XATTR = "gathered"  # stored name
MAX_MIGRATION_ROUNDS = 100


@dataclass(frozen=True)
class Migration:
    target: JobCgroup
    starter: Starter
    payloads: Sequence[ProcessStat]

    def is_required(self) -> bool:
        if self.target.owner is CgroupOwner.DOCKER:  # A session runs in it through `docker exec`.
            return False
        is_own = self.target.owner is CgroupOwner.DAEMON
        is_incomplete = is_own and not self.target.cgroup.get_xattr(MIGRATED_XATTR)
        return is_incomplete or any(map(self._find_outside_path, self.payloads))

    def move_processes(
        self, controllers: Sequence[ResourceController], census: ProcessCensus
    ) -> None:
        """Blocks. Repeats for the processes that are forked meanwhile."""
        target = self.target
        target.cgroup.set_xattr(MIGRATED_XATTR, None)
        outside = [payload for payload in self.payloads if self._find_outside_path(payload)]
        sources = {path: p for p in outside if (path := self.starter.find_htcondor_cgroup(p))}
        for path, payload in sources.items():
            with Cgroup(path) as source:
                source.set_xattr(SESSION_XATTR, payload.key)
        pids = [payload.pid for payload in outside]
        for _ in range(MAX_MIGRATION_ROUNDS):
            moved = self._move_pids(pids)
            for controller in controllers:
                controller.record_migration(moved)
            if not moved and any(map(process.read_stat, pids)):
                break
            pids = census.find_unmigrated_pids(self.starter, self.payloads, target.cgroup)
            for path in sources:
                with suppress(FileNotFoundError), Cgroup(path) as source:
                    pids += source.list_pids()
            if not pids:
                break
        for payload in filter(process.is_running, self.payloads):
            if outside_path := self._find_outside_path(payload):
                raise OSError(errno.EPERM, f"its process is in {outside_path}, and cannot be moved")
        if not pids:
            target.cgroup.set_xattr(MIGRATED_XATTR, "1")

    def _find_outside_path(self, payload: ProcessStat) -> Path | None:
        path = process.read_cgroup_path(payload.pid)
        return None if not path or is_below(path, self.target.cgroup.path) else path

    def _move_pids(self, pids: Sequence[int]) -> list[ProcessStat]:
        """Only a leaf takes processes if the cgroup has enabled controllers for its children."""
        remaining = {stat.pid: stat for stat in map(process.read_stat, pids) if stat}
        moved = []
        for cgroup in self.target.cgroup.iterate_subtree():
            for pid in list(remaining):
                with suppress(OSError):
                    cgroup.write("cgroup.procs", pid)
                    moved.append(remaining.pop(pid))
            if not remaining:
                break
        return moved
