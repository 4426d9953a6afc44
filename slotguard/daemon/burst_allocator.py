"""Raise jobs' limits past their slots, one increment at a time, while the node has headroom.

A burst only raises a limit, so a job always has one. To revoke a burst is to restore the slot's
limit. The usual check then decides, so a job that is back inside its slot is not affected.
"""

from collections.abc import Callable
from dataclasses import dataclass

from slotguard.daemon.task_scope import TaskScope
from slotguard.model import bursting

POLL_INTERVAL_SECONDS = 0.1
# The node's statistics show a job's release only after its last process and its files are gone.
RELEASE_DELAY_SECONDS = 3.0
# A burst ends this far below the slot's limit, or a job at its limit would start one at each check.
HYSTERESIS_RATIO = 0.1


@dataclass(eq=False)
class BurstConsumer:
    """One resource of one job."""

    amount: float  # the slot's limit
    get_usage: Callable[[], float]
    on_limit_changed: Callable[[], None]

    def get_excess(self) -> float:
        return self.get_usage() - self.amount


class BurstAllocator:
    def __init__(
        self, read_headroom: Callable[[], float], scope: TaskScope, clock: Callable[[], float]
    ) -> None:
        self._read_headroom, self._scope, self._clock = read_headroom, scope, clock
        self.burst_limits: dict[BurstConsumer, float] = {}
        self._revoked: set[BurstConsumer] = set()
        # For each revoked job: the bytes that it will release, and when it was last seen over.
        self._pending_releases: dict[BurstConsumer, tuple[float, float]] = {}

    @property
    def is_idle(self) -> bool:
        return not (self.burst_limits or self._revoked or self._pending_releases)

    def request_burst(self, consumer: BurstConsumer, usage: float) -> bool:
        """Return whether the consumer's limit is now above `usage`."""
        if consumer in self._revoked:
            return False
        if self.is_idle:
            self._scope.call_later(POLL_INTERVAL_SECONDS, self._poll)
        increment = bursting.compute_burst_increment(usage, self._read_headroom())
        self.burst_limits[consumer] = usage + increment
        self._reclaim_capacity(required_bytes=bursting.MIN_BURST_INCREMENT_BYTES)
        return consumer in self.burst_limits

    def remove(self, consumer: BurstConsumer) -> None:
        self.burst_limits.pop(consumer, None)
        self._revoked.discard(consumer)

    def _reclaim_capacity(self, required_bytes: float = 0) -> None:
        pending_bytes = sum(released for released, _ in self._pending_releases.values())
        headroom = self._read_headroom() + pending_bytes - required_bytes
        excesses = {consumer: consumer.get_excess() for consumer in self.burst_limits}
        for consumer in bursting.select_jobs_to_revoke(excesses, headroom):
            del self.burst_limits[consumer]
            self._revoked.add(consumer)
            self._pending_releases[consumer] = (consumer.get_usage(), self._clock())
            consumer.on_limit_changed()

    def _poll(self) -> None:
        now = self._clock()
        for consumer, (released, last_over_time) in list(self._pending_releases.items()):
            if consumer in self._revoked and consumer.get_excess() > 0:
                self._pending_releases[consumer] = (released, now)
            elif now - last_over_time > RELEASE_DELAY_SECONDS:
                del self._pending_releases[consumer]
        for consumer in [*self.burst_limits, *self._revoked]:
            if consumer.get_excess() < -HYSTERESIS_RATIO * consumer.amount:
                self.remove(consumer)
                consumer.on_limit_changed()
        self._reclaim_capacity()
        if not self.is_idle:
            self._scope.call_later(POLL_INTERVAL_SECONDS, self._poll)
