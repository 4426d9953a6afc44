"""Find a job's cgroup, or create one. Every function here can block."""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from slotguard.condor import docker
from slotguard.condor.starter import SESSION_CGROUP_NAME, Starter
from slotguard.linux import process
from slotguard.linux.cgroup import Cgroup
from slotguard.linux.cgroup_limits import CgroupLimits
from slotguard.linux.process import ProcessStat
from slotguard.linux.scope_drop_in import remove_unused_drop_ins
from slotguard.paths import JOBS_UNIT_CGROUP
from slotguard.resources.base import CgroupOwner, JobCgroup

# On the cgroup that HTCondor made for an ssh session: the key of the process that was moved out.
SESSION_XATTR = "session"


def get_cgroup_name(starter: Starter) -> str:
    return f"{starter.slot}@{starter.key}"


def remove_job_cgroup(root: Path, name: str) -> None:
    with suppress(OSError), Cgroup(root / f"{JOBS_UNIT_CGROUP}/jobs/{name}") as cgroup:
        cgroup.remove()


def create_job_cgroup(root: Path, starter: Starter) -> Cgroup:
    with Cgroup(root / JOBS_UNIT_CGROUP) as unit:
        # Only a cgroup without processes can enable controllers for its children.
        for pid in unit.read("cgroup.procs").split():
            with unit.create_child("holder") as holder:
                holder.write("cgroup.procs", pid)
        unit.enable_controllers()
        with unit.create_child("jobs") as parent:
            parent.enable_controllers()
            return parent.create_child(get_cgroup_name(starter))


def remove_unused_cgroups(root: Path, is_in_use: Callable[[str], bool]) -> None:
    """`is_in_use` takes a starter's key."""
    remove_unused_drop_ins()
    with suppress(FileNotFoundError):
        for name in os.listdir(root / JOBS_UNIT_CGROUP / "jobs"):
            if "@" in name and not is_in_use(name.rpartition("@")[2]):
                remove_job_cgroup(root, name)


def find_original_cgroup(starter: Starter, payload: ProcessStat) -> Path | None:
    """Return the cgroup that HTCondor made for `payload`, and reads its usage and OOM kills from.

    So a session that outlasts the job's first process, as in an interactive job, returns there.
    """
    path = starter.find_htcondor_cgroup(payload)
    if path and path.suffix == ".slice":
        with suppress(OSError), Cgroup(path.with_suffix("") / SESSION_CGROUP_NAME) as session:
            if session.get_xattr(SESSION_XATTR) == payload.key and list(session.iterate_children()):
                return session.path
    return path


def open_job_cgroup(
    root: Path, starter: Starter, payload: ProcessStat, condor_uid: int, stack: ExitStack
) -> JobCgroup:
    """`stack` gets what must be closed."""
    if not (starter_path := starter.read_cgroup_path()):
        raise ProcessLookupError(errno.ESRCH, "the starter has exited")
    layer_path = None
    if process.read_real_uid(payload.pid) == condor_uid and (
        name := docker.find_container_name(payload)
    ):
        container = docker.wait_for_container(payload, name)
        payload, layer_path = container.init, container.layer_path
        cgroup, owner = Cgroup(container.cgroup_path), CgroupOwner.DOCKER
    elif path := find_original_cgroup(starter, payload):
        cgroup, owner = Cgroup(path), CgroupOwner.HTCONDOR
    elif process.is_running(payload):
        cgroup, owner = create_job_cgroup(root, starter), CgroupOwner.DAEMON
    else:
        raise ProcessLookupError(errno.ESRCH, "the job's process has exited")
    stack.callback(cgroup.close)
    limits = CgroupLimits(cgroup)
    stack.callback(limits.throttle.close)
    return JobCgroup(cgroup, limits, owner, payload, starter_path, layer_path)
