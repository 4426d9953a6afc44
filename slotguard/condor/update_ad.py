"""Add attributes to a sandbox's `.update.ad`, from which the starter copies them to the job ad.

In the flat layout the job owns the file and its directory. So only a file that the directory's
owner could write anyway is changed. It is changed in place, because a new directory entry would
make a `tar` of the directory fail.
"""

import os
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress

NUMBER_WIDTH = 16


def create_update_ad(path: str) -> None:
    """Does nothing if `path` exists, even as a dangling link."""
    owner = os.stat(os.path.dirname(path))
    with suppress(FileExistsError):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            os.fchown(fd, owner.st_uid, owner.st_gid)
        finally:
            os.close(fd)


def write_attributes(path: str, attributes: Mapping[str, int]) -> None:
    """Append `attributes`, or overwrite them if the file ends with them. Raises `OSError`."""
    block = "".join(f"{name} = {n:{NUMBER_WIDTH}}\n" for name, n in attributes.items()).encode()
    with ExitStack() as stack:
        # O_PATH opens nothing, so a FIFO or a device does no harm.
        stack.callback(os.close, path_fd := os.open(path, os.O_PATH | os.O_NOFOLLOW))
        info, owner = os.fstat(path_fd), os.stat(os.path.dirname(path))
        identity = (stat.S_IFMT(info.st_mode), info.st_nlink, info.st_uid, info.st_dev)
        if identity != (stat.S_IFREG, 1, owner.st_uid, owner.st_dev):
            return

        def reopen_file(access_mode: int) -> int:
            fd = os.open(f"/proc/self/fd/{path_fd}", access_mode | os.O_NONBLOCK)
            stack.callback(os.close, fd)
            return fd

        # Closing a writable descriptor raises an inotify event, which causes a disk scan.
        offset = max(0, info.st_size - len(block))
        if (tail := os.pread(reopen_file(os.O_RDONLY), len(block), offset)) != block:
            is_present = tail.partition(b"=")[0] == block.partition(b"=")[0]
            os.pwrite(reopen_file(os.O_WRONLY), block, offset if is_present else info.st_size)
