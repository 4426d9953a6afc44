"""The usage of a job's own LVM volume. An open descriptor would keep HTCondor from removing it."""

import os
from contextlib import suppress

from slotguard.model.resources import Amounts

RESERVED_INODE_COUNT = 11  # ext4's own, with `lost+found`
POLL_INTERVAL_SECONDS = 0.5


def measure_volume(path: str, parent_path: str) -> Amounts:
    """Return nothing while no volume is mounted on `path`, which is below `parent_path`."""
    with suppress(OSError):
        usage = os.statvfs(path)
        if usage.f_fsid != os.statvfs(parent_path).f_fsid:
            return {
                "disk": (usage.f_blocks - usage.f_bfree) * usage.f_frsize,
                "files": max(0, usage.f_files - usage.f_ffree - RESERVED_INODE_COUNT),
            }
    return {}
