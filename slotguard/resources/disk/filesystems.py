"""The file systems that hold sandboxes, each with its `FilesystemMonitor`."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from slotguard.disk.filesystem_monitor import FilesystemMonitor, LowSpaceEvent
from slotguard.disk.monitor_threads import MonitorThreads
from slotguard.disk.sandbox_monitor import MonitoredJob, SandboxMonitor
from slotguard.linux.statx import statx
from slotguard.model.bursting import compute_headroom
from slotguard.model.events import Event
from slotguard.model.units import format_bytes
from slotguard.resources.base import JobContext, NodeContext, NodeService

# A file system without jobs is closed after this time, so that the admin can unmount it.
IDLE_TIMEOUT_SECONDS = 10.0
MAX_NAMED_SANDBOXES = 5


class MonitoredFilesystem:
    def __init__(self, node: NodeContext, sandbox_fd: int, execute_directory: Path) -> None:
        self._node, self._execute_directory = node, execute_directory
        self.jobs: dict[SandboxMonitor, JobContext] = {}
        self.monitor = FilesystemMonitor(sandbox_fd, self._log_low_space)
        self.threads = MonitorThreads(self.monitor)

    def read_headroom(self) -> float:
        filesystem = self.monitor.filesystem
        return compute_headroom(filesystem.free_bytes, filesystem.total_bytes)

    def _log_low_space(self, event: LowSpaceEvent) -> None:
        is_space = event.resource == "disk"
        format_amount: Callable[[int], str] = format_bytes if is_space else str
        usages = [
            (
                monitor.usage.total_bytes if is_space else monitor.usage.file_count,
                f"{job.sandbox_path.name} ({job.description})",
            )
            for monitor, job in self.jobs.copy().items()
        ]
        largest = sorted(usages, reverse=True)[:MAX_NAMED_SANDBOXES]
        self._node.log(
            Event.DISK_SHORTAGE,
            f"The file system of {self._execute_directory} is running out of"
            f" {'space' if is_space else 'inodes'}: {format_amount(event.free)} of"
            f" {format_amount(event.total)} left. Largest sandboxes: "
            + (", ".join(f"{name} {format_amount(used)}" for used, name in largest) or "none"),
            resource=event.resource,
            limit=event.total,
            usage=event.total - event.free,
        )


class FilesystemRegistry(NodeService):
    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self._filesystems: dict[int, MonitoredFilesystem] = {}  # by device
        self._lock = threading.Lock()  # never held during a call that can block

    @property
    def is_running(self) -> bool:
        return all(entry.threads.is_running for entry in self._filesystems.copy().values())

    def add(
        self, job: JobContext, fd: int, listener: MonitoredJob, external_sizes: dict[int, int]
    ) -> tuple[MonitoredFilesystem, SandboxMonitor]:
        """Monitor the directory `fd`. May block."""
        info = statx(fd)
        assert info, "statx works on any descriptor"
        while True:
            with self._lock:
                if filesystem := self._filesystems.get(info.device):
                    monitor = filesystem.monitor.add(fd, listener, external_sizes)
                    filesystem.jobs[monitor] = job
                    return filesystem, monitor
            directory = Path(os.readlink(f"/proc/self/fd/{fd}")).parent
            created = MonitoredFilesystem(self._node, fd, directory)
            if self._filesystems.setdefault(info.device, created) is not created:
                created.monitor.close()

    def remove(self, filesystem: MonitoredFilesystem, monitor: SandboxMonitor) -> None:
        filesystem.jobs.pop(monitor, None)
        filesystem.monitor.remove(monitor)
        if not filesystem.jobs:
            self._node.post(self._schedule_closing)

    def _schedule_closing(self) -> None:
        self._node.call_later(IDLE_TIMEOUT_SECONDS, self._close_idle_filesystems)

    def close(self) -> None:
        while self._filesystems:
            self._filesystems.popitem()[1].monitor.close()

    def _close_idle_filesystems(self) -> None:
        with self._lock:
            for device, filesystem in self._filesystems.copy().items():
                if not filesystem.jobs and filesystem.monitor.is_low_on_space:
                    # A new monitor would log the same warning again.
                    self._node.call_later(IDLE_TIMEOUT_SECONDS, self._close_idle_filesystems)
                elif not filesystem.jobs:
                    self._filesystems.pop(device).monitor.close()
