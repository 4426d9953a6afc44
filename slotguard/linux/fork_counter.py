"""Count the node's forks. No cgroup has gained more tasks than that, so one read covers all."""

import os
from pathlib import Path


class ForkCounter:
    def __init__(self) -> None:
        self._pid_max = int(Path("/proc/sys/kernel/pid_max").read_text())
        self._fd = os.open("/proc/loadavg", os.O_RDONLY)
        self._last_pid = self._total = 0

    def read_total(self) -> int:
        """Return a running total that rises by at least one for each new process or thread."""
        last_pid = int(os.pread(self._fd, 128, 0).split()[-1])
        self._total += (last_pid - self._last_pid) % self._pid_max
        self._last_pid = last_pid
        return self._total

    def close(self) -> None:
        os.close(self._fd)
