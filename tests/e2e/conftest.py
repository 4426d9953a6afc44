"""Fixtures that run one guest at a time.

Each test module's `CONFIG` is applied, and its jobs run concurrently.
"""

from contextlib import nullcontext

import pytest

from tests.node.image import RELEASES
from tests.node.pool import Pool

MAX_CONCURRENT_JOBS = 14


def pytest_generate_tests(metafunc):
    metafunc.parametrize("booted_pool", RELEASES, indirect=True, scope="session")


@pytest.fixture(scope="session")
def booted_pool(request):
    with Pool(request.param, request.config.getoption("old_kernel")) as pool:
        pool.daemon_enabled = not request.config.getoption("unguarded")
        pool.set_up()
        yield pool


@pytest.fixture(scope="module", autouse=True)
def pool(booted_pool, request):
    config = getattr(request.module, "CONFIG", None)
    booted_pool.submitted_jobs = {}
    previous_fault_count = len(booted_pool.read_journal("fault"))
    with booted_pool.override_config(config) if config else nullcontext():
        yield booted_pool
        booted_pool.remove_all_jobs()
    assert booted_pool.read_journal("fault")[previous_fault_count:] == []


@pytest.fixture
def job(pool, request):
    """Return this test's job, and submit the jobs of the following tests in advance."""
    items = request.session.items
    for item in items[items.index(request.node) :][:MAX_CONCURRENT_JOBS]:
        parameters = item.callspec.params if item.module is request.module else {}
        if "job" not in parameters:
            break
        if item not in pool.submitted_jobs:
            pool.submitted_jobs[item] = parameters["job"].submit_job(pool)
    return pool.submitted_jobs[request.node]
