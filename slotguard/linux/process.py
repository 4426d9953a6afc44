"""Read a process's files in /proc. A process that has exited gives empty results."""

import os
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from slotguard.linux import cgroup
from slotguard.model.units import KIB

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
FORKED_WITHOUT_EXEC = 0x40


def get_uptime() -> float:
    """Return the clock of `ProcessStat.start_time`. It does not jump when the date is set."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def convert_to_uptime(timestamp: float) -> float:
    return get_uptime() - (time.time() - timestamp)


def read_file(pid: int, name: str) -> bytes:
    """Calls the system directly, because `open` adds four system calls."""
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, cgroup.READ_BYTES), b""))
        finally:
            os.close(fd)
    except OSError:
        return b""


def read_link(pid: int, name: str) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""


def read_nul_separated(pid: int, name: str) -> list[str]:
    """Return the entries of `cmdline` or `environ`."""
    return os.fsdecode(read_file(pid, name)).split("\0")[:-1]


def read_int_fields(pid: int, name: str) -> dict[str, int]:
    """Return the first number on each `Name: 123` line of a file."""
    lines = re.findall(rb"^(\w+):\s+(\d+)", read_file(pid, name), re.MULTILINE)
    return {key.decode(): int(value) for key, value in lines}


def read_real_uid(pid: int) -> int | None:
    match = re.search(rb"^Uid:\s+(\d+)", read_file(pid, "status"), re.MULTILINE)
    return int(match[1]) if match else None


def list_children(pid: int) -> list[int]:
    """Return the children of the main thread."""
    return [int(child) for child in read_file(pid, f"task/{pid}/children").split()]


@lru_cache(maxsize=16)
def get_cgroup_path(relative_path: bytes) -> Path:
    """Cached, because a `Path` parses its text at its first use."""
    return cgroup.ROOT / os.fsdecode(relative_path)


def read_cgroup_path(pid: int) -> Path | None:
    match = re.search(rb"^0::/(.*)", read_file(pid, "cgroup"), re.MULTILINE)
    return get_cgroup_path(match[1]) if match else None


@dataclass(frozen=True, slots=True)
class ProcessStat:
    pid: int
    name: str
    parent_pid: int
    session: int
    flags: int
    start_time: float
    cpu_seconds: float  # with the children that it has reaped

    @property
    def key(self) -> str:
        """Identifies the process until the next boot."""
        return f"{self.pid}-{round(self.start_time * TICKS_PER_SECOND)}"

    @property
    def is_before_exec(self) -> bool:
        return bool(self.flags & FORKED_WITHOUT_EXEC)


def read_stat(pid: int) -> ProcessStat | None:
    """Return `None` once the process has exited, whether or not it has been reaped."""
    head, _, tail = read_file(pid, "stat").rpartition(b") ")
    fields = tail.split()
    # A main thread that ended before the others is a zombie too.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return ProcessStat(
        pid,
        name=os.fsdecode(head.partition(b"(")[2]),
        parent_pid=int(fields[1]),
        session=int(fields[3]),
        flags=int(fields[6]),
        start_time=int(fields[19]) / TICKS_PER_SECOND,
        cpu_seconds=sum(map(int, fields[11:15])) / TICKS_PER_SECOND,
    )


def is_running(process: ProcessStat) -> bool:
    current = read_stat(process.pid)
    return current is not None and current.start_time == process.start_time


def is_thread_blocked(thread_id: int) -> bool:
    """Return whether a thread of this process is in uninterruptible sleep."""
    stat = read_file(os.getpid(), f"task/{thread_id}/stat")
    return stat.rpartition(b") ")[2].startswith(b"D")


def open_pidfd(process: ProcessStat) -> int | None:
    """Return a descriptor that is readable once `process` exits, or `None` if it has exited."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return None
    if is_running(process):  # The pid may have been reused.
        return pidfd
    os.close(pidfd)
    return None


def send_signal(process: ProcessStat, number: int) -> None:
    if (pidfd := open_pidfd(process)) is not None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(pidfd, number)
        os.close(pidfd)


def is_expecting_signal(pid: int, number: int) -> bool:
    """Return whether the process catches, blocks or ignores the signal."""
    masks = re.findall(rb"^Sig(?:Cgt|Blk|Ign):\s+(\w+)", read_file(pid, "status"), re.MULTILINE)
    return any(int(mask, 16) >> number - 1 & 1 for mask in masks)


class AnonymousMemory(NamedTuple):
    private_bytes: int  # heap and swap
    shared_bytes: int


def read_anonymous_memory(pid: int) -> AnonymousMemory:
    """Return the process's proportional shares. Takes 10 ms for each GiB."""
    memory = read_int_fields(pid, "smaps_rollup")
    process = read_stat(pid)
    # A child of vfork shows all of its parent's memory as its own.
    is_unshared = memory.get("Pss_Anon") == memory.get("Anonymous")
    if not process or (process.is_before_exec and is_unshared):
        return AnonymousMemory(0, 0)
    heap, swap, shared = (KIB * memory.get(key, 0) for key in ("Pss_Anon", "SwapPss", "Pss_Shmem"))
    return AnonymousMemory(heap + swap, shared)


def find_most_common_name(pids: list[int]) -> str | None:
    names = Counter(process.name for process in map(read_stat, pids[-100:]) if process)
    return names.most_common(1)[0][0] if names else None


def set_oom_score(pid: int, adjustment: bytes) -> None:
    with suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_bytes(adjustment)


def find_largest_processes(pids: list[int], count: int) -> list[tuple[str, int]]:
    """Return names and resident bytes, largest first."""
    page_size = os.sysconf("SC_PAGE_SIZE")
    sizes = [
        (int(pages[1]) * page_size, pid)
        for pid in pids
        if (pages := read_file(pid, "statm").split())
    ]
    largest = sorted(sizes, reverse=True)[:count]
    return [(process.name, resident) for resident, pid in largest if (process := read_stat(pid))]
