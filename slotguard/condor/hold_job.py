"""The child process of `ScheddClient`: hold_job.py SCHEDD CONSTRAINT REASON SUBCODE."""

import sys

import htcondor2


def hold_job(name: str, constraint: str, reason: str, subcode: str) -> str | None:
    """Return an error message, or `None` if the job was held."""
    location = htcondor2.Collector().locate(htcondor2.DaemonType.Schedd, name)
    if location is None:
        return f"the collector does not know the schedd {name!a}"
    # A reason that is not in a tuple is silently dropped.
    result = htcondor2.Schedd(location).act(htcondor2.JobAction.Hold, constraint, (reason, subcode))
    if result and result.get("TotalSuccess"):
        return None
    return "it held nothing: this node is no queue super-user there, or the run is over"


if __name__ == "__main__":
    try:
        sys.exit(hold_job(*sys.argv[1:]))
    except Exception as error:
        sys.exit(str(error))
