"""Hold a job at its schedd. The bindings can hang, so the call runs in a child process."""

import classad2

from slotguard.condor import tools
from slotguard.condor.claim import Claim


def build_run_constraint(claim: Claim) -> str:
    """The constraint matches only while this run lasts, so no later run or hold is affected."""
    cluster_id, proc_id = claim.job_id.split(".")
    start_time = claim.ads.evaluate("int(TARGET.JobCurrentStartDate)")
    return (
        f"ClusterId == {cluster_id} && ProcId =?= {proc_id} && member(JobStatus, {{2, 7}})"
        f" && RemoteHost =?= {classad2.quote(claim.slot)}"
        f" && JobCurrentStartDate =?= {start_time or 'undefined'}"
    )


class ScheddClient:
    def hold_job(self, claim: Claim, reason: str, subcode: int) -> None:
        """Blocks. Raises `SlotguardError` if the job was not held."""
        arguments = (claim.schedd, build_run_constraint(claim), reason, str(subcode))
        tools.run_command(*tools.build_module_command("slotguard.condor.hold_job", *arguments))
