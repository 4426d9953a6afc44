import threading
import time
from itertools import count

import pytest

from slotguard.linux.executor import ElasticExecutor


def test_hung_calls_do_not_block_later_ones():
    executor, release = ElasticExecutor(2, 0.001, max_call_seconds=3600), threading.Event()
    hung = [executor.submit(release.wait) for _ in range(10)]
    assert executor.submit(int, "7").result(timeout=60) == 7
    release.set()
    assert all(future.result(timeout=60) for future in hung)


def test_burst_of_calls_uses_few_threads_and_keeps_errors():
    executor = ElasticExecutor(2, 3600, max_call_seconds=3600)
    futures = [executor.submit(threading.get_ident) for _ in range(500)]
    assert len({future.result(timeout=60) for future in futures}) <= 3
    with pytest.raises(ZeroDivisionError):
        executor.submit(lambda: 1 / 0).result(timeout=60)


@pytest.fixture
def cpu_clock_reads(monkeypatch):
    """Each thread seems to have used CPU time since the last check. Released at each check."""

    def read_clock(_):
        reads.release()
        return next(ticks)

    reads, ticks = threading.Semaphore(0), count()
    monkeypatch.setattr(time, "clock_gettime", read_clock)
    return reads


def test_slow_calls_that_use_cpu_time_get_no_further_thread(cpu_clock_reads):
    executor, release = ElasticExecutor(2, 0.001, max_call_seconds=3600), threading.Event()
    slow = [executor.submit(release.wait) for _ in range(2)]
    queued = executor.submit(int, "7")
    for _ in range(20):
        assert not queued.done()
        assert cpu_clock_reads.acquire(timeout=10)
    release.set()
    assert all(future.result(timeout=60) for future in [*slow, queued])


@pytest.mark.usefixtures("cpu_clock_reads")
def test_endless_calls_that_use_cpu_time_do_not_block_later_ones():
    executor, release = ElasticExecutor(2, 0.001, max_call_seconds=0.01), threading.Event()
    for _ in range(4):
        executor.submit(release.wait)
    assert executor.submit(int, "7").result(timeout=60) == 7
    release.set()
