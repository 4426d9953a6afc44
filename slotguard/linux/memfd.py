"""memfd_create(2), which portable builds of Python lack. Its files need no free disk space."""

import ctypes
import os

MFD_CLOEXEC = 1

_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create


def create_memory_file(name: str) -> int:
    if (fd := int(_memfd_create(name.encode(), MFD_CLOEXEC))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd
