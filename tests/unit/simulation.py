"""A simulated execute node: a cgroup tree of plain files, a process table, HTCondor and a clock.

The daemon's own classes run on it unchanged, in one thread, and touch nothing outside `directory`.
"""

import errno
import os
import shutil
import signal
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from slotguard import TemporaryError
from slotguard.condor.claim import Claim
from slotguard.condor.config import Config
from slotguard.condor.sandbox import Sandbox
from slotguard.condor.starter import Starter
from slotguard.daemon.job import JobController
from slotguard.daemon.node import Environment, Node
from slotguard.daemon.sampler import NodeSampler
from slotguard.daemon.shutdown import release_jobs
from slotguard.daemon.spawn_watcher import SpawnWatcher
from slotguard.daemon.state_store import StateStore
from slotguard.daemon.status_service import build_job_status
from slotguard.disk.mount_table import Location
from slotguard.disk.scan_schedule import DiskLimits
from slotguard.disk.usage_estimator import DiskUsage
from slotguard.health import HOLD_LATENCY_MACROS, REQUIRED_HOLD_MACROS
from slotguard.linux import memory, mounts, process
from slotguard.linux.cgroup import Cgroup
from slotguard.linux.process import ProcessStat
from slotguard.linux.process_events import PROC_EVENT_FORK, PROC_EVENT_UID, ProcessEvent
from slotguard.model.units import GIB, MIB
from slotguard.paths import JOBS_UNIT_CGROUP
from slotguard.policy.settings import Definition

SLOT_MEMORY, SLOT_DISK, NODE_MEMORY = 128 * MIB, 40 * MIB, 8 * GIB
CONDOR_UID, JOB_UID = 64000, 64001
DEVICE = "8:0"
DROP_IN_CONFIG = dict.fromkeys(
    ("SLOTGUARDHOLDS", *REQUIRED_HOLD_MACROS, *HOLD_LATENCY_MACROS), "SlotguardHeldRun"
)
CGROUP_FILES = {
    **dict.fromkeys(("memory.max", "memory.high", "memory.swap.max", "pids.max"), "max"),
    **dict.fromkeys(("cgroup.max.descendants", "cgroup.max.depth"), "max"),
    **dict.fromkeys(("cgroup.freeze", "memory.low", "memory.swap.current", "pids.current"), "0"),
    **dict.fromkeys(("cgroup.procs", "cgroup.subtree_control", "io.max", "cpu.stat"), ""),
    **dict.fromkeys(
        ("memory.stat", "memory.events.local", "cpu.weight", "memory.current", "io.stat"), ""
    ),
    "cpu.max": "max 100000",
    "cgroup.controllers": "cpu io memory pids",
}


class Blocked(BaseException):
    """Raised by a call that would block. `ManualExecutor` runs it again later."""


class ManualExecutor:
    def __init__(self):
        self.queue = []

    def submit(self, work):
        self.queue.append((work, future := Future()))
        return future

    def run_pending(self):
        """Return whether any call finished."""
        queue, self.queue, has_finished = self.queue, [], False
        for work, future in queue:
            try:
                future.set_result(work())
            except Blocked:
                self.queue.append((work, future))
                continue
            except Exception as error:
                future.set_exception(error)
            has_finished = True
        return has_finished


class RecordingJournal:
    def __init__(self):
        self.entries, self.event_counts = [], Counter()

    def log(self, event, message, **fields):
        self.entries.append({"event": event.public_name, "message": message, **fields})

    def find_entries(self, event, job=None):
        return [
            entry
            for entry in self.entries
            if entry["event"] == event and (not job or entry.get("job") == job.job_id)
        ]


class FakeSandboxMonitor:
    """Reports synchronously, as `SandboxMonitor` would from a disk thread.

    `tree` has the `disk_bytes` and the `file_count`.
    """

    def __init__(self, tree, listener):
        self.tree, self.listener = tree, listener
        self.limits = self.growth_limits = DiskLimits()
        self.is_removed, self._peak_bytes = False, 0
        open_files = SimpleNamespace(sandbox_location=Location((8, 0), b"/sandbox/"))
        self.estimator = SimpleNamespace(tree=SimpleNamespace(), open_files=open_files)

    peak_bytes = property(lambda self: max(self._peak_bytes, self.tree.disk_bytes))
    usage = property(lambda self: DiskUsage(self.tree.disk_bytes, self.tree.file_count))

    def get_external_sizes(self):
        return {}

    def list_largest_files(self, _):
        return [("data", self.tree.disk_bytes)]

    def set_limits(self, limits, _):
        self.limits = limits
        self.request_scan()

    def request_scan(self):
        self._peak_bytes = self.peak_bytes
        if self.limits.is_exceeded_by(self.usage):
            self.limits = DiskLimits()
            self.listener.on_violation(self.usage)
        if self.growth_limits.is_exceeded_by(self.usage):
            self.growth_limits = DiskLimits()
            self.listener.on_growth()


class FakeProcessEventListener:
    def __init__(self):
        self.events, self.has_overflowed = [], False
        self._fd = os.eventfd(0, os.EFD_SEMAPHORE)

    def fileno(self):
        return self._fd

    def close(self):
        os.close(self._fd)

    def read_events(self, max_count):
        events, self.events = self.events[:max_count], self.events[max_count:]
        for _ in events:
            os.eventfd_read(self._fd)
        has_overflowed, self.has_overflowed = self.has_overflowed, False
        return events, has_overflowed


@dataclass
class FakeProcess:
    stat: ProcessStat
    uid: int
    cgroup_path: Path
    exit_fd: int
    files: dict


class SimulatedJob:
    def __init__(self, node, number, has_htcondor_cgroup, attributes):
        self.node, self.has_htcondor_cgroup = node, has_htcondor_cgroup
        self.job_id, self.slot = f"{number}.0", f"slot1_{number}"
        self.attributes, self.slot_attributes = attributes, ""
        environment = f"_CONDOR_EXECUTE={node.execute_directory}\0".encode()
        files = {"cmdline": f"condor_starter\0-a\0{self.slot}\0".encode(), "environ": environment}
        self.starter = node.create_process(1, 0, node.starter_cgroup_path, files)
        self.sandbox_path = node.execute_directory / f"dir_{self.starter.stat.pid}"
        self.sandbox_path.mkdir()
        self.write_ads(SLOT_DISK)
        self.payload = self.monitor = self.outcome = self.hold_request = None
        self.container = self.layer = None
        self.ignores_quit = False
        self.disk_bytes, self.file_count, self.signals = 0, 1, []

    def write_ads(self, disk_bytes, memory_mib=128, owner="alice", extra_slot_lines=""):
        slot_ad = f'Name = "{self.slot}@node"\nMemory = {memory_mib}\nDisk = {disk_bytes // 1024}\n'
        (self.sandbox_path / ".machine.ad").write_text(f"{slot_ad}Cpus = 1\n{extra_slot_lines}")
        attributes = self._format_job_attributes(owner).split("; ")
        (self.sandbox_path / ".job.ad").write_text("\n".join([*attributes, ""]))
        self.node.ad_change_time = self.node.now - 0.001

    def _format_job_attributes(self, owner="alice"):
        identity = f'ClusterId = {self.job_id[:-2]}; ProcId = 0; Owner = "{owner}"'
        return f"{identity}; RequestDisk = {SLOT_DISK // 1024}; {self.attributes}"

    def build_claim(self):
        slot_ad = f'Name = "{self.slot}@node"; Memory = 128; Disk = {SLOT_DISK // 1024}; Cpus = 1'
        return Claim(
            slot=f"{self.slot}@node",
            job_id=self.job_id,
            started=1,
            owner="alice",
            schedd="submit",
            startd_holds=self.node.has_drop_in,
            held_run=f"{self.job_id}@1" if self.hold_request else "",
            slot_ad=f"[ {slot_ad}; {self.slot_attributes} ]",
            job_ad=f"[ {self._format_job_attributes()} ]",
        )

    @property
    def controller(self):
        return self.node.controllers[self.sandbox_path]

    @property
    def status(self):
        self.controller.resources.sample_usage()
        return build_job_status(self.controller, self.node.now)

    def spawn(self, uid=JOB_UID):
        path = self.node.starter_cgroup_path
        if self.has_htcondor_cgroup:
            name = f"{str(self.node.execute_directory).replace('/', '_')}_{self.slot}@node.slice"
            path = self.node.create_cgroup(path.parent / "htcondor" / name)
            (path / "memory.max").write_text(str(SLOT_MEMORY))
        self.spawn_child(uid, path, {}, is_payload=True)
        return self

    def spawn_container(self):
        """The payload is the `docker` client, and `container` is the container's first process."""
        node, name = self.node, f"HTCJob1_0_{self.slot}_PID{self.starter.stat.pid}"
        path = node.create_cgroup(node.cgroup_root / f"system.slice/docker-{'a' * 64}.scope")
        (path / "memory.max").write_text(str(SLOT_MEMORY))
        self.layer = SimpleNamespace(path=node.directory / "upper", disk_bytes=0, file_count=1)
        self.layer.path.mkdir()
        mount = f"1 0 0:9 / / rw - overlay overlay rw,upperdir={self.layer.path},workdir=/w\n"
        self.container = node.create_process(1, JOB_UID, path, {"mountinfo": mount.encode()})
        node.containers[name] = {"Id": "a" * 64, "State": {"Pid": self.container.stat.pid}}
        files = {"cmdline": f"/usr/bin/docker\0start\0-a\0{name}\0".encode()}
        self.spawn_child(CONDOR_UID, node.starter_cgroup_path, files, is_payload=True)
        return self

    def spawn_child(self, uid, cgroup_path, files, is_payload=False):
        child = self.node.create_process(self.starter.stat.pid, uid, cgroup_path, files)
        self.payload = child if is_payload else self.payload
        self.node.send_process_event(PROC_EVENT_UID, child.stat.pid)
        return child

    def exit_payload(self):
        if payload := self.payload:
            self.payload = None
            self.node.end_process(payload)
            if self.has_htcondor_cgroup:
                self.node.remove_cgroup(payload.cgroup_path)

    def end(self, outcome):
        self.outcome = self.outcome or outcome
        self.exit_payload()
        self.node.end_process(self.starter)

    @property
    def cgroup_path(self):
        return (self.container or self.payload).cgroup_path

    def read_file(self, name):
        return (self.cgroup_path / name).read_text()

    def write_file(self, name, value):
        (self.cgroup_path / name).write_text(str(value))

    @property
    def is_frozen(self):
        return bool(self.payload) and self.read_file("cgroup.freeze") == "1"

    @property
    def is_throttled(self):
        return bool(self.payload) and self.read_file("cpu.max") == "1000 1000000"

    def use_disk(self, disk_bytes):
        self.disk_bytes = disk_bytes
        if self.monitor and not self.monitor.is_removed:
            self.monitor.request_scan()

    def use_memory(self, resident_bytes, oom_count=0, raises_event=True):
        self.write_file("memory.stat", f"anon {resident_bytes} active_anon {resident_bytes}")
        self.write_file("memory.current", resident_bytes)
        (self.cgroup_path.parent / "cpu.stat").write_text(f"usage_usec {self.node.now * 1e6:.0f}")
        self.write_file("memory.events.local", f"high 1\noom {oom_count}")
        for event_fd in self.node.event_fds.get(self.cgroup_path, ()) if raises_event else ():
            os.eventfd_write(event_fd, 1)

    def use_processes(self, process_count):
        self.node.fork_count += process_count
        self.node.send_process_event(PROC_EVENT_FORK, self.payload.stat.pid)
        self.write_file("pids.current", process_count)


class SimulatedNode:
    """Also stands in for the startd, its feed and the schedd."""

    def __init__(self, directory, patch, **settings):
        self.directory, self.cgroup_root = directory, directory / "cgroup"
        self.execute_directory = directory / "execute"
        self.execute_directory.mkdir()
        self.now, self.fork_count = 1000.0, 0
        self.jobs, self.controllers, self.processes = [], {}, {}
        self.xattrs, self.event_fds, self.fed_attributes = {}, {}, {}
        self.containers, self.sent_signals = {}, []
        self.suspension_requests = []
        self.meminfo = {"MemTotal": NODE_MEMORY, "MemAvailable": NODE_MEMORY // 2}
        self.failing_operations, self.query_times = set(), []
        self.is_startd_running = self.has_drop_in = self.schedd_holds = True
        self.journal, self.daemon, self._is_crashing = RecordingJournal(), None, False
        self.on_cgroup_write = lambda: None
        self._pids = count(5_000_000)  # above any real pid
        self.starter_cgroup_path = self.cgroup_root / "system.slice/condor.service/leaf"
        for path in (self.starter_cgroup_path, self.cgroup_root / JOBS_UNIT_CGROUP):
            self.create_cgroup(path)
        (self.cgroup_root / "system.slice/cgroup.subtree_control").write_text("cpu io memory pids")
        self.extra_config = DROP_IN_CONFIG
        self.set_settings(**settings)
        self._patch_kernel(patch)

    # The kernel.

    def _patch_kernel(self, patch):
        write_file, create_child = Cgroup.write, Cgroup.create_child
        watch_once = NodeSampler.watch_once

        def write(cgroup, name, value):
            self._check_failure(name)
            if name == "cgroup.procs" and int(value) in self.processes:
                self._move_process(self.processes[int(value)], cgroup.path)
            elif not self._is_crashing:
                write_file(cgroup, name, value)
                self.on_cgroup_write()

        def create_populated_child(cgroup, name):
            self._check_failure("mkdir")
            self.create_cgroup(cgroup.path / name)
            return create_child(cgroup, name)

        def watch_event_file(sampler, fd, events, callback):
            """epoll refuses a plain file, so an eventfd takes the place of memory.events.local."""
            if not (path := Path(os.readlink(f"/proc/self/fd/{fd}"))).is_absolute():
                return watch_once(sampler, fd, events, callback)
            self.event_fds.setdefault(path.parent, []).append(event_fd := os.eventfd(0))
            cancel_watch = watch_once(sampler, event_fd, 1, callback)

            def cancel():
                cancel_watch()
                self.event_fds[path.parent].remove(event_fd)
                os.close(event_fd)

            return cancel

        def set_xattr(cgroup, name, value):
            if cgroup.has_file("cgroup.procs") and not self._is_crashing:
                self.xattrs.setdefault(cgroup.path, {})[name] = value

        def get_xattr(cgroup, name):
            is_open = cgroup.has_file("cgroup.procs")
            return self.xattrs.get(cgroup.path, {}).get(name) if is_open else None

        def get_field(name, default=None):
            return lambda pid: getattr(self.processes.get(pid), name, default)

        def open_pidfd(stat):
            return os.dup(self.processes[stat.pid].exit_fd) if stat.pid in self.processes else None

        def list_children(pid):
            return [p.stat.pid for p in self.processes.values() if p.stat.parent_pid == pid]

        def read_file(pid, name):
            return self.processes[pid].files.get(name, b"") if pid in self.processes else b""

        replacements = {
            Cgroup: {
                "write": write,
                "create_child": create_populated_child,
                "get_xattr": get_xattr,
                "set_xattr": set_xattr,
                "list_xattrs": lambda c: {
                    name for name, value in self.xattrs.get(c.path, {}).items() if value is not None
                },
                "send_signal": lambda c, number: self.sent_signals.append((c.path, number)),
                "remove": lambda cgroup: self.remove_cgroup(cgroup.path),
            },
            NodeSampler: {"watch_once": watch_event_file},
            process: {
                "read_stat": get_field("stat"),
                "read_real_uid": get_field("uid"),
                "read_cgroup_path": get_field("cgroup_path"),
                "read_link": lambda *_: "",
                "set_oom_score": lambda pid, score: self.processes[pid].files.update(oom=score),
                "send_signal": lambda stat, number: self.sent_signals.append((stat.pid, number)),
                "open_pidfd": open_pidfd,
                "list_children": list_children,
                "read_file": read_file,
            },
            memory: {
                "read_meminfo_bytes": lambda name: self.meminfo.get(name, 0),
                "read_node_pressure": lambda: (0, 0),
            },
            mounts: {"find_block_device": lambda *_: DEVICE},
        }
        for target, attributes in replacements.items():
            for name, replacement in attributes.items():
                patch.setattr(target, name, replacement)
        patch.setattr("slotguard.condor.docker.inspect_container", self._inspect_container)
        (self.directory / "units").mkdir()
        patch.setattr("slotguard.linux.scope_drop_in.UNIT_DIRECTORY", self.directory / "units")
        counter = SimpleNamespace(read_total=lambda: self.fork_count, close=lambda: None)
        patch.setattr("slotguard.resources.processes.ForkCounter", lambda: counter)
        patch.setattr(
            "slotguard.condor.starter.os",
            SimpleNamespace(kill=self._send_signal, fsdecode=os.fsdecode),
        )
        for module in ("daemon.spawn_watcher", "resources.processes"):
            patch.setattr(f"slotguard.{module}.ProcessEventListener", self._create_listener)
        patch.setattr("slotguard.condor.sandbox.convert_to_uptime", lambda _: self.ad_change_time)
        filesystems = "slotguard.resources.disk.filesystems"
        patch.setattr(f"{filesystems}.FilesystemMonitor", self._create_filesystem_monitor)
        patch.setattr(f"{filesystems}.MonitorThreads", lambda monitor: monitor)

    def send_process_event(self, event_type, pid):
        if self.daemon and (listener := self.listeners.get(event_type)):
            listener.events.append(ProcessEvent(pid, 0))
            os.eventfd_write(listener.fileno(), 1)

    def _inspect_container(self, name):
        self._check_failure("dockerd")
        return self.containers[name]

    def _create_listener(self, event_type, buffer_bytes=None):
        self._check_failure("connector")
        self.listeners[event_type] = FakeProcessEventListener()
        return self.listeners[event_type]

    def _check_failure(self, operation):
        if operation in self.failing_operations and not self._is_crashing:
            raise OSError(errno.EIO, "injected failure", operation)

    def create_cgroup(self, path):
        if not path.exists():
            if path != self.cgroup_root:
                self.create_cgroup(path.parent)
            path.mkdir()
            for name, value in CGROUP_FILES.items():
                (path / name).write_text(value)
        return path

    def remove_cgroup(self, path):
        shutil.rmtree(path)
        self.xattrs.pop(path, None)

    def create_process(self, parent_pid, uid, cgroup_path, files):
        pid = next(self._pids)
        stat = ProcessStat(pid, "job", parent_pid, pid, 0, self.now, 0)
        self.processes[pid] = created = FakeProcess(stat, uid, cgroup_path, os.eventfd(0), files)
        self._move_process(created, cgroup_path)
        return created

    def end_process(self, ended):
        if self.processes.pop(ended.stat.pid, None):
            os.eventfd_write(ended.exit_fd, 1)
            os.close(ended.exit_fd)
            self._move_process(ended, ended.cgroup_path)

    def _move_process(self, moved, cgroup_path):
        paths, moved.cgroup_path = {moved.cgroup_path, cgroup_path}, cgroup_path
        for path in filter(Path.exists, paths):
            pids = (str(pid) for pid, p in self.processes.items() if p.cgroup_path == path)
            (path / "cgroup.procs").write_text("\n".join(pids))

    def _send_signal(self, pid, number):
        self._check_failure("kill")
        for job in self.jobs:
            if job.starter.stat.pid == pid:
                job.signals.append(number)
                if number == signal.SIGKILL or (number == signal.SIGQUIT and not job.ignores_quit):
                    job.end("evicted")

    def _create_filesystem_monitor(self, _, on_low_space):
        def add(sandbox_fd, listener, _):
            self._check_failure("monitor")
            path = Path(os.readlink(f"/proc/self/fd/{sandbox_fd}"))
            trees = {job.sandbox_path: job for job in self.jobs}
            tree = (trees | {job.layer.path: job.layer for job in self.jobs if job.layer})[path]
            tree.monitor = FakeSandboxMonitor(tree, listener)
            return tree.monitor

        self.filesystem = SimpleNamespace(
            add=add,
            remove=lambda monitor: setattr(monitor, "is_removed", True),
            close=lambda: setattr(self.filesystem, "is_running", False),
            filesystem=SimpleNamespace(free_bytes=GIB, total_bytes=2 * GIB),
            is_running=True,
            is_low_on_space=False,
            on_low_space=on_low_space,
        )
        return self.filesystem

    # HTCondor.

    def set_settings(self, **settings):
        values = {f"SLOTGUARD_{name.upper()}": value for name, value in settings.items()}
        values |= {"EXECUTE": str(self.execute_directory), "CONDOR_IDS": f"{CONDOR_UID}.1"}
        values |= {"DOCKER": "/usr/bin/docker", **self.extra_config}
        self.config = Config({name: Definition(v, "site.conf") for name, v in values.items()})
        if self.daemon and self.daemon.apply_config(self.config):
            for controller in self.controllers.values():
                controller.reload_policy()

    def query_claims(self, _, slots):
        if not self.is_startd_running:
            raise Blocked
        self.query_times.append(self.now)
        if "query" in self.failing_operations:
            raise RuntimeError("injected failure")
        return {j.slot: j.build_claim() for j in self.jobs if j.slot in slots and not j.outcome}

    def send_hold(self, claim, reason, subcode, suspends=False):
        self.suspension_requests += [suspends] * bool(reason)
        self._check_failure("feed" if reason else None)
        for job in self.jobs:
            if job.job_id == claim.job_id and not self._is_crashing:
                job.hold_request = (reason, subcode) if reason else None
        return True

    def send_slot_attributes(self, slot, attributes, _):
        self.fed_attributes[slot] = attributes
        return True

    def send_health(self, expiry_time, unhealthy_slot_types, attributes, update_collector):
        self.fed_attributes["health"] = (expiry_time, unhealthy_slot_types, update_collector)
        self.fed_attributes["node"] = attributes
        return "feed" not in self.failing_operations

    def hold_job(self, claim, _, subcode):
        if not self.schedd_holds:
            raise TemporaryError("it held nothing")
        for job in self.jobs:
            if job.job_id == claim.job_id:
                job.outcome = f"held by schedd {subcode}"

    def _poll_startd(self):
        for job in self.jobs if self.is_startd_running and self.has_drop_in else ():
            if job.hold_request and not job.outcome:
                job.hold_reason = job.hold_request[0]
                job.end(f"held {job.hold_request[1]}")

    # The daemon.

    def start_daemon(self, executor=None, clock=None):
        """With an `executor`, the caller runs the event loop, which finds the sandboxes."""
        self._registers_jobs = executor is None
        self.executor = executor or ManualExecutor()
        self.sampler = NodeSampler(clock or (lambda: self.now), self.executor)
        self.store = StateStore(self.directory / "run", self.directory / "state", self.now)
        clients = (self, self, self)
        environment = Environment(
            self.sampler, self.cgroup_root, self.store, self.journal, *clients
        )
        self.listeners = {}
        self.daemon = Node(environment, self.config)
        if self._registers_jobs:
            SpawnWatcher(self.daemon, self.controllers.values(), lambda: None).start()
        for job in self.jobs:
            self._register_job(job)
        return self

    def crash_daemon(self):
        """End the daemon without any of its clean-up, and run `slotguard release`."""
        self._is_crashing = True
        for controller in list(self.controllers.values()):
            controller.scope.close()
        self.daemon.scope.close()
        for _, future in self.executor.queue:
            future.set_exception(RuntimeError("the daemon has ended"))
        self.sampler.run_ready()
        self.sampler.close()
        self.store.close()
        self._is_crashing, self.daemon, self.controllers = False, None, {}
        failing_operations, self.failing_operations = self.failing_operations, set()
        release_jobs(self.cgroup_root)
        self.failing_operations = failing_operations

    def close(self):
        if self.daemon:
            self.crash_daemon()
        for job in self.jobs:
            job.end("removed")

    def submit_job(self, has_htcondor_cgroup=False, attributes=""):
        self.jobs.append(
            job := SimulatedJob(self, len(self.jobs) + 1, has_htcondor_cgroup, attributes)
        )
        self._register_job(job)
        return job

    def start_job(self, has_htcondor_cgroup=False, attributes=""):
        """Return a running job that the startd has verified, if it answers."""
        job = self.submit_job(has_htcondor_cgroup, attributes).spawn()
        self.advance_clock(0)
        if self.daemon:
            job.controller.view.query.expedite_requests()
        self.advance_clock(0.5)
        return job

    def _register_job(self, job):
        if (
            self.daemon
            and self._registers_jobs
            and (starter := Starter.from_pid(job.starter.stat.pid, job.sandbox_path))
        ):
            sandbox, path = Sandbox(job.sandbox_path, CONDOR_UID), job.sandbox_path
            self.controllers[path] = controller = JobController(
                self.daemon, sandbox, starter, lambda: self.controllers.pop(path)
            )
            controller.start()

    def advance_clock(self, seconds):
        """Run the daemon for `seconds`. The startd polls every 5 s."""
        end_time = self.now + seconds
        while True:
            deadline = end_time
            if self.daemon:
                deadline = self.sampler.run_ready()
                if self.executor.run_pending() or deadline <= self.now or self._has_events():
                    continue
            if self.now >= end_time:
                return
            poll_time = (self.now // 5 + 1) * 5
            self.now = min(deadline, poll_time, end_time)
            if self.now == poll_time:
                self._poll_startd()

    def _has_events(self):
        return bool(self.sampler._epoll.poll(0))
