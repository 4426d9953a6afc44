"""The daemon's node-wide parts, on the simulated node."""

import asyncio
import json
import os
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from unittest.mock import Mock

import pytest

from slotguard import SlotguardError, TemporaryError
from slotguard.condor.config import Config
from slotguard.daemon.main import Daemon
from slotguard.daemon.publisher import Publisher
from slotguard.daemon.sandbox_watcher import SandboxWatcher
from slotguard.daemon.server import Peer
from slotguard.daemon.shutdown import release_jobs
from slotguard.daemon.state_store import StateStore
from slotguard.daemon.status_service import StatusService
from slotguard.daemon.task_scope import TaskScope
from slotguard.disk.filesystem_monitor import LowSpaceEvent
from slotguard.model.units import MIB
from slotguard.paths import JOBS_UNIT_CGROUP

from .simulation import SLOT_DISK, SLOT_MEMORY


async def wait_until(predicate):
    async with asyncio.timeout(60):
        while not (result := predicate()):
            await asyncio.sleep(0.002)
    return result


@asynccontextmanager
async def run_event_loop(node, monkeypatch):
    """Replace the simulation's scheduling with the real event loop, threads and clock."""
    node.crash_daemon()
    monkeypatch.chdir(node.directory)  # A socket's path is limited to 108 bytes.
    for name in ("PUBLIC_SOCKET", "ROOT_SOCKET"):
        monkeypatch.setattr(f"slotguard.paths.{name}", type(node.directory)(name))
    with ThreadPoolExecutor() as executor:
        offset = node.now - time.monotonic()
        node.start_daemon(executor, lambda: time.monotonic() + offset)
        node.executor = Mock(queue=[])
        daemon = Daemon(node.daemon)
        task = asyncio.create_task(daemon.run())
        await wait_until(lambda: node.journal.find_entries("started") or task.done())
        try:
            yield daemon
            assert not task.done()
        finally:
            task.cancel()
            await asyncio.wait([task])
            node.controllers = daemon.watcher.jobs


async def send_request(line):
    reader, writer = await asyncio.open_unix_connection("ROOT_SOCKET")
    writer.write(line)
    response = json.loads(await reader.readline())
    writer.close()
    return response


def test_new_sandbox_is_found_limited_and_cleaned_up(node, monkeypatch):
    async def run_scenario():
        async with run_event_loop(node, monkeypatch) as daemon:
            job = node.submit_job().spawn()
            assert await daemon._handle_request(Peer(job.payload.stat.pid, 1), ["confine"])
            assert job.read_file("memory.max") == str(SLOT_MEMORY)
            assert not await daemon._handle_request(Peer(1, 1), ["confine"])
            (status,) = (await send_request(b"status\n"))["jobs"]
            assert (status["job"], status["limits"]["disk"]) == (job.job_id, SLOT_DISK)
            cgroup_path = job.payload.cgroup_path
            job.end("completed")
            await wait_until(lambda: not cgroup_path.exists())
            assert len(node.journal.find_entries("finished")) == 1

    asyncio.run(run_scenario())


def test_job_that_ends_while_daemon_is_down_gets_closing_record(node, monkeypatch):
    async def run_scenario():
        job = node.start_job()
        job.end("completed")
        async with run_event_loop(node, monkeypatch) as daemon:
            await wait_until(lambda: node.journal.find_entries("finished", job))
            while not node.journal.find_entries("orphan"):
                daemon.watcher.rescan_directories()
                await asyncio.sleep(0.002)

    asyncio.run(asyncio.wait_for(run_scenario(), 60))


def test_failed_request_affects_only_that_request(node, monkeypatch):
    async def run_scenario():
        async with run_event_loop(node, monkeypatch):
            with monkeypatch.context() as patch:
                patch.setattr(StatusService, "build_status", lambda _: 1 / 0)
                assert "the request failed" in (await send_request(b"status\n"))["error"]
            assert (await send_request(b"status\n"))["jobs"] == []

    asyncio.run(run_scenario())
    assert node.journal.entries.pop()["event"] == "fault"


def test_simultaneous_reloads_are_merged(node, monkeypatch):
    async def run_scenario():
        async with run_event_loop(node, monkeypatch) as daemon:
            for _ in range(40):
                daemon.request_reload()
            await wait_until(lambda: node.journal.find_entries("reloaded"))
            read_config.side_effect = SlotguardError("no answer")
            daemon.request_reload()
            await wait_until(lambda: node.journal.find_entries("bad_settings"))

    monkeypatch.setattr(Config, "read", read_config := Mock(return_value=node.config))
    asyncio.run(run_scenario())
    assert read_config.call_count == 2


def test_last_valid_settings_survive_reboot(node):
    node.set_settings(file_limit="7")
    node.set_settings(file_limt="8")
    node.crash_daemon()
    (node.directory / "run/settings").unlink()
    job = node.start_daemon().start_job()
    assert (job.status.limits["files"], "FILE_LIMT" in node.daemon.settings_problem) == (7, True)


def test_second_daemon_may_retry(node):
    with pytest.raises(TemporaryError, match="another slotguard daemon"):
        StateStore(node.directory / "run", node.directory / "state", 0)


def test_slot_attributes_are_sampled_when_sent(node):
    jobs = [node.start_job() for _ in range(3)]
    node.advance_clock(35)  # The next periodic sample is then 15 s away.
    Publisher(node.daemon, StatusService(node.daemon, node.controllers.values())).start()
    jobs[2].use_disk(10 * MIB)
    node.advance_clock(5)
    assert node.fed_attributes["slot1_3@node"]["SlotguardDiskUsage"] == 10 * 1024
    jobs[2].end("completed")
    node.advance_clock(20)
    assert node.fed_attributes["slot1_3@node"]["SlotguardJobId"] is None


def test_unwritable_metrics_file_is_logged_once_and_retried(node):
    path = node.directory / "metrics/slotguard.prom"
    node.set_settings(metrics_file=str(path))
    node.start_job()
    Publisher(node.daemon, StatusService(node.daemon, node.controllers.values())).start()
    node.advance_clock(40)
    path.parent.mkdir()
    node.advance_clock(20)
    assert 'slotguard_jobs{state="running"} 1' in path.read_text()
    assert len(node.journal.find_entries("bad_settings")) == 1


def test_low_space_entry_names_largest_sandbox(node):
    node.start_job().use_disk(MIB)
    node.filesystem.on_low_space(LowSpaceEvent("disk", MIB, 100 * MIB))
    (entry,) = node.journal.find_entries("disk_shortage")
    assert "(job 1.0 of alice) 1 MiB" in entry["message"]


def test_release_for_good_removes_aggregate_limit_and_controllers(node):
    node.set_settings(burst="true")
    parent_path = node.start_job().payload.cgroup_path.parent
    node.crash_daemon()
    assert (parent_path / "memory.max").read_text() != "max"
    release_jobs(node.cgroup_root, remove_all_limits=True)
    assert (parent_path / "memory.max").read_text() == "max"
    assert "-memory" in (node.cgroup_root / JOBS_UNIT_CGROUP / "cgroup.subtree_control").read_text()


def test_scope_closes_descriptors_only_after_its_background_calls(node):
    scope, calls = TaskScope(node.sampler, pytest.fail), []
    child = scope.create_child()
    scope.exit_stack.callback(os.close, event_fd := os.eventfd(1))
    scope.exit_stack.callback(calls.append, "closed")
    child.run_in_thread(lambda: calls.append("work"), calls.append)
    child.watch_once(event_fd, select.EPOLLIN, lambda: calls.append("event"))
    scope.close()
    assert calls == []
    node.advance_clock(1)
    assert calls == ["work", "closed"]


def test_failed_background_call_is_retried_with_backoff(node):
    errors, results = [], []
    work = Mock(side_effect=[OSError(), OSError(), "result"])
    TaskScope(node.sampler, errors.append).run_in_thread(work, results.append)
    node.advance_clock(0.7)
    assert (len(errors), results) == (2, [])
    node.advance_clock(0.1)
    assert results == ["result"]


def test_failed_error_report_stops_no_other_callback(node):
    calls, scope = [], TaskScope(node.sampler, Mock(side_effect=ValueError))
    scope.call_later(1, Mock(side_effect=[OSError(), None]))
    scope.call_later(1, lambda: calls.append("other"))
    node.advance_clock(2)
    assert calls == ["other"]


def test_periodic_cleanup_finds_spawn_whose_event_was_missed(node):
    job = node.submit_job()
    node.advance_clock(1)
    node.listeners.clear()
    job.spawn()
    watcher = SandboxWatcher(node.daemon)
    watcher.jobs = node.controllers
    watcher.start()
    node.advance_clock(1)
    assert job.read_file("memory.max") == str(SLOT_MEMORY)
