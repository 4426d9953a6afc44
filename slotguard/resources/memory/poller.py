"""Sample the memory of jobs whose usage has changed, often enough to see a spike of one second."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from slotguard.linux.cgroup import Cgroup
from slotguard.resources.base import NodeContext, NodeService

# The active interval leaves 0.5 s for event loop latency. The idle one applies while no job uses
# CPU time, when timer wake-ups are most of the poller's cost.
ACTIVE_INTERVAL_SECONDS, IDLE_INTERVAL_SECONDS = 0.5, 0.9


class FileProbe:
    """Keeps a cgroup's file open, so that a check for a change is one system call."""

    def __init__(self, cgroup: Cgroup, name: str) -> None:
        self._fd, self._content = cgroup.open(name), b""

    def has_changed(self) -> bool:
        previous = self._content
        with suppress(OSError):
            self._content = os.pread(self._fd, 64, 0)
        return self._content != previous

    def close(self) -> None:
        os.close(self._fd)


class MemoryPoller(NodeService):
    """The jobs below one parent cgroup are skipped together while it uses no CPU time."""

    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self._parents: dict[Path, tuple[FileProbe, dict[Callable[[], None], FileProbe]]] = {}

    def add(self, cgroup: Cgroup, callback: Callable[[], None]) -> None:
        """Does nothing for a cgroup that is gone, or lacks the memory controller."""
        if not self._parents:
            self._node.call_later(ACTIVE_INTERVAL_SECONDS, self._poll)
        with suppress(OSError):
            if (path := cgroup.path.parent) not in self._parents:
                with Cgroup(path) as parent:
                    self._parents[path] = (FileProbe(parent, "cpu.stat"), {})
            self._parents[path][1][callback] = FileProbe(cgroup, "memory.current")

    def remove(self, cgroup: Cgroup, callback: Callable[[], None]) -> None:
        if entry := self._parents.get(cgroup.path.parent):
            if probe := entry[1].pop(callback, None):
                probe.close()
            if not entry[1]:
                self._parents.pop(cgroup.path.parent)[0].close()

    def _poll(self) -> None:
        active = [probes for parent, probes in self._parents.values() if parent.has_changed()]
        if self._parents:
            interval = ACTIVE_INTERVAL_SECONDS if active else IDLE_INTERVAL_SECONDS
            self._node.call_later(interval, self._poll)
        for probes in active:
            for callback, probe in probes.items():
                if probe.has_changed():
                    callback()
