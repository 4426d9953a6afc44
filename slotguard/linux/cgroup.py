"""One cgroup v2 directory. Once removed or closed, it reads as empty, and ignores writes."""

import errno
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Self

ROOT = Path("/sys/fs/cgroup")
# Only root can access this namespace, and the attributes are removed with the cgroup.
XATTR_PREFIX = "trusted.slotguard."
CONTROLLERS = ("cpu", "io", "memory", "pids")
MISSING_ERRNOS = (errno.ENOENT, errno.ENODEV, errno.ESRCH, errno.ENODATA)
# The kernel returns nearly a page of whole lines at a time, so a much shorter read is the last.
READ_BYTES, MIN_PARTIAL_READ_BYTES = 16384, 3072


class suppress_missing_cgroup(AbstractContextManager[None]):
    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, OSError) and error.errno in MISSING_ERRNOS


def is_mounted() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def is_below(path: Path, ancestor: Path) -> bool:
    """Like `Path.is_relative_to`, which builds a path for each parent on Python 3.12."""
    return path.parts[: len(ancestor.parts)] == ancestor.parts


class Cgroup:
    """Safe to use from any thread, also while another closes it."""

    def __init__(self, path: Path, parent: "Cgroup | None" = None) -> None:
        self.path = path
        flags = os.O_RDONLY | os.O_DIRECTORY
        self._fd: int | None = parent.open(path.name, flags) if parent else os.open(path, flags)
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._fd is not None:
                os.close(self._fd)
            self._fd = None

    def _get_fd(self) -> int:
        """Requires `_lock`: after `close` the number could name another job's cgroup."""
        if self._fd is None:
            raise FileNotFoundError(errno.ENOENT, "the cgroup is closed", self.path)
        return self._fd

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        with self._lock:
            return os.open(name, flags, dir_fd=self._get_fd())

    def stat(self) -> os.stat_result:
        with self._lock:
            return os.fstat(self._get_fd())

    def create_child(self, name: str) -> "Cgroup":
        with self._lock, suppress(FileExistsError):
            os.mkdir(name, dir_fd=self._get_fd())
        return Cgroup(self.path / name, self)

    def iterate_children(self) -> Iterator["Cgroup"]:
        """Each child is open until the next one is requested."""
        names = []
        with suppress_missing_cgroup(), self._lock:
            # A directory without subdirectories has two links, and needs no listing.
            if os.fstat(fd := self._get_fd()).st_nlink != 2:
                names = [entry.name for entry in os.scandir(fd) if entry.is_dir()]
        for name in names:
            with suppress_missing_cgroup(), Cgroup(self.path / name, self) as child:
                yield child

    def has_file(self, name: str) -> bool:
        with suppress_missing_cgroup(), self._lock:
            return os.access(name, os.F_OK, dir_fd=self._get_fd())
        return False

    def read(self, name: str) -> str:
        """Calls the system directly, because `open` adds four system calls."""
        try:
            fd = self.open(name)
            try:
                chunks = [os.read(fd, READ_BYTES)]
                while len(chunks[-1]) >= MIN_PARTIAL_READ_BYTES:
                    chunks.append(os.read(fd, READ_BYTES))
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno not in MISSING_ERRNOS:
                raise
            return ""
        return b"".join(chunks).decode().strip()

    def write(self, name: str, value: object) -> None:
        try:
            fd = self.open(name, os.O_WRONLY | os.O_TRUNC)
            try:
                os.write(fd, str(value).encode())
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno not in MISSING_ERRNOS:
                raise OSError(error.errno, error.strerror, name) from None

    def read_int(self, name: str) -> int | None:
        text = self.read(name)
        return int(text) if text.isdigit() else None

    def read_counters(self, name: str) -> dict[str, int]:
        words = self.read(name).split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))

    def read_io_stat(self) -> dict[str, dict[str, int]]:
        """Return the counters of `io.stat`, by device."""
        return {
            line.split()[0]: {key: int(n) for key, n in re.findall(r" (\w+)=(\d+)", line)}
            for line in self.read("io.stat").splitlines()
        }

    def iterate_subtree(self) -> Iterator["Cgroup"]:
        """Yield this cgroup, and then all below it, each before its children."""
        stack = [iter([self])]  # No recursion: a job chooses the depth.
        while stack:
            if cgroup := next(stack[-1], None):
                yield cgroup
                stack.append(cgroup.iterate_children())
            else:
                stack.pop()

    def list_pids(self) -> list[int]:
        """Return the ids of all processes in and below this cgroup."""
        pids: list[int] = []
        for cgroup in self.iterate_subtree():
            # A threaded cgroup refuses to list processes; its parent lists them.
            with suppress(OSError):
                pids += map(int, cgroup.read("cgroup.procs").split())
        return pids

    def send_signal(self, number: int) -> None:
        for pid in self.list_pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def enable_controllers(self) -> None:
        enabled = self.read("cgroup.subtree_control").split()
        for controller in self.read("cgroup.controllers").split():
            if controller in CONTROLLERS and controller not in enabled:
                # The kernel refuses `cpu` while real-time tasks run; the others still apply.
                with suppress(OSError):
                    self.write("cgroup.subtree_control", f"+{controller}")

    def remove(self) -> None:
        """Kill the remaining processes. The cgroup stays until they exit: call this again."""
        self.write("cgroup.kill", 1)
        with suppress(OSError):
            self.path.rmdir()

    def list_xattrs(self) -> set[str]:
        with suppress_missing_cgroup(), self._lock:
            names = os.listxattr(self._get_fd())
            return {n.removeprefix(XATTR_PREFIX) for n in names if n.startswith(XATTR_PREFIX)}
        return set()

    def get_xattr(self, name: str) -> str | None:
        with suppress_missing_cgroup(), self._lock:
            return os.getxattr(self._get_fd(), XATTR_PREFIX + name).decode()
        return None

    def set_xattr(self, name: str, value: str | None) -> None:
        """A `value` of `None` removes the attribute."""
        with suppress_missing_cgroup(), self._lock:
            if value is None:
                os.removexattr(self._get_fd(), XATTR_PREFIX + name)
            else:
                os.setxattr(self._get_fd(), XATTR_PREFIX + name, value.encode())
