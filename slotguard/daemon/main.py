"""Start the daemon, and handle its signals, its sockets and systemd's watchdog."""

import asyncio
import gc
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from slotguard import SlotguardError, TemporaryError, __version__, paths
from slotguard.condor.config import Config
from slotguard.condor.feed import StartdFeed
from slotguard.condor.schedd import ScheddClient
from slotguard.condor.startd import StartdClient
from slotguard.daemon.heartbeat import Heartbeat
from slotguard.daemon.job import JobController
from slotguard.daemon.node import Environment, Node
from slotguard.daemon.notify import notify_systemd
from slotguard.daemon.publisher import Publisher
from slotguard.daemon.sampler import NodeSampler
from slotguard.daemon.sandbox_watcher import SandboxWatcher
from slotguard.daemon.server import Peer, Server
from slotguard.daemon.shutdown import release_jobs
from slotguard.daemon.spawn_watcher import SpawnWatcher
from slotguard.daemon.state_store import StateStore
from slotguard.daemon.status_service import StatusService
from slotguard.linux import cgroup, process
from slotguard.linux.executor import ElasticExecutor
from slotguard.model.events import Event
from slotguard.reporting.journal import Journal

# The unit's WatchdogSec is 60.
WATCHDOG_INTERVAL_SECONDS = 15.0
# The service is ready when the existing sandboxes are registered, unless a file system hangs.
SCAN_TIMEOUT_SECONDS, SCAN_POLL_SECONDS = 5.0, 0.02
# A query to the startd and a move between cgroups each keep a thread waiting.
WORKER_COUNT, WORKER_STALL_SECONDS, MAX_WORKER_CALL_SECONDS = 4, 0.1, 2.0
# For `explain` and reloads. Each hung call keeps its thread.
MAX_REQUEST_THREAD_COUNT = 1024
# By default a thread may withhold the GIL from a disk monitor for 5 ms.
GIL_SWITCH_INTERVAL_SECONDS = 0.0005
RELOAD_RETRY_SECONDS = 30.0  # after `condor_config_val` has failed
# How many processes, such as a site's own wrappers, may be between the starter and our wrapper.
MAX_WRAPPER_DEPTH = 4


class Daemon:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._tasks = asyncio.TaskGroup()
        self.watcher = SandboxWatcher(node)
        self._status = StatusService(node, self.watcher.jobs.values())
        self._publisher = Publisher(node, self._status)
        self._reload_requested = asyncio.Event()
        self._is_reload_explicit = False
        self._reload_waiters: list[asyncio.Event] = []

    async def run(self) -> NoReturn:
        node = self._node
        node.environment.sampler.attach(asyncio.get_running_loop())
        async with self._tasks:
            for path, mode in ((paths.PUBLIC_SOCKET, 0o666), (paths.ROOT_SOCKET, 0o600)):
                server = Server(path, mode, self._handle_request, node.log_exception)
                self._tasks.create_task(server.run())
            SpawnWatcher(node, self.watcher.jobs.values(), self.watcher.rescan_directories).start()
            self.watcher.start()
            deadline = node.get_time() + SCAN_TIMEOUT_SECONDS
            while self.watcher.is_busy and node.get_time() < deadline:
                await asyncio.sleep(SCAN_POLL_SECONDS)
            directories = ", ".join(sorted(map(str, node.config.execute_directories)))
            node.log(Event.STARTED, f"slotguard {__version__} watches {directories}")
            notify_systemd("READY=1")
            self._tasks.create_task(self._run_reloads())
            self._publisher.start()
            Heartbeat(node, self.watcher.jobs.values(), self._handle_reconfig).start()
            while True:
                if node.are_services_running:
                    notify_systemd("WATCHDOG=1", f"STATUS=Guarding {len(self.watcher.jobs)} jobs")
                await asyncio.sleep(WATCHDOG_INTERVAL_SECONDS)

    def request_reload(self) -> None:
        """All requests that arrive during a reload are served by one more."""
        self._is_reload_explicit = True
        self._reload_requested.set()

    def _handle_reconfig(self) -> None:
        self._publisher.resend_slots()
        self._reload_requested.set()

    async def _run_reloads(self) -> None:
        while await self._reload_requested.wait():
            self._reload_requested.clear()
            waiters, self._reload_waiters = self._reload_waiters, []
            is_explicit, self._is_reload_explicit = self._is_reload_explicit, False
            try:
                config = await asyncio.to_thread(Config.read)
                if is_explicit or not config.is_equivalent(self._node.config):
                    self._apply_config(config)
            except TemporaryError as error:
                self._node.refuse_settings(error)
                self._node.scope.call_later(RELOAD_RETRY_SECONDS, self.request_reload)
            except SlotguardError as error:
                self._node.refuse_settings(error)
            except Exception as error:
                self._node.log_exception(error)
            for waiter in waiters:
                waiter.set()

    def _apply_config(self, config: Config) -> None:
        is_valid = self._node.apply_config(config)
        self.watcher.rescan_directories()
        if is_valid:
            for job in self.watcher.jobs.values():
                job.reload_policy()
            self._node.log(Event.RELOADED, "Reloaded the settings")

    async def _handle_request(self, peer: Peer, request: list[str]) -> object:
        if request == ["confine"]:
            return await self._wait_for_limits(peer.pid)
        if request == ["reload"]:
            return {"error": "only root may reload"} if peer.uid else await self._reload_settings()
        return await self._status.handle_request(request, peer)

    async def _reload_settings(self) -> object:
        self._reload_waiters.append(is_done := asyncio.Event())
        self.request_reload()
        await is_done.wait()
        problem = self._node.settings_problem
        return {"error": f"keeping the last good settings: {problem}"} if problem else {}

    async def _register_sandbox(self, path: Path) -> JobController | None:
        results: asyncio.Queue[JobController | None] = asyncio.Queue()
        self.watcher.register_sandbox(path, results.put_nowait)
        return await results.get()

    async def _wait_for_limits(self, pid: int) -> bool:
        """The caller's job is that of the starter above it: the request names none."""
        for _ in range(MAX_WRAPPER_DEPTH):
            if not (caller := process.read_stat(pid)):
                break
            pid = caller.parent_pid
            for directory in self._node.config.execute_directories:
                if job := await self._register_sandbox(directory / f"dir_{pid}"):
                    with job.wait_for_limits((are_applied := asyncio.Event()).set):
                        return await are_applied.wait()
        return False


def check_requirements() -> None:
    if os.geteuid() != 0:
        raise SlotguardError("the daemon must run as root")
    if not cgroup.is_mounted():
        raise SlotguardError(f"cgroup v2 is not mounted on {cgroup.ROOT}")


def create_node() -> Node:
    journal, config = Journal(), Config.read()
    store = StateStore(paths.RUN_DIRECTORY, paths.STATE_DIRECTORY, process.get_uptime())
    executor = ElasticExecutor(WORKER_COUNT, WORKER_STALL_SECONDS, MAX_WORKER_CALL_SECONDS)
    sampler = NodeSampler(process.get_uptime, executor)
    feed = StartdFeed(paths.FEED_PATH, config.condor_uid)
    clients = (StartdClient(), ScheddClient(), feed)
    return Node(Environment(sampler, cgroup.ROOT, store, journal, *clients), config)


def stop_daemon(node: Node, exit_status: int) -> NoReturn:
    with suppress(Exception):  # systemd runs `slotguard release` next.
        release_jobs(cgroup.ROOT)
    node.environment.journal.flush()
    os._exit(exit_status)  # A thread may be blocked on a hung file system.


def run_daemon() -> NoReturn:
    check_requirements()
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    # Each job needs a few descriptors, and the usual soft limit is 1024.
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(MAX_REQUEST_THREAD_COUNT))
    daemon = Daemon(node := create_node())
    gc.freeze()  # A collection stops all threads, and need not traverse the modules.
    release_jobs(cgroup.ROOT)  # in case nothing cleaned up after the previous daemon
    loop.add_signal_handler(signal.SIGHUP, daemon.request_reload)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop_daemon, node, 0)
    try:
        loop.run_until_complete(daemon.run())
    except BaseException:
        sys.excepthook(*sys.exc_info())
    stop_daemon(node, 1)
