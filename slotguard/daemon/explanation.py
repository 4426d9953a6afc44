"""Build what `slotguard explain` shows of a running job."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from slotguard.daemon.job import JobController
from slotguard.linux import process
from slotguard.linux.cgroup import Cgroup, is_below
from slotguard.model.resources import Amounts, serialize_amounts
from slotguard.model.status import JobExplanation, JobStatus, SubCgroupUsage
from slotguard.model.units import escape_name
from slotguard.resources import SPECS
from slotguard.resources.base import ResourceController

LARGEST_ENTRY_COUNT, MAX_SUB_CGROUP_COUNT = 5, 100


def is_inside_job(job: JobController, pid: int, uid: int) -> bool:
    """The uid is compared too, because the process may have exited and its id been reused."""
    target, path = job.view.cgroup, process.read_cgroup_path(pid)
    if not (target and path and is_below(path, target.cgroup.path)):
        return False
    return process.read_real_uid(pid) == uid


def list_sub_cgroups(
    root: Cgroup, controllers: Sequence[ResourceController]
) -> list[SubCgroupUsage]:
    entries = []
    for cgroup in islice(root.iterate_subtree(), 1, MAX_SUB_CGROUP_COUNT + 1):
        usage: Amounts = {}
        for controller in controllers:
            usage |= controller.sample_sub_cgroup(cgroup)
        path = escape_name(str(cgroup.path.relative_to(root.path)))
        entries.append(SubCgroupUsage(path, serialize_amounts(SPECS, usage)))
    # From 24.8.1 HTCondor starts every job in one sub-cgroup.
    return entries if len(entries) > (root.path.suffix == ".slice") else []


async def explain_job(job: JobController, status: JobStatus) -> JobExplanation:
    controllers, target = list(job.resources.iterate_controllers()), job.view.cgroup
    limits = job.resources.limits
    policy, origins = limits.policy if job.record.claim else None, job.view.node.config.origins
    explanations = policy.explain_limits(origins, limits.inherited) if policy else {}
    explanations = {k: replace(v, action=limits.get_action(k)) for k, v in explanations.items()}

    def build_explanation() -> JobExplanation:
        count = LARGEST_ENTRY_COUNT
        return JobExplanation(
            **vars(status),
            sandbox=str(job.view.sandbox.path),
            policy=explanations,
            reason=job.record.violation.reason if job.record.violation else None,
            largest_files=[entry for c in controllers for entry in c.list_largest_files(count)],
            largest_processes=[e for c in controllers for e in c.list_largest_processes(count)],
            sub_cgroups=list_sub_cgroups(target.cgroup, controllers) if target else [],
        )

    return await asyncio.to_thread(build_explanation)
