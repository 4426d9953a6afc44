"""An executor with few threads, in which a hung call delays no other for long."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

IDLE_TIMEOUT_SECONDS = 10.0
# A call that uses less of a core than this is blocked, or is polling.
MIN_CPU_RATIO = 0.01


@dataclass(slots=True, eq=False)
class RunningCall:
    clock_id: int  # of its thread's CPU time
    deadline: float
    cpu_seconds: float = -math.inf  # at the last check

    def has_stalled(self, interval_seconds: float) -> bool:
        previous, self.cpu_seconds = self.cpu_seconds, time.clock_gettime(self.clock_id)
        is_blocked = self.cpu_seconds - previous < MIN_CPU_RATIO * interval_seconds
        return is_blocked or time.monotonic() > self.deadline


class ElasticExecutor(Executor):
    """Runs `concurrency` calls at once, because more would only contend for the GIL.

    A call stops counting once it has been blocked for `stall_seconds`, or has lasted
    `max_call_seconds`. One thread is always free to notice that.
    """

    def __init__(self, concurrency: int, stall_seconds: float, max_call_seconds: float) -> None:
        self._concurrency, self._stall_seconds = concurrency, stall_seconds
        self._max_call_seconds = max_call_seconds
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._condition = threading.Condition(threading.Lock())
        self._counted_calls: set[RunningCall] = set()
        self._free_count = 0
        self._next_check_time = 0.0
        self._add_thread()

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._condition:
            self._queue.append((partial(fn, *args, **kwargs), future))
            self._condition.notify()
        return future

    def _add_thread(self) -> None:
        threading.Thread(target=self._run_worker, name="worker", daemon=True).start()
        self._free_count += 1

    def _run_worker(self) -> None:
        clock_id = time.pthread_getcpuclockid(threading.get_ident())
        while self._run_next_call(clock_id):
            pass

    def _run_next_call(self, clock_id: int) -> bool:
        """Return false if the thread should exit."""
        with self._condition:
            if not self._wait_for_call():
                self._free_count -= 1
                return False
            work, future = self._queue.popleft()
            call = RunningCall(clock_id, time.monotonic() + self._max_call_seconds)
            self._counted_calls.add(call)
            self._free_count -= 1
            if not self._free_count:
                with suppress(RuntimeError):  # The next call to start tries again.
                    self._add_thread()
            elif self._queue:
                self._condition.notify()
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        with self._condition:
            self._counted_calls.discard(call)
            self._free_count += 1
        return True

    def _discount_stalled_calls(self) -> None:
        seconds = self._stall_seconds
        self._counted_calls = {c for c in self._counted_calls if not c.has_stalled(seconds)}
        self._next_check_time = time.monotonic() + seconds

    def _wait_for_call(self) -> bool:
        while True:
            if self._queue:
                if len(self._counted_calls) < self._concurrency:
                    return True
                if (delay := self._next_check_time - time.monotonic()) > 0:
                    self._condition.wait(delay)
                else:
                    self._discount_stalled_calls()
            elif self._free_count <= self._concurrency + 1:
                self._condition.wait()
            else:
                is_idle = not self._condition.wait(IDLE_TIMEOUT_SECONDS) and not self._queue
                if is_idle and self._free_count > self._concurrency + 1:
                    return False
