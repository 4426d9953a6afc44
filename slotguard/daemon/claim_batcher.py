"""Batch the queries to the startd, whose work for each one grows with its number of slots."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from slotguard import SlotguardError
from slotguard.condor.claim import Claim
from slotguard.daemon.task_scope import TaskScope

# A request that is not urgent waits this long for others, and a job that ends sooner needs none.
BATCH_DELAY_SECONDS = 10.0

type ClaimCallback = Callable[[Claim | Exception], None]


class Request(NamedTuple):
    slot: str
    deadline: float


class Failure(NamedTuple):
    start_time: float
    cause: str


type Requests = dict[ClaimCallback, Request]


class ClaimBatcher:
    """One query runs at a time. It starts at the earliest deadline, and serves all requests."""

    def __init__(
        self,
        scope: TaskScope,
        clock: Callable[[], float],
        query_claims: Callable[[Collection[str]], dict[str, Claim]],
    ) -> None:
        self._scope, self._clock, self._query_claims = scope, clock, query_claims
        self._requests: Requests = {}
        self.is_querying = False
        self.failure: Failure | None = None  # while every query fails

    def request_claim(self, slot: str, callback: ClaimCallback, is_urgent: bool) -> None:
        """The result is never older than the request. `callback` must not raise."""
        deadline = self._clock() + (0 if is_urgent else BATCH_DELAY_SECONDS)
        self._requests[callback] = Request(slot, deadline)
        self._schedule_query()

    def expedite_request(self, callback: ClaimCallback) -> None:
        """Does nothing if its query has started."""
        if request := self._requests.get(callback):
            self.request_claim(request.slot, callback, is_urgent=True)

    def cancel_request(self, callback: ClaimCallback) -> None:
        if self._requests.pop(callback, None):
            self._schedule_query()

    def _schedule_query(self) -> None:
        if self._requests and not self.is_querying:
            deadline = min(request.deadline for request in self._requests.values())
            self._scope.call_at(deadline, self._start_query)
        else:
            self._scope.cancel(self._start_query)

    def _start_query(self) -> None:
        requests = self._requests
        query = partial(self._try_query, {request.slot for request in requests.values()})
        self._scope.run_in_thread(query, partial(self._deliver, requests))
        self._requests, self.is_querying = {}, True

    def _try_query(self, slots: Collection[str]) -> dict[str, Claim] | Exception:
        try:
            return self._query_claims(slots)
        except Exception as error:
            return error

    def _deliver(self, requests: Requests, result: dict[str, Claim] | Exception) -> None:
        self.is_querying = False
        is_failed = isinstance(result, Exception)
        self.failure = (self.failure or Failure(self._clock(), str(result))) if is_failed else None
        self._schedule_query()
        for callback, (slot, _) in requests.items():
            missing = SlotguardError(f"it shows no job in {slot or 'its slot'}")
            answer = result if isinstance(result, Exception) else result.get(slot) or result.get("")
            # Posted, so that the event loop can yield between the callbacks of a full node.
            self._scope.post(partial(callback, answer or missing))
