"""The protocol between the daemon and a resource."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Protocol

from slotguard.linux import mounts
from slotguard.linux.cgroup import Cgroup
from slotguard.linux.cgroup_limits import CgroupLimits
from slotguard.linux.process import ProcessStat
from slotguard.model.events import Event
from slotguard.model.resources import Amounts, Limit, Limits, ResourceSpec, Violation
from slotguard.model.status import FileUsage, ProcessUsage

# The shortest time between two checks of one limit.
MIN_CHECK_INTERVAL_SECONDS = 0.2
# Over a shorter interval a rate is mostly noise.
MIN_RATE_INTERVAL_SECONDS = 0.9

type Problems = dict[str, str]  # why a limit is not in force, by resource key


class CgroupOwner(Enum):
    """The program that made a job's cgroup."""

    HTCONDOR = auto()
    DOCKER = auto()
    DAEMON = auto()


@dataclass(frozen=True)
class JobCgroup:
    cgroup: Cgroup
    limits: CgroupLimits
    owner: CgroupOwner
    payload: ProcessStat  # the process that HTCondor signals
    starter_cgroup_path: Path
    layer_path: Path | None  # a container's writable layer


class HeadroomProbe(Protocol):
    def read_headroom(self) -> float:
        """Return the bytes available for bursts. Jobs with the same probe share them."""


class NodeService(Protocol):
    """State that one resource shares among all jobs."""

    def __init__(self, node: "NodeContext") -> None: ...

    @property
    def is_running(self) -> bool:
        """If false, systemd's watchdog restarts the daemon."""
        return True

    def close(self) -> None:
        return None


class NodeContext(Protocol):
    @property
    def allows_bursts(self) -> bool: ...

    def get_time(self) -> float:
        """Return seconds since boot."""

    def get_service[T: NodeService](self, service_type: type[T]) -> T:
        """Return the node's only instance of `service_type`."""

    def call_later(self, delay_seconds: float, callback: Callable[[], None]) -> None:
        """Replaces an earlier request for the same `callback`."""

    def post(self, callback: Callable[[], None]) -> None:
        """Safe to call from any thread."""

    def watch_once(self, fd: int, events: int, callback: Callable[[], None]) -> None:
        """Also replaces an earlier request for the same `callback`."""

    def log(self, event: Event, message: str, **fields: str | float | None) -> None: ...


class JobContext(Protocol):
    """A job, as its resources see it. The attributes can be read from any thread."""

    starter_pid: int
    sandbox_path: Path
    sandbox_fd: int  # invalid if `has_volume`
    has_volume: bool  # whether HTCondor mounts an LVM volume for the job
    cgroup: JobCgroup | None  # while the payload runs in one
    cores: int | None

    @property
    def has_spawned(self) -> bool: ...

    @property
    def is_running(self) -> bool: ...

    @property
    def is_terminating(self) -> bool: ...

    @property
    def is_stopping(self) -> bool:
        """Also true while a violation waits for the startd."""

    @property
    def node(self) -> NodeContext: ...

    @property
    def description(self) -> str: ...

    @property
    def spawn_time(self) -> float | None: ...

    @property
    def peaks(self) -> Amounts: ...

    @property
    def stored_state(self) -> dict[str, Any]:
        """JSON values that survive a restart of the daemon. Each resource has its own keys."""

    @property
    def scratch_prefix(self) -> str:
        """The job's scratch directory, relative to `sandbox_path`: "scratch/" or ""."""

    def find_scratch_path(self) -> str:
        """Return a path to the job's scratch directory as the starter sees it. May block."""

    def get_owner_uid(self) -> int: ...

    def evaluate(self, text: str) -> object: ...

    def record_usage(self, spec: ResourceSpec, amount: float) -> None:
        """Update the job's peak, and warn it if `amount` is near its limit."""

    def format_recommendation(self, spec: ResourceSpec, usage: float) -> str: ...

    def query_suspension(self, callback: Callable[[bool, int], None]) -> None:
        """Pass `callback` whether the job is suspended now, and its total seconds suspended."""

    def log_exception(self, error: BaseException) -> None: ...


class CheckScheduler(Protocol):
    """Runs callbacks on the event loop. None runs after the controller has been closed."""

    def reschedule_check(self, controller: "ResourceController") -> None:
        """Have `get_next_check_time` called again. Safe to call from any thread."""

    def reapply_limits(self) -> None:
        """Have `apply_limits` called again."""

    def post(self, callback: Callable[[], None]) -> None:
        """Safe to call from any thread."""

    def call_later(self, delay_seconds: float, callback: Callable[[], None]) -> None: ...

    def watch_once(self, fd: int, events: int, callback: Callable[[], None]) -> None: ...

    def run_in_thread[T](self, work: Callable[[], T], callback: Callable[[T], None]) -> None: ...


class ResourceController(Protocol):
    """Limits and measures one job's use of the resources in `specs`.

    If they require a cgroup, an instance lasts as long as one payload, and is created in a worker
    thread. Otherwise it lasts as long as the sandbox. `apply_limits`, `record_migration` and
    `list_largest_files` run in a worker thread. The others must not block the event loop.
    """

    specs: ClassVar[tuple[ResourceSpec, ...]]

    def __init__(
        self, job: JobContext, scheduler: CheckScheduler, cgroup: JobCgroup | None
    ) -> None:
        """`cgroup` is `None` exactly if `specs` require none."""

    def apply_limits(self, limits: Limits) -> Problems:
        """Put `limits` in force. A resource that it lacks has no limit. The call is repeated for
        as long as it raises or returns a problem."""

    def sample_usage(self) -> Amounts: ...

    def sample_sub_cgroup(self, cgroup: Cgroup) -> Amounts:
        """Return the usage of a cgroup that the job made. Runs in a worker thread."""
        return {}

    def check_limits(self) -> Violation | None:
        """Each violation is followed by a call of `apply_limits`."""
        return None

    def get_next_check_time(self) -> float:
        return math.inf

    def close(self) -> None:
        return None

    def get_inherited_limits(self) -> Amounts:
        """Return the limits that HTCondor put on its own cgroup, with infinity for none."""
        return {}

    def record_migration(self, processes: Sequence[ProcessStat]) -> None:
        """`processes` have been moved into the cgroup, and were read just before that."""
        return

    def get_headroom_probe(self) -> HeadroomProbe | None:
        return None

    def get_burst_usage(self) -> float:
        return 0

    def list_largest_files(self, count: int) -> list[FileUsage]:
        return []

    def list_largest_processes(self, count: int) -> list[ProcessUsage]:
        return []

    @classmethod
    def start_services(cls, node: NodeContext) -> None:
        return None

    @classmethod
    def measure_free_capacity(cls, execute_directory: Path) -> Amounts:
        """Return what the slots in `execute_directory` can still use. Runs in a worker thread."""
        return {}

    @classmethod
    def release_cgroups(cls, cgroups: Sequence[Cgroup], remove_all_limits: bool) -> None:
        """Undo whatever would leave a job waiting for a daemon that has ended. `cgroups` are all
        that the daemon has written to."""
        return


def get_enforced_threshold(limits: Limits, spec: ResourceSpec) -> float | None:
    limit = limits.get(spec.key)
    return limit.threshold if limit and limit.is_enforced else None


def get_checked_limit(limits: Limits, spec: ResourceSpec) -> Limit | None:
    limit = limits.get(spec.key)
    return limit if limit and limit.is_checked else None


def find_missing_file(cgroup: Cgroup, name: str, limits: Limits, *specs: ResourceSpec) -> Problems:
    """Return a problem for each of `specs` that has an enforced limit, if `cgroup` lacks `name`."""
    keys = [spec.key for spec in specs if get_enforced_threshold(limits, spec) is not None]
    if not keys or cgroup.has_file(name):
        return {}
    problem = f"its cgroup has no {name}: enable the {name.partition('.')[0]} controller"
    return dict.fromkeys(keys, problem)


def find_sandbox_device(job: JobContext) -> str | None:
    """Return the sandbox's key in `io.max` and `io.stat`, if it is on a block device."""
    with suppress(OSError):
        return mounts.find_block_device(job.find_scratch_path(), job.starter_pid)
    return None


class RateTracker:
    """Turns running totals into rates."""

    def __init__(self, start_time: float) -> None:
        self._previous_time = start_time
        self._previous_totals: Amounts = {}

    def compute_rates(self, now: float, totals: Amounts) -> Amounts:
        """Return nothing if too little time has passed since the previous result."""
        if (elapsed := now - self._previous_time) < MIN_RATE_INTERVAL_SECONDS:
            return {}
        previous, self._previous_totals, self._previous_time = self._previous_totals, totals, now
        return {
            key: max(0, total - previous.get(key, 0)) / elapsed for key, total in totals.items()
        }
