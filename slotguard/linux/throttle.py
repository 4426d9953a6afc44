"""Stop a cgroup with `cpu.max`. Unlike the freezer, that interrupts no system call."""

import threading
from contextlib import suppress

from slotguard.linux.cgroup import Cgroup

# The kernel's smallest quota in its longest period: 1 ms in each second.
THROTTLED_CPU_MAX = "1000 1000000"
# The value of `cpu.max` to restore. It is set before the throttle, so that it survives a crash.
THROTTLED_XATTR = "throttled"


def restore_cpu_max(cgroup: Cgroup) -> None:
    if cpu_max := cgroup.get_xattr(THROTTLED_XATTR):
        cgroup.write("cpu.max", cpu_max)
        cgroup.set_xattr(THROTTLED_XATTR, None)


class Throttle:
    """The cgroup stays throttled while it has any holder. Safe to call from any thread."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._holders: set[object] = set()
        self._is_closed = False
        self._lock = threading.Lock()

    def get_cpu_max(self) -> str:
        """Return the value that `cpu.max` has when the cgroup is not throttled."""
        with self._lock:
            return self._cgroup.get_xattr(THROTTLED_XATTR) or self._cgroup.read("cpu.max")

    def set_cpu_max(self, cpu_max: str) -> None:
        """Write `cpu_max` now, or when the throttle is released."""
        with self._lock:
            if self._cgroup.get_xattr(THROTTLED_XATTR):
                self._cgroup.set_xattr(THROTTLED_XATTR, cpu_max)
            else:
                self._cgroup.write("cpu.max", cpu_max)

    def acquire(self, holder: object) -> None:
        """Does nothing to a cgroup without the cpu controller."""
        with self._lock, suppress(OSError):
            if self._is_closed:
                return
            self._holders.add(holder)
            if not self._cgroup.get_xattr(THROTTLED_XATTR) and (
                cpu_max := self._cgroup.read("cpu.max")
            ):
                self._cgroup.set_xattr(THROTTLED_XATTR, cpu_max)
                self._cgroup.write("cpu.max", THROTTLED_CPU_MAX)

    def refill_quota(self) -> None:
        """Writing `cpu.max` resets the quota, so the throttled tasks run until the next tick."""
        with self._lock, suppress(OSError):
            if self._holders:
                self._cgroup.write("cpu.max", THROTTLED_CPU_MAX)

    def release(self, holder: object) -> bool:
        """Return whether `holder` had acquired the throttle. If this raises, it still holds it."""
        with self._lock:
            if holder not in self._holders:
                return False
            if len(self._holders) == 1:
                restore_cpu_max(self._cgroup)
            self._holders.remove(holder)
            return True

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._holders.clear()
            restore_cpu_max(self._cgroup)
