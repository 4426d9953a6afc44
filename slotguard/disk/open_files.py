"""Find what a tree scan misses: deleted files, and open files that grow without an event."""

import errno
import math
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from slotguard.disk import xfs
from slotguard.disk.filesystem import Filesystem
from slotguard.disk.inode_table import LARGE_FILE_BYTES, InodeTable
from slotguard.disk.mount_table import MountTable
from slotguard.disk.tree_scanner import ENTRIES_PER_STEP, Steps, TreeScanner
from slotguard.linux import process
from slotguard.linux.kcmp import insert_descriptor_table
from slotguard.linux.statx import Statx, statx

# Matches the shared and the deleted mappings of one device in /proc/PID/maps.
MAPPING_PATTERN = rb"(?m)^(\w+)-(\w+) ...(?:s|.(?=.* \(deleted\)$)) \w+ %02x:%02x "


class JobProcessSource(Protocol):
    """The job properties that a scan needs. Called from a disk thread."""

    def list_pids(self) -> list[int]: ...
    def get_owner_uid(self) -> int: ...


def list_directory(path: bytes) -> list[bytes]:
    with suppress(OSError):
        return os.listdir(path)
    return []


def is_writable(proc_path: bytes) -> bool:
    """The permissions of a link in /proc show the mode in which its file was opened."""
    with suppress(OSError):
        return bool(os.lstat(proc_path).st_mode & stat.S_IWUSR)
    return False


class OpenFileScanner:
    def __init__(
        self,
        sandbox_fd: int,
        sandbox_info: Statx,
        filesystem: Filesystem,
        job: JobProcessSource,
        inodes: InodeTable,
        tree: TreeScanner,
    ) -> None:
        self._sandbox_info = sandbox_info
        self._filesystem, self._job, self._inodes, self._tree = filesystem, job, inodes, tree
        self._sandbox_path = os.readlink(b"/proc/self/fd/%d" % sandbox_fd) + b"/"
        self.sandbox_location = filesystem.locate_path(self._sandbox_path)
        self._paths: list[bytes] = []  # under /proc, of the writable and the deleted files
        self._allocated_bytes_by_key: dict[int, int] = {}
        self._deleted_keys: set[int] = set()
        self._mount_tables: dict[int, MountTable] = {}  # of one pid, during one scan
        self.open_bytes = 0  # the usage of the job's own large files among them
        self.has_sparse_files = False  # Only those can grow through mmap.

    def scan_files(self, search_processes: bool, is_tree_current: bool) -> Steps[None]:
        """Measure the open files. Unless `search_processes`, only those that are already known.

        If `is_tree_current`, a tree scan has just ended, and its measurements are not repeated.
        """
        paths: dict[int, bytes] = {}
        allocated_bytes_by_key: dict[int, int] = {}
        previous_deleted_keys, open_bytes, has_sparse_files = set(self._deleted_keys), 0, False
        device, self._mount_tables = self._sandbox_info.device, {}
        for index, path in enumerate(self._iter_paths() if search_processes else self._paths, 1):
            if not index % ENTRIES_PER_STEP:
                yield
            if not path or not (info := statx(path)) or not stat.S_ISREG(info.mode):
                continue
            if info.device != device and not self._filesystem.has_subvolumes:
                continue
            key = self._inodes.get_key(info.device, info.inode)
            if key in paths or (info.links and not is_writable(path)):
                continue
            used_bytes = 0
            if info.links and is_tree_current and self._inodes.is_current(key):
                used_bytes = self._inodes.records[key].own_bytes
            elif key in self._inodes.records:
                used_bytes = self._record_file(key, info, path)
            elif not info.links:
                if not self._is_own_deleted_file(info, path):
                    continue
                used_bytes = self._record_file(key, info, path)
            elif info.allocated != self._allocated_bytes_by_key.get(key, 0) and (
                relative_path := self._find_in_sandbox(path)
            ):
                self._tree.mark_path_dirty(os.fsdecode(relative_path))
                if info.links == 1 and info.allocated >= LARGE_FILE_BYTES:
                    used_bytes = self._measure_file(info, path)
            if not info.links:
                previous_deleted_keys.discard(key)
            paths[key], allocated_bytes_by_key[key] = path, info.allocated
            open_bytes += used_bytes
            has_sparse_files |= info.size - info.allocated >= LARGE_FILE_BYTES
        for key in previous_deleted_keys:
            self._deleted_keys.remove(key)
            self._inodes.release_deleted_file(key)
        self._paths, self._allocated_bytes_by_key = list(paths.values()), allocated_bytes_by_key
        self.open_bytes, self.has_sparse_files = open_bytes, has_sparse_files

    def _iter_paths(self) -> Iterator[bytes | None]:
        """Yield the /proc paths of all descriptors and mappings, and None for other work."""
        pattern = MAPPING_PATTERN % self.sandbox_location.device
        for pid in self._job.list_pids():
            tables: list[int] = []
            maps = b""
            for thread_id in map(int, list_directory(b"/proc/%d/task" % pid)):
                yield None
                if not insert_descriptor_table(tables, thread_id):
                    continue
                directory = b"/proc/%d/fd/" % thread_id
                yield from (directory + name for name in list_directory(directory))
                # The maps of a main thread that has exited are empty.
                if not maps and (maps := process.read_file(thread_id, "maps")):
                    for start, end in re.findall(pattern, maps):
                        addresses = int(start, 16), int(end, 16)
                        yield b"/proc/%d/map_files/%x-%x" % (thread_id, *addresses)

    def _measure_file(self, info: Statx, path: bytes) -> int:
        if self._tree.may_estimate and xfs.is_being_appended(
            info.allocated, info.size, info.change_time
        ):
            return xfs.round_up_to_block(info.size)
        identity = info.device, info.inode
        return self._filesystem.measure_file(info.allocated, info.size, identity, path)

    def _record_file(self, key: int, info: Statx, path: bytes) -> int:
        """Update the file's record, and return the bytes that count for the job."""
        is_new = key not in self._inodes.records
        used_bytes = self._measure_file(info, path)
        if not used_bytes and info.allocated and not is_new:  # It was closed since `info`.
            used_bytes = min(self._inodes.records[key].used_bytes, info.allocated)
        record = self._inodes.update_record(key, used_bytes, info.links)
        if is_new:
            record.change_time = info.change_time
        if is_new and self._predates_sandbox(info):
            record.initial_bytes, record.is_confirmed_external = used_bytes, True
        if not info.links:
            record.is_deleted_and_open = True
            self._deleted_keys.add(key)
        return record.own_bytes

    def _predates_sandbox(self, info: Statx) -> bool:
        return (info.birth_time or math.inf) < (self._sandbox_info.birth_time or 0)

    def _is_own_deleted_file(self, info: Statx, path: bytes) -> bool:
        """Return whether the file was in the sandbox, or the job has created and can write it."""
        return bool(
            (
                info.device == self._sandbox_info.device
                and is_writable(path)
                and not self._predates_sandbox(info)
                and info.uid == self._job.get_owner_uid()
            )
            or self._find_in_sandbox(path)
        )

    def _find_in_sandbox(self, proc_path: bytes) -> bytes | None:
        """Return the path of an open file relative to the sandbox, or None if it is outside."""
        try:
            path = os.readlink(proc_path)
        except OSError as error:
            # Only a job that hides a file has a reason to nest it beyond PATH_MAX.
            return b"/" if error.errno == errno.ENAMETOOLONG else None
        if path.startswith(self._sandbox_path):
            return path.removeprefix(self._sandbox_path)
        sandbox = self.sandbox_location
        if (pid := int(proc_path.split(b"/")[2])) not in self._mount_tables:
            self._mount_tables = {pid: MountTable(pid)}
        location = self._mount_tables[pid].locate_path(path)
        if (
            location
            and location.device == sandbox.device
            and location.path.startswith(sandbox.path)
        ):
            return location.path.removeprefix(sandbox.path)
        return None
