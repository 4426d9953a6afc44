"""Freeze a cgroup whose `cgroup.freeze` another program also writes, to suspend it."""

import signal
from contextlib import suppress

from asyncinotify import Inotify, Mask

from slotguard.linux.cgroup import Cgroup

FROZEN_XATTR, STOPPED_XATTR = "frozen", "stopped"


def thaw_if_frozen_by_daemon(cgroup: Cgroup) -> None:
    if cgroup.get_xattr(STOPPED_XATTR):
        cgroup.send_signal(signal.SIGCONT)
        cgroup.set_xattr(STOPPED_XATTR, None)
    if cgroup.get_xattr(FROZEN_XATTR):
        cgroup.write("cgroup.freeze", 0)
        cgroup.set_xattr(FROZEN_XATTR, None)


class Freezer:
    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._other_writes: Inotify | None = None

    def freeze(self) -> None:
        """Calling it again undoes another program's thaw."""
        if self._cgroup.read("cgroup.freeze") != "0":
            return
        # The attribute comes first, so that `slotguard release` finds it after a crash.
        self._cgroup.set_xattr(FROZEN_XATTR, "1")
        self._cgroup.write("cgroup.freeze", 1)
        self._close_watch()
        with suppress(OSError):
            self._other_writes = Inotify(sync_timeout=0)
            self._other_writes.add_watch(self._cgroup.path / "cgroup.freeze", Mask.MODIFY)

    def stop_processes(self) -> None:
        """Send SIGSTOP, which still holds when the other program ends a suspension."""
        if not self._cgroup.get_xattr(STOPPED_XATTR):
            self._cgroup.set_xattr(STOPPED_XATTR, "1")
            self._cgroup.send_signal(signal.SIGSTOP)

    def close(self) -> None:
        """Thaw the cgroup, unless another program wrote `cgroup.freeze` after this one did."""
        if self._other_writes and self._other_writes.sync_get():
            self._cgroup.set_xattr(FROZEN_XATTR, None)
        self._close_watch()
        thaw_if_frozen_by_daemon(self._cgroup)

    def _close_watch(self) -> None:
        if self._other_writes:
            self._other_writes.close()
        self._other_writes = None
