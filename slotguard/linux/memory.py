"""Memory statistics of a cgroup and of the node."""

import mmap
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from slotguard.linux.cgroup import Cgroup
from slotguard.model.units import KIB, MIB

# The `memory.stat` counters, besides anonymous and kernel memory, that reclaim cannot free.
# `memory.current` would add page cache and reclaimable slab.
UNRECLAIMABLE_KEYS = ("unevictable", "sock", "hugetlb")
# From Linux 5.18, `kernel` has these, and the rest, such as the buffers of pipes.
KERNEL_KEYS = ("slab_unreclaimable", "kernel_stack", "pagetables", "percpu")
OTHER_KEYS = (
    *("active_anon", "inactive_anon", "anon", "shmem", "swapcached"),
    *("kernel", "slab_reclaimable", "zswap", "workingset_refault_file"),
)
COUNTER = re.compile(rf"\s({'|'.join(UNRECLAIMABLE_KEYS + KERNEL_KEYS + OTHER_KEYS)}) (\d+)")


class MemoryUsage(NamedTuple):
    resident: int  # what cannot be reclaimed
    swapped: int
    refault_bytes: int  # the running total of page cache that was evicted and read again


def read_usage(cgroup: Cgroup) -> MemoryUsage:
    # The kernel reads each counter at another instant, so a difference of two can be too high.
    usage, unnamed_kernel_bytes = read_usage_once(cgroup)
    return min(usage, read_usage_once(cgroup)[0]) if unnamed_kernel_bytes > MIB else usage


def read_usage_once(cgroup: Cgroup) -> tuple[MemoryUsage, int]:
    # A page on its way to or from swap is in both counters, so swap is read on both sides.
    swap = cgroup.read_int("memory.swap.current") or 0
    stat = {key: int(n) for key, n in COUNTER.findall(f"\n{cgroup.read('memory.stat')}")}
    swap = swap and min(swap, cgroup.read_int("memory.swap.current") or 0)

    def sum_counters(*keys: str) -> int:
        return sum(stat.get(key, 0) for key in keys)

    # Pages that move between the two lists can be in both. On Linux 7.2 that showed 125 MiB as 250.
    anonymous = min(
        sum_counters("active_anon", "inactive_anon"), sum_counters("anon", "shmem", "swapcached")
    )
    unnamed = max(
        0, stat.get("kernel", 0) - sum_counters("slab_reclaimable", "zswap", *KERNEL_KEYS)
    )
    usage = MemoryUsage(
        anonymous + unnamed + sum_counters(*UNRECLAIMABLE_KEYS, *KERNEL_KEYS),
        max(0, swap - stat.get("swapcached", 0)),
        mmap.PAGESIZE * stat.get("workingset_refault_file", 0),
    )
    return usage, unnamed


def read_stall_seconds(cgroup: Cgroup) -> float:
    """Return how long all tasks waited for memory. Zero without PSI."""
    with suppress(OSError):
        if total := re.search(r"full .*total=(\d+)", cgroup.read("memory.pressure")):
            return int(total[1]) / 1e6
    return 0.0


def read_node_pressure() -> tuple[float, float]:
    """Return how long all tasks waited for memory: as a share of the last 10 s, and in total."""
    with suppress(OSError):
        text = Path("/proc/pressure/memory").read_text()
        if match := re.search(r"full avg10=(\S+) .*total=(\d+)", text):
            return float(match[1]) / 100, int(match[2]) / 1e6
    return 0.0, 0.0


def read_meminfo_bytes(name: str) -> int:
    """Return the field `name` of /proc/meminfo."""
    match = re.search(rf"^{name}:\s+(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return int(match[1]) * KIB if match else 0
