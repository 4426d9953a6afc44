"""Translate the paths that a process sees into paths from the root of their file system."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from slotguard.linux import process

MOUNT_PATTERN = re.compile(rb"^\d+ \d+ (\d+):(\d+) (\S+) (\S+)", re.MULTILINE)


class Location(NamedTuple):
    device: tuple[int, int]  # of the superblock, which on btrfs differs from st_dev
    path: bytes


def decode_directory(field: bytes) -> bytes:
    """Return a path from mountinfo without escapes, and with a trailing slash."""
    path = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)
    return path.rstrip(b"/") + b"/"


class MountTable:
    def __init__(self, pid: int) -> None:
        self._mounts = {
            decode_directory(mount_point): (int(major), int(minor), root)
            for major, minor, root, mount_point in MOUNT_PATTERN.findall(
                process.read_file(pid, "mountinfo")
            )
        }

    def locate_path(self, path: bytes) -> Location | None:
        end = len(path)
        while (end := path.rfind(b"/", 0, end)) >= 0:
            if mount := self._mounts.get(path[: end + 1]):
                major, minor, root = mount
                return Location((major, minor), decode_directory(root) + path[end + 1 :])
        return None

    def list_aliases(self, location: Location, min_length: int) -> list[tuple[int, bytes]]:
        """Return the paths of `location` through mounts of its ancestors that are longer than
        `min_length`, each after the length of that ancestor."""
        return [
            (len(root), mount_point + location.path.removeprefix(root))
            for mount_point, (major, minor, escaped_root) in self._mounts.items()
            if (major, minor) == location.device
            and len(root := decode_directory(escaped_root)) > min_length
            and location.path.startswith(root)
        ]


def find_visible_path(root: Location, prefix: str, path: str, pids: Iterable[int]) -> str:
    """Return `path`, which is relative to the directory `prefix` in `root`, unless one of `pids`
    has mounted a part of it elsewhere, such as on /tmp."""
    directory = root.path + os.fsencode(prefix)
    location = Location(root.device, directory + os.fsencode(path))
    aliases = [a for pid in pids for a in MountTable(pid).list_aliases(location, len(directory))]
    return os.fsdecode(max(aliases)[1]) if aliases else path
