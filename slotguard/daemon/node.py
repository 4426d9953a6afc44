"""What all jobs on the node share."""

import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from slotguard import SlotguardError, health
from slotguard.condor.config import Config
from slotguard.condor.feed import StartdFeed
from slotguard.condor.process_census import ProcessCensus
from slotguard.condor.schedd import ScheddClient
from slotguard.condor.startd import StartdClient
from slotguard.daemon.ad_watcher import AdWatcher
from slotguard.daemon.burst_allocator import BurstAllocator
from slotguard.daemon.claim_batcher import ClaimBatcher
from slotguard.daemon.sampler import NodeSampler
from slotguard.daemon.state_store import StateStore
from slotguard.daemon.task_scope import TaskScope
from slotguard.model.events import Event
from slotguard.model.status import Finding
from slotguard.policy.settings import parse_settings
from slotguard.reporting.journal import Journal
from slotguard.resources import CONTROLLERS, SPECS
from slotguard.resources.base import HeadroomProbe, NodeService


@dataclass(frozen=True)
class Environment:
    """Everything outside the process. Tests replace it."""

    sampler: NodeSampler  # has the clock
    cgroup_root: Path
    store: StateStore
    journal: Journal
    startd: StartdClient
    schedd: ScheddClient
    feed: StartdFeed


class Node:
    """Implements `NodeContext`."""

    def __init__(self, environment: Environment, config: Config) -> None:
        self.environment = environment
        self.get_time, self.log = environment.sampler.get_time, environment.journal.log
        self.start_time = self.get_time()
        self.scope = TaskScope(environment.sampler, self.log_exception)
        self.post = self.scope.post
        self.violation_counts: Counter[tuple[str, str]] = Counter()  # by resource and outcome
        self.settings_problem: str | None = None
        self.usage_totals = {key: 0.0 for key, spec in SPECS.items() if spec.is_cumulative}
        self.runtime_findings: list[Finding] = []
        self._config_findings: list[Finding] = []
        self._logged_keys: set[str] = set()
        self._services: dict[type[NodeService], NodeService] = {}
        self._allocators: dict[HeadroomProbe, BurstAllocator] = {}
        # An invalid setting must not leave the node unguarded after a restart.
        self.settings = environment.store.load_settings(SPECS) or parse_settings(
            config.definitions, SPECS
        )
        self.apply_config(config)
        self.claims = ClaimBatcher(
            self.scope,
            self.get_time,
            lambda slots: environment.startd.query_claims(self.config, slots),
        )
        self.ad_watcher = AdWatcher(self.scope)
        self.process_census = ProcessCensus(self.get_time)
        for controller_type in CONTROLLERS:
            controller_type.start_services(self)

    @property
    def allows_bursts(self) -> bool:
        return self._allows_bursts

    @property
    def uses_startd_holds(self) -> bool:
        return self.settings.options.hold_via != "schedd"

    @property
    def health_errors(self) -> list[Finding]:
        return self._config_findings + [f for f in self.runtime_findings if f.level == "error"]

    @property
    def are_services_running(self) -> bool:
        return all(service.is_running for service in self._services.values())

    def apply_config(self, config: Config) -> bool:
        """Return whether its settings are valid. If not, the previous ones stay in force."""
        self.config = config
        try:
            self.settings = health.read_settings(config, self.settings)
        except SlotguardError as error:
            self.refuse_settings(error)
        else:
            self.settings_problem = None
            self.environment.store.save_settings(self.settings)
        self._allows_bursts = self.settings.allows_bursts
        self._config_findings = [f for f in health.check_drop_in(config) if f.level == "error"]
        for finding in self._config_findings:
            self.log(Event.NOT_ENFORCED, f"{finding.problem} {finding.fix}")
        return self.settings_problem is None

    def refuse_settings(self, error: SlotguardError) -> None:
        self.settings_problem = str(error)
        self.log(Event.BAD_SETTINGS, f"Keeping the last good settings. {error}")

    def get_service[T: NodeService](self, service_type: type[T]) -> T:
        if service_type not in self._services:
            self._services[service_type] = service = service_type(self)
            self.scope.exit_stack.callback(service.close)
        return cast(T, self._services[service_type])

    def get_burst_allocator(self, probe: HeadroomProbe) -> BurstAllocator:
        self._allocators = {p: a for p, a in self._allocators.items() if not a.is_idle}
        if probe not in self._allocators:
            self._allocators[probe] = BurstAllocator(probe.read_headroom, self.scope, self.get_time)
        return self._allocators[probe]

    def call_later(self, delay_seconds: float, callback: Callable[[], None]) -> None:
        self.scope.call_later(delay_seconds, callback)

    def watch_once(self, fd: int, events: int, callback: Callable[[], None]) -> None:
        self.scope.watch_once(fd, events, callback)

    def mark_logged(self, key: str) -> bool:
        """Return true the first time. A problem of the node is logged for one job, not for each."""
        is_new = key not in self._logged_keys
        self._logged_keys.add(key)
        return is_new

    def log_exception(self, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        if self.mark_logged(f"{type(error).__name__} {frames[-1:]}"):
            trace = "".join(traceback.format_exception(error))
            self.log(Event.FAULT, f"Unexpected error: {error!r}", trace=trace)
