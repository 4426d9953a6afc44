"""One deadline heap and one epoll set for all jobs on the node."""

import asyncio
import heapq
import math
import os
import select
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from itertools import count

# After this time, posted callbacks yield to events, signals and systemd's watchdog.
MAX_BATCH_SECONDS = 0.1

type Callback = Callable[[], None]


class NodeSampler:
    """Callbacks run on one thread, and must not raise: `TaskScope` wraps them."""

    def __init__(self, clock: Callable[[], float], executor: Executor) -> None:
        self.get_time = clock
        self._executor = executor
        self._deadlines: list[tuple[float, int]] = []  # with the ids of cancelled timers too
        self._timers: dict[int, Callback] = {}
        self._timer_ids = count()
        self._watches: dict[int, Callback] = {}
        self._posted: deque[Callback] = deque()
        self._batch_remainder = 0  # the number of posted callbacks to run before the next timers
        self._is_running = False
        self._epoll = select.epoll()
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._wake_fd, select.EPOLLIN)

    def close(self) -> None:
        self._epoll.close()
        os.close(self._wake_fd)

    def call_at(self, deadline: float, callback: Callback) -> Callback:
        """Return a function that cancels the call."""
        if len(self._deadlines) > 2 * len(self._timers) + 64:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self._timers)
        self._timers[timer_id := next(self._timer_ids)] = callback
        heapq.heappush(self._deadlines, (deadline, timer_id))
        if not self._is_running:
            os.eventfd_write(self._wake_fd, 1)
        return partial(self._cancel_timer, timer_id)

    def watch_once(self, fd: int, events: int, callback: Callback) -> Callback:
        """Return a function that cancels the watch. Call it before `fd` is closed."""
        self._epoll.register(fd, events)
        self._watches[fd] = callback
        return partial(self._cancel_watch, fd, callback)

    def post(self, callback: Callback) -> None:
        """Safe to call from any thread."""
        self._posted.append(callback)
        os.eventfd_write(self._wake_fd, 1)

    def run_in_thread[T](
        self, work: Callable[[], T], callback: Callable[[Future[T]], None]
    ) -> None:
        future = self._executor.submit(work)
        future.add_done_callback(lambda done: self.post(partial(callback, done)))

    def run_ready(self) -> float:
        """Run each callback that is due. Return the next deadline."""
        self._is_running = True
        # Callbacks first: one of them may close a descriptor, and another reuse its number.
        ready = [(fd, self._watches.get(fd)) for fd, _ in self._epoll.poll(0)]
        for fd, callback in ready:
            if fd == self._wake_fd:
                os.eventfd_read(fd)
            elif callback and self._watches.get(fd) is callback:
                self._cancel_watch(fd, callback)
                callback()
        self._run_posted_batch()
        if not self._batch_remainder:
            self._run_due_timers()
        if self._posted:
            os.eventfd_write(self._wake_fd, 1)
        while self._deadlines and self._deadlines[0][1] not in self._timers:
            heapq.heappop(self._deadlines)
        self._is_running = False
        return self._deadlines[0][0] if self._deadlines else math.inf

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        """Have `loop` call `run_ready` whenever a callback is due."""
        timer: asyncio.TimerHandle | None = None

        def run() -> None:
            nonlocal timer
            if timer:
                timer.cancel()
            deadline = self.run_ready()
            timer = loop.call_later(deadline - self.get_time(), run) if self._deadlines else None

        loop.add_reader(self._epoll, run)

    def _run_posted_batch(self) -> None:
        end_time = self.get_time() + MAX_BATCH_SECONDS
        self._batch_remainder = self._batch_remainder or len(self._posted)
        while self._batch_remainder and self.get_time() <= end_time:
            self._batch_remainder -= 1
            self._posted.popleft()()

    def _run_due_timers(self) -> None:
        # A timer that a callback sets waits for the next call, so that events are not starved.
        now, due_ids = self.get_time(), []
        while self._deadlines and self._deadlines[0][0] <= now:
            due_ids.append(heapq.heappop(self._deadlines)[1])
        for timer_id in due_ids:
            if timer := self._timers.pop(timer_id, None):
                timer()

    def _cancel_timer(self, timer_id: int) -> None:
        self._timers.pop(timer_id, None)

    def _cancel_watch(self, fd: int, callback: Callback) -> None:
        if self._watches.get(fd) is callback:
            del self._watches[fd]
            self._epoll.unregister(fd)
