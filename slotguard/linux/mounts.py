"""Find the file system and the block device of a path."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    kind: str
    source: str


def find_mount(fd: int, pid: int | str = "self") -> Mount:
    """`pid` is a process in whose mount namespace `fd` was opened."""
    mount_id = re.findall(r"mnt_id:\s+(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text())[0]
    table = os.fsdecode(Path(f"/proc/{pid}/mountinfo").read_bytes())
    match = re.search(rf"^{mount_id} .* - (\S+) (\S*)", table, re.MULTILINE)
    return Mount(match[1], match[2]) if match else Mount("unknown", "")


def find_block_device(path: Path | str, pid: int) -> str | None:
    """Return the `major:minor` that `io.max` takes for `path`, in the mount namespace of `pid`.

    That is the whole disk for a partition, and the volume itself for device-mapper.
    """
    fd = os.open(path, os.O_PATH)
    try:
        device = os.fstat(fd).st_dev
        # btrfs reports an anonymous device number.
        if not os.major(device) and (source := find_mount(fd, pid).source).startswith("/dev/"):
            device = os.stat(source).st_rdev
    finally:
        os.close(fd)
    return find_whole_disk(device)


@lru_cache(maxsize=64)
def find_whole_disk(device: int) -> str | None:
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    if not block.exists():
        return None
    disk = block.resolve().parent if (block / "partition").exists() else block
    return (disk / "dev").read_text().strip()
