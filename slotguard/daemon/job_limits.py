"""A job's limits as they stand: its policy, raised by bursts and by violations after its exit."""

import math
from collections.abc import Callable, Collection

from slotguard.daemon.burst_allocator import BurstAllocator, BurstConsumer
from slotguard.daemon.node import Node
from slotguard.daemon.state_store import JobRecord
from slotguard.model.resources import Action, Amounts, Limit, Limits, Outcome, Violation
from slotguard.policy.job_policy import JobPolicy
from slotguard.resources import SPECS
from slotguard.resources.base import ResourceController

# After the exit a violation is only recorded, because a hold would discard the job's output. If
# the usage then grows by this factor, a process of the job still runs.
POST_EXIT_GROWTH_FACTOR = 2


class JobLimits:
    """A job that `predates_daemon` started before slotguard's first start, and is only logged."""

    def __init__(
        self, node: Node, record: JobRecord, predates_daemon: bool, on_change: Callable[[], None]
    ) -> None:
        self._node, self._record, self._on_change = node, record, on_change
        self.predates_daemon = predates_daemon
        self.policy: JobPolicy | None = None
        self.amounts: Amounts = {}
        self.inherited: Amounts = {}
        self.is_verified = False  # whether `policy` is from the startd's ads
        self.deferred_keys: Collection[str] = ()  # whose violations wait for the startd
        self._bursts: dict[str, tuple[BurstAllocator, BurstConsumer]] = {}
        self._post_exit_thresholds: Amounts = {}
        self._final_keys: set[str] = set()

    @property
    def is_bursting(self) -> bool:
        return any(consumer in pool.burst_limits for pool, consumer in self._bursts.values())

    @property
    def problems(self) -> list[str]:
        """Why a default is not in force."""
        return [
            f"HTCondor's cgroup has no {key} limit: set {SPECS[key].setting}"
            for key, amount in self.inherited.items()
            if amount == math.inf and self.policy and self.policy.limits[key].is_default
        ]

    def set_policy(self, policy: JobPolicy | None, is_verified: bool = False) -> None:
        self.policy, self.is_verified = policy, is_verified
        self._update_amounts()

    def set_inherited(self, inherited: Amounts) -> None:
        self.inherited = inherited
        self._update_amounts()

    def reset_for_payload(self) -> None:
        """Call this at each spawn and exit."""
        self._post_exit_thresholds, self._final_keys = {}, set()
        for key in [key for key in self._bursts if SPECS[key].requires_cgroup]:
            self._end_burst(key)

    def get_action(self, key: str) -> Action:
        return Action.LOG if self.predates_daemon or not self.policy else self.policy.actions[key]

    def is_enforced_below(self, key: str, amount: float) -> bool:
        is_hard = self.get_action(key) is not Action.LOG and not self.may_burst(key)
        return is_hard and self.amounts.get(key, math.inf) <= amount

    def get_warning_amount(self, key: str) -> float:
        percent = self.policy and self.policy.warning_percents.get(key)
        return self.amounts.get(key, math.inf) * percent / 100 if percent else math.inf

    def build_limits(self, is_frozen: bool) -> Limits:
        limits = {}
        for key, amount in self.amounts.items():
            action = self.get_action(key)
            is_logged = action is Action.LOG and self._record.exceeded.get(key) == Outcome.LOG
            is_terminal = bool(self._record.violation and not SPECS[key].requires_freeze)
            is_settled = key in self._final_keys or key in self.deferred_keys
            limits[key] = Limit(
                amount,
                max(amount, self._get_burst_limit(key), self._post_exit_thresholds.get(key, 0)),
                action,
                self.may_burst(key),
                not (is_frozen or is_logged or is_terminal or is_settled),
                self.get_warning_amount(key),
            )
        return limits

    def try_burst(self, violation: Violation, controller: ResourceController) -> bool:
        """Return whether the limit is now above the violation's usage."""
        key = violation.resource
        probe = controller.get_headroom_probe()
        if violation.is_fatal or not self.may_burst(key) or not probe:
            return False
        usage = max(violation.usage, self.amounts[key], self._get_burst_limit(key))
        if key in self._bursts:
            _, consumer = self._bursts[key]
        else:
            consumer = BurstConsumer(self.amounts[key], controller.get_burst_usage, self._on_change)
        self._bursts[key] = (allocator := self._node.get_burst_allocator(probe), consumer)
        return allocator.request_burst(consumer, usage)

    def stop_checking(self, key: str) -> None:
        self._final_keys.add(key)

    def tolerate_after_exit(self, violation: Violation) -> bool:
        """Return false if the violation shows that the job is still using the resource."""
        key = violation.resource
        if SPECS[key].requires_cgroup:
            self.stop_checking(key)
        elif key in self._post_exit_thresholds:
            # A violation that waited for the startd can be older than the threshold.
            return violation.usage <= self._post_exit_thresholds[key]
        self._post_exit_thresholds[key] = POST_EXIT_GROWTH_FACTOR * violation.usage
        return True

    def may_burst(self, key: str) -> bool:
        return bool(self.policy and key in self.policy.bursts and key in self.amounts)

    def _get_burst_limit(self, key: str) -> float:
        if key not in self._bursts:
            return 0
        allocator, consumer = self._bursts[key]
        return allocator.burst_limits.get(consumer, 0)

    def _end_burst(self, key: str) -> None:
        allocator, consumer = self._bursts.pop(key)
        allocator.remove(consumer)

    def _update_amounts(self) -> None:
        self.amounts = self.policy.get_amounts(self.inherited) if self.policy else {}
        if self.policy:
            self._record.limits = self.amounts
        for key, (_, consumer) in list(self._bursts.items()):
            if self.may_burst(key):
                consumer.amount = self.amounts[key]
            else:
                self._end_burst(key)
