"""What the daemon reports. Each field name is a public JSON key."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self

from slotguard.model.resources import Amounts


class PublicState(StrEnum):
    UNGUARDED = "unguarded"
    STARTING = "starting"
    RUNNING = "running"
    BURSTING = "bursting"
    HOLDING = "holding"
    EVICTING = "evicting"
    EXITED = "exited"


class Finding(NamedTuple):
    """A problem that one of the checks of `doctor` has found."""

    check: str
    level: Literal["error", "warning"]
    problem: str
    fix: str
    slot_type: int | None = None  # if it concerns only the slots of one type


@dataclass(frozen=True)
class JobStatus:
    """Names no file and no process, so any user may read it."""

    job: str | None
    owner: str | None
    slot: str
    state: str  # a `PublicState`
    requested: Amounts
    limits: Amounts
    usage: Amounts
    only_logged: list[str]
    exceeded: dict[str, str]  # an `Outcome` by resource
    not_enforced: list[str]
    verified: bool  # false while the rest is from the ads in the job's sandbox


@dataclass(frozen=True)
class NodeStatus:
    version: str
    settings_problem: str | None
    jobs: list[JobStatus]
    health_errors: list[Finding]  # why a violating job would not be held

    def to_json(self) -> dict[str, Any]:
        """Like `asdict`, without its deep copy of every value."""
        errors = [finding._asdict() for finding in self.health_errors]
        return vars(self) | {"jobs": [vars(job) for job in self.jobs], "health_errors": errors}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        jobs = [JobStatus(**job) for job in data["jobs"]]
        errors = [Finding(**finding) for finding in data["health_errors"]]
        return cls(data["version"], data["settings_problem"], jobs, errors)


@dataclass(frozen=True)
class LimitExplanation:
    limit: float | None
    setting: str
    expression: str
    origin: str
    reads: dict[str, str]
    action: str
    may_burst: bool
    problem: str | None
    unresolved: list[str]


@dataclass(frozen=True)
class PolicyExplanation:
    """The result of `explain` on two ad files."""

    policy: dict[str, LimitExplanation]
    not_enforced: list[str]


@dataclass(frozen=True)
class FileUsage:
    path: str | None  # `None` for a deleted file
    bytes: int


@dataclass(frozen=True)
class ProcessUsage:
    name: str
    bytes: int


@dataclass(frozen=True)
class SubCgroupUsage:
    path: str  # relative to the job's cgroup
    usage: Amounts


@dataclass(frozen=True)
class JobExplanation(JobStatus):
    sandbox: str
    policy: dict[str, LimitExplanation]
    reason: str | None
    largest_files: list[FileUsage]
    largest_processes: list[ProcessUsage]
    sub_cgroups: list[SubCgroupUsage]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "policy": {key: LimitExplanation(**limit) for key, limit in data["policy"].items()},
            "largest_files": [FileUsage(**entry) for entry in data["largest_files"]],
            "largest_processes": [ProcessUsage(**entry) for entry in data["largest_processes"]],
            "sub_cgroups": [SubCgroupUsage(**entry) for entry in data["sub_cgroups"]],
        }
        return cls(**data | nested)


@dataclass
class PoolNodeStatus:
    """One node of `status --pool`."""

    node: str
    health: str  # "ok", "unhealthy", "stale" or "absent"
    version: str | None
    jobs: int
    usage: Amounts
    limits: Amounts


@dataclass(frozen=True)
class UsageSummary:
    requested: float | None  # the median
    used: float | None  # the median
    fits_95: float | None
    is_lower_bound: bool  # whether `fits_95` might be higher, had no run been stopped
    unused: float | None  # the mean of what was requested and never used
    unused_ratio: float | None


@dataclass(frozen=True)
class ReportRow:
    name: str
    jobs: int  # runs: a job that is held and released has two
    stopped: int
    would_stop: int
    would_stop_by_resource: dict[str, int]
    cpu_efficiency: float | None
    resources: dict[str, UsageSummary]  # in JSON, each is a key of the row

    def to_json(self, name_key: str) -> dict[str, Any]:
        row = asdict(self)
        name, resources = row.pop("name"), row.pop("resources")
        return {name_key: name, **row, **resources}
