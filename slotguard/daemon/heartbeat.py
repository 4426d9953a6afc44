"""Tell the startd the node's health and free capacity, and notice when it is reconfigured.

The startd sends slot ads to the collector on its own schedule. So the collector gets no more
updates than without slotguard, except for one when the health changes or either daemon starts.
"""

import math
import os
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from slotguard import health
from slotguard.condor.feed import Expression, Value
from slotguard.daemon.capacity import list_reservations, measure_available
from slotguard.daemon.job import JobController
from slotguard.daemon.node import Node
from slotguard.model.events import Event
from slotguard.model.resources import Amounts
from slotguard.model.status import Finding
from slotguard.reporting.slot_attributes import get_available_name
from slotguard.resources import SPECS

TICK_SECONDS, HEARTBEAT_INTERVAL_SECONDS = 5.0, 15.0
HEALTH_LIFETIME_SECONDS = 60
# A startd that is starting or being reconfigured fails for a few seconds.
MAX_FAILURE_SECONDS = 20.0


class Heartbeat:
    def __init__(
        self, node: Node, jobs: Collection[JobController], on_reconfig: Callable[[], None]
    ) -> None:
        """`jobs` is a live view."""
        self._node, self._jobs, self._on_reconfig = node, jobs, on_reconfig
        self._address_time = self._read_address_time()
        self._address_change_time = -math.inf  # when a new `_address_time` was last seen
        self._logged_errors: list[Finding] = []
        self._sent_errors: list[Finding] | None = None  # `None` until this startd has got any
        self._next_send_time = self._feed_read_time = node.get_time()
        self._available: dict[Path, Amounts] = {}
        self._is_measuring = self._has_send_failed = False

    def start(self) -> None:
        self._node.scope.call(self._run_tick)

    def _read_address_time(self) -> float | None:
        """The startd writes the file at each start and each reconfig."""
        with suppress(OSError):
            return os.stat(self._node.config.get("STARTD_ADDRESS_FILE")).st_mtime
        return None

    def _run_tick(self) -> None:
        node, now = self._node, self._node.get_time()
        node.scope.call_later(TICK_SECONDS, self._run_tick)
        if (address_time := self._read_address_time()) != self._address_time:
            self._address_time, self._sent_errors = address_time, None
            self._address_change_time = now
            self._on_reconfig()
        if now >= self._next_send_time or node.health_errors != self._sent_errors:
            self._next_send_time = now + HEARTBEAT_INTERVAL_SECONDS - 0.1
            self._update_health(now)
            if self._is_measuring:  # A file system hangs.
                self._send_ad()
                return
            reservations = list_reservations(self._jobs)
            measure = partial(measure_available, node.config.execute_directories, reservations)
            node.scope.run_in_thread(measure, self._finish_measuring)
            self._is_measuring = True

    def _finish_measuring(self, available: dict[Path, Amounts]) -> None:
        self._available, self._is_measuring = available, False
        self._send_ad()

    def _update_health(self, now: float) -> None:
        node = self._node
        findings = [*health.check_cgroups(node.environment.cgroup_root)]
        is_feed_unread = self._has_send_failed and now - self._feed_read_time > MAX_FAILURE_SECONDS
        if is_feed_unread and node.uses_startd_holds:
            findings.append(health.FEED_FINDING)
        if failure := node.claims.failure:
            node.claims.request_claim("", lambda _: None, is_urgent=False)
            if now - failure.start_time > MAX_FAILURE_SECONDS:
                findings.append(health.build_startd_finding(failure.cause))
        node.runtime_findings = findings
        self._log_new_errors([finding for finding in findings if finding.level == "error"], now)

    def _log_new_errors(self, errors: list[Finding], now: float) -> None:
        """Log each of `errors` once, MAX_FAILURE_SECONDS or more after a start or reconfig."""
        self._logged_errors = [error for error in self._logged_errors if error in errors]
        if self._address_time and now - self._address_change_time > MAX_FAILURE_SECONDS:
            for error in errors:
                if error not in self._logged_errors:
                    self._node.log(Event.NOT_ENFORCED, f"{error.problem} {error.fix}")
            self._logged_errors = errors

    def _send_ad(self) -> None:
        node = self._node
        errors = [finding for finding in node.health_errors if finding != health.FEED_FINDING]
        slot_types = {finding.slot_type for finding in errors}
        expiry_time = 0 if None in slot_types else round(time.time()) + HEALTH_LIFETIME_SECONDS
        is_read = node.environment.feed.send_health(
            expiry_time,
            sorted(filter(None, slot_types)),
            self._build_available_attributes(),
            update_collector=errors != self._sent_errors,
        )
        self._sent_errors, self._has_send_failed = errors if is_read else None, not is_read
        if is_read:
            self._feed_read_time = node.get_time()
            node.runtime_findings = [f for f in node.runtime_findings if f != health.FEED_FINDING]

    def _build_available_attributes(self) -> dict[str, Value]:
        config, attributes = self._node.config, dict[str, Value]()

        def format_amount(key: str, slot_id: str) -> str:
            amount = self._available.get(config.get_execute_directory(slot_id), {}).get(key)
            return "undefined" if amount is None else str(math.floor(amount / SPECS[key].scale))

        slot_ids = [re.sub(r"\D", "", name) for name in config.slot_execute_names]
        for key in {key for amounts in self._available.values() for key in amounts}:
            slots_by_amount: dict[str, list[str]] = {}
            for slot_id in slot_ids:
                slots_by_amount.setdefault(format_amount(key, slot_id), []).append(slot_id)
            cases = (
                f"member(MY.SlotID, {{{','.join(ids)}}}) ? {amount} : "
                for amount, ids in slots_by_amount.items()
            )
            text = "".join(cases) + format_amount(key, "")
            attributes[get_available_name(SPECS[key])] = Expression(text)
        return attributes
