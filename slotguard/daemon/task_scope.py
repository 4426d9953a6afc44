"""Timers, watches and background calls that end together, and the descriptors that they use."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial

from slotguard.daemon.sampler import Callback, NodeSampler

MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 60.0


def get_retry_delay(failure_count: int) -> float:
    return min(MIN_RETRY_SECONDS * 2.0 ** min(failure_count, 16), MAX_RETRY_SECONDS)


class TaskScope:
    """A callback that raises is reported to `on_error`, and retried with backoff.

    Each task has a `key`, by default its callback. A new task replaces one with the same key.
    """

    def __init__(self, sampler: NodeSampler, on_error: Callable[[Exception], None]) -> None:
        self._sampler, self._on_error = sampler, on_error
        self.exit_stack = ExitStack()
        self.is_closed = False
        self._cancellers: dict[object, Callback] = {}
        self._failure_counts: dict[object, int] = {}
        self._blocker_count = 0  # background calls and child scopes that may use `exit_stack`

    def create_child(self) -> "TaskScope":
        """The child closes with this scope, and before this scope's `exit_stack`."""
        child = TaskScope(self._sampler, self._on_error)
        self._cancellers[child] = child.close
        self._blocker_count += 1
        child.exit_stack.callback(self._remove_child, child)
        return child

    def call(self, callback: Callback, key: object = None) -> None:
        if self.is_closed:
            return
        self.cancel(key := key or callback, keep_failures=True)
        try:
            callback()
        except Exception as error:
            self._retry(error, callback, key)
        else:
            self._failure_counts.pop(key, None)

    def call_at(self, deadline: float, callback: Callback, key: object = None) -> None:
        self._register(partial(self._sampler.call_at, deadline), callback, key)

    def call_later(self, delay_seconds: float, callback: Callback, key: object = None) -> None:
        self.call_at(self._sampler.get_time() + delay_seconds, callback, key)

    def watch_once(self, fd: int, events: int, callback: Callback) -> None:
        self._register(partial(self._sampler.watch_once, fd, events), callback, None)

    def post(self, callback: Callback) -> None:
        """Safe to call from any thread."""
        self._sampler.post(partial(self.call, callback))

    def run_in_thread[T](
        self, work: Callable[[], T], callback: Callable[[T], None], failure_count: int = 0
    ) -> None:
        """`callback` gets the result of `work`, unless the scope has closed."""

        def finish(future: Future[T]) -> None:
            if not isinstance(error := future.exception(), Exception):
                self.call(partial(callback, future.result()))
            elif not self.is_closed:
                retry = partial(self.run_in_thread, work, callback, failure_count + 1)
                self.call_later(get_retry_delay(failure_count), retry)
                self._report_error(error)
            self._remove_blocker()

        if not self.is_closed:
            self._sampler.run_in_thread(work, finish)
            self._blocker_count += 1

    def cancel(self, key: object, keep_failures: bool = False) -> None:
        if canceller := self._cancellers.pop(key, None):
            canceller()
        if not keep_failures:
            self._failure_counts.pop(key, None)

    def close(self) -> None:
        """Cancel all tasks. `exit_stack` closes once no background call is left."""
        if not self.is_closed:
            self.is_closed = True
            self._blocker_count += 1
            while self._cancellers:
                self._cancellers.popitem()[1]()
            self._failure_counts.clear()
            self._remove_blocker()

    def _register(
        self, register: Callable[[Callback], Callback], callback: Callback, key: object
    ) -> None:
        if not self.is_closed:
            self.cancel(key := key or callback, keep_failures=True)
            self._cancellers[key] = register(partial(self.call, callback, key))

    def _retry(self, error: Exception, callback: Callback, key: object) -> None:
        failure_count = self._failure_counts.get(key, 0)
        self._failure_counts[key] = failure_count + 1
        self.call_later(get_retry_delay(failure_count), callback, key)
        self._report_error(error)

    def _report_error(self, error: Exception) -> None:
        with suppress(Exception):  # The sampler must go on to other jobs' callbacks.
            self._on_error(error)

    def _remove_child(self, child: "TaskScope") -> None:
        self._cancellers.pop(child, None)
        self._remove_blocker()

    def _remove_blocker(self) -> None:
        self._blocker_count -= 1
        if self.is_closed and not self._blocker_count:
            try:
                self.exit_stack.close()
            except Exception as error:
                self._report_error(error)
