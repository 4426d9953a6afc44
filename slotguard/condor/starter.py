"""A job's starter, and the processes that it runs for the job."""

import os
import re
import signal
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from slotguard.condor.config import Config
from slotguard.condor.docker import find_container_name
from slotguard.linux import process
from slotguard.linux.cgroup import is_below
from slotguard.linux.process import ProcessStat

EXECUTE_VARIABLE = re.compile(rb"(?:^|\0)_CONDOR_EXECUTE=([^\0]*)")
VOLUME_VARIABLE = re.compile(rb"(?:^|\0)CONDOR_LVM_LV_NAME=[^\0]")
# From HTCondor 24.8.1 an ssh session is in `NAME/sshd.slice`, beside the job's `NAME.slice`.
SESSION_CGROUP_NAME = "sshd.slice"
# The daemon can ask only the node's unnamed startd, and only about its ordinary claims.
OTHER_STARTD_PROBLEM = "is run by a startd with a local name, and has no limit"
SIDE_CLAIM_PROBLEM = "is a COD or backfill job, and has no limit"


def may_run_program(child: ProcessStat, programs: Collection[str]) -> bool:
    """Until its exec a child has the starter's command line, and during it none."""
    if not programs:
        return False
    arguments = process.read_nul_separated(child.pid, "cmdline")[:2]
    return child.is_before_exec or not arguments or any(word in programs for word in arguments)


def is_vm_gahp(pid: int, config: Config) -> bool:
    """The helper that controls a virtual machine stays root, so its start raises no spawn event."""
    return (
        bool(config.get("VM_TYPE"))
        and process.read_real_uid(pid) == 0
        and config.get("VM_GAHP_SERVER") in process.read_nul_separated(pid, "cmdline")[:3]
    )


@dataclass(frozen=True)
class Starter:
    process: ProcessStat
    slot: str  # such as "slot1_3"; empty on a node with one slot
    execute_directory: str
    has_volume: bool = False  # whether it mounts an LVM volume for the job
    problem: str | None = None  # why its job cannot be guarded

    @classmethod
    def from_pid(cls, pid: int, sandbox_path: Path) -> "Starter | None":
        """Return the running starter that created `sandbox_path`. Only root can imitate one."""
        stat = process.read_stat(pid)
        arguments = process.read_nul_separated(pid, "cmdline")
        if not stat or arguments[:1] != ["condor_starter"] or process.read_real_uid(pid) != 0:
            return None
        variable = EXECUTE_VARIABLE.search(environment := process.read_file(pid, "environ"))
        execute = os.fsdecode(variable[1]) if variable else ""
        if not execute or Path(execute) != sandbox_path.parent:
            return None
        options = dict(pairwise(arguments))
        problem = SIDE_CLAIM_PROBLEM if "-append" in options else None
        if "-local-name" in process.read_nul_separated(stat.parent_pid, "cmdline"):
            problem = OTHER_STARTD_PROBLEM
        slot = options.get("-slot-name") or options.get("-a", "")
        return cls(stat, slot, execute, bool(VOLUME_VARIABLE.search(environment)), problem)

    @property
    def pid(self) -> int:
        return self.process.pid

    @cached_property
    def key(self) -> str:
        return self.process.key

    @staticmethod
    def is_key_running(key: str) -> bool:
        pid = key.partition("-")[0]
        stat = process.read_stat(int(pid)) if pid.isdigit() else None
        return stat is not None and stat.key == key

    def is_running(self) -> bool:
        return process.is_running(self.process)

    def read_cgroup_path(self) -> Path | None:
        return process.read_cgroup_path(self.pid)

    def find_payloads(self, config: Config) -> list[ProcessStat]:
        """Return the job's first process and those of `condor_ssh_to_job`, oldest first.

        For a Docker job that is the client that waits for the container, and for a VM job its
        helper. The starter's other children are transfer helpers, plug-ins, hooks and
        `apptainer test`.
        """
        payloads: list[ProcessStat] = []
        others: list[ProcessStat] = []
        for pid in process.list_children(self.pid):
            if is_vm_gahp(pid, config) and (child := process.read_stat(pid)):
                payloads.append(child)
                continue
            # A child drops root last, when its cgroup and mounts are set up.
            if not (uid := process.read_real_uid(pid)) or not (child := process.read_stat(pid)):
                continue
            if uid == config.condor_uid and may_run_program(child, config.get("DOCKER").split()):
                payloads += [child] if find_container_name(child) else []
            else:
                (payloads if self._is_payload(child, config) else others).append(child)
        if payloads:  # `condor_nsenter` runs a session in the job's container.
            payloads += [child for child in others if self.find_own_mount_namespace(child.pid)]
        return sorted(payloads, key=lambda child: child.start_time)

    def _is_payload(self, child: ProcessStat, config: Config) -> bool:
        if process.read_cgroup_path(child.pid) not in (None, self.read_cgroup_path()):
            return True
        is_leader = child.session == child.pid
        if is_leader and not may_run_program(child, config.hooks):
            return True
        may_be_job = is_leader or not config.uses_process_groups
        return may_be_job and bool(self.find_own_mount_namespace(child.pid))

    def find_own_mount_namespace(self, pid: int) -> str:
        """Return "" if the process `pid` shares the starter's."""
        namespace = process.read_link(pid, "ns/mnt")
        return "" if namespace == process.read_link(self.pid, "ns/mnt") else namespace

    def find_htcondor_cgroup(self, payload: ProcessStat) -> Path | None:
        """Return the cgroup with HTCondor's limits on it. `payload` may be in a sub-cgroup.

        It is named after EXECUTE and the slot, and is below a sibling of the starter's cgroup.
        """
        payload_path, starter_path = process.read_cgroup_path(payload.pid), self.read_cgroup_path()
        if not payload_path or not starter_path:
            return None
        prefix = self.execute_directory.replace("/", "_") + (f"_{self.slot}@" if self.slot else "_")
        parts, starter_parts = payload_path.parts, starter_path.parts
        if is_below(payload_path, starter_path.parent):
            for length in range(len(starter_parts), len(parts) + 1):
                is_named = parts[length - 1].startswith((prefix, f"condor{prefix}"))
                if is_named and parts[:length] != starter_parts:
                    # The parent of a session's cgroup is root's, and outlives the job.
                    is_parent = parts[length - 1][-6:] != ".slice" and parts[length - 1][0] == "_"
                    is_session = is_parent and parts[length : length + 1] == (SESSION_CGROUP_NAME,)
                    return Path(*parts[: length + is_session])
        return None

    def kill_job(self, config: Config) -> None:
        """Call this only after `evict_job`, or the job would leave the queue as completed.

        A starter without children is killed itself. One that has failed to restart its job from a
        checkpoint waits for it for ever.
        """
        if self.is_running():
            pids = [payload.pid for payload in self.find_payloads(config)]
            for pid in pids if process.list_children(self.pid) else [self.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def evict_job(self, is_graceful: bool = False) -> None:
        """The starter kills the job, or sends it SIGTERM, and the job returns to the queue."""
        with suppress(ProcessLookupError):
            if self.is_running():
                os.kill(self.pid, signal.SIGTERM if is_graceful else signal.SIGQUIT)
