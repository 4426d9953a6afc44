"""Sum the usage of a directory tree. Later scans read only what has changed.

The tree is untrusted and changes during a scan. A scan follows no symbolic link, crosses no mount
point, and holds three descriptors at any depth. It is a generator that yields between short steps.
"""

import os
import stat
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, suppress

from slotguard.disk import xfs
from slotguard.disk.change_tracker import ChangeCallback
from slotguard.disk.directory import Directory
from slotguard.disk.filesystem import Filesystem
from slotguard.disk.inode_table import LARGE_FILE_BYTES, InodeTable
from slotguard.linux.statx import Statx, statx
from slotguard.model.units import KIB

# Each costs 1 KiB in this process and 1 KiB in the kernel. The excess is read by full scans.
MAX_CACHED_DIRECTORY_COUNT = 20_000
# These bound a scan's records, one for each ancestor and sibling of the current directory.
MAX_TREE_DEPTH, MAX_DIRECTORY_COUNT = 10_000, 1_000_000
# A directory of this st_size has about 1,500 entries. It is indexed, and read entry by entry.
LARGE_DIRECTORY_BYTES = 32 * KIB
# An index entry costs 90 bytes, and an inode record 400.
MAX_INDEXED_FILE_COUNT = MAX_INODE_RECORD_COUNT = 200_000
ENTRIES_PER_STEP = 16
OPEN_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

type Steps[T] = Generator[None, None, T]
type Stack = list[tuple[Directory, list[Directory]]]


def open_directory(name: str, inode: int, fd: int) -> int | None:
    """Open `name` in `fd`. Return None if it is no longer `inode`."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        opened_fd = os.open(name, OPEN_DIRECTORY_FLAGS, dir_fd=fd)
        info = statx(opened_fd)
        if info and info.inode == inode and (name == ".." or not info.is_mount):
            return opened_fd
        os.close(opened_fd)
    return None


def stat_entry(name: str, fd: int) -> Statx | None:
    return statx(b"/proc/self/fd/%d/%s" % (fd, os.fsencode(name)), follow_symlink=False)


class TreeScanner:
    """Scans one directory tree. The caller must serialize scans."""

    def __init__(
        self,
        fd: int,
        inode: int,
        filesystem: Filesystem,
        inodes: InodeTable,
        on_change: ChangeCallback,
    ) -> None:
        """Duplicate `fd`, the root directory with that `inode`. The caller must call `close`."""
        self._filesystem, self._inodes = filesystem, inodes
        self._on_change: ChangeCallback = on_change
        self.root = Directory("", inode, None)
        self._fd = os.dup(fd)
        self._directory_count, self._indexed_count = 1, 0
        self.small_bytes = self.file_count = 0  # of the files without an inode record
        # The sums of the decreases of directories' totals in the last scan.
        self.freed_bytes = self.freed_count = 0
        self.is_partial = False  # The tree exceeds MAX_TREE_DEPTH or MAX_DIRECTORY_COUNT.
        self.has_unwatched_directories = False
        self.misses_events = False  # If true, watched directories count as unwatched too.
        self.has_removed_directories = self.has_missed_directories = False  # in the last scan
        self._has_collapsed = False
        # Whether to estimate the usage of growing XFS files, and measure it in a later scan.
        # Reading the extents of such a file took 10 to 28 ms under emulation.
        self.may_estimate = False

    def close(self) -> None:
        self._discard_subtree(self.root)
        self._on_change = lambda: None  # The callback's owner refers to this scanner.
        os.close(self._fd)

    def scan_tree(self, full_scan: bool) -> Steps[None]:
        previous_bytes, previous_count = self.small_bytes, self.file_count
        self.freed_bytes = self.freed_count = 0
        self.has_removed_directories = self.has_missed_directories = self._has_collapsed = False
        if full_scan:
            self.is_partial = self.has_unwatched_directories = False
        self.has_unwatched_directories |= self.misses_events
        if full_scan or self.root.needs_visit:
            yield from self._traverse(full_scan)
        if self._has_collapsed:  # The collapsed subtrees differ from scan to scan.
            self.freed_bytes = max(0, previous_bytes - self.small_bytes)
            self.freed_count = max(0, previous_count - self.file_count)

    def mark_path_dirty(self, path: str) -> None:
        """Have the next scan read `path`, or its first component that is not a cached directory."""
        directory = self.root
        for name in path.split("/"):
            if name not in directory.children:
                directory.mark_dirty(name)
                return
            directory = directory.children[name]

    def _discard_subtree(self, root: Directory) -> None:
        for directory in root.iter_subtree():
            self._filesystem.directory_tracker.remove_watch(directory)
            self._filesystem.entry_tracker.remove_watch(directory)
            self._clear_files(directory)
            self._set_totals(directory, 0, 0)
            directory.children = {}
            self._directory_count -= 1

    def _traverse(self, full_scan: bool) -> Steps[None]:
        fd = os.open(".", OPEN_DIRECTORY_FLAGS, dir_fd=self._fd)
        stack: Stack = []
        try:
            yield from self._enter_directory(self.root, fd, full_scan, stack)
            while stack:
                directory, pending = stack[-1]
                if pending:
                    child = pending.pop()
                    if len(stack) > MAX_TREE_DEPTH:
                        self.is_partial = self.has_unwatched_directories = True
                    elif (next_fd := open_directory(child.name, child.inode, fd)) is None:
                        self._reset_directory(child, fd)
                    else:
                        os.close(fd)
                        fd = next_fd
                        yield from self._enter_directory(child, fd, full_scan, stack)
                    yield
                    continue
                stack.pop()
                if self._directory_count > MAX_CACHED_DIRECTORY_COUNT and directory.children:
                    self._collapse_subtree(directory)
                if stack:
                    next_fd = open_directory("..", stack[-1][0].inode, fd)
                    if next_fd is None:  # The directory was moved during its scan.
                        next_fd = self._reopen_stack(stack)
                    os.close(fd)
                    fd = next_fd
        finally:
            os.close(fd)
            for directory, _ in stack:
                directory.mark_dirty()

    def _reopen_stack(self, stack: Stack) -> int:
        """Reopen `stack` from the root, truncate it at the first missing directory, and return a
        descriptor of its last entry.
        """
        self.has_removed_directories = True
        fd = os.open(".", OPEN_DIRECTORY_FLAGS, dir_fd=self._fd)
        for depth, (directory, _) in enumerate(stack[1:], 1):
            next_fd = open_directory(directory.name, directory.inode, fd)
            if next_fd is None:
                self._reset_directory(directory, fd)
                del stack[depth:]
                break
            os.close(fd)
            fd = next_fd
        return fd

    def _enter_directory(
        self, directory: Directory, fd: int, full_scan: bool, stack: Stack
    ) -> Steps[None]:
        pending: list[Directory] = []
        stack.append((directory, pending))
        directory.needs_visit = False
        names = self._filesystem.entry_tracker.take_changed_names(directory)
        if names and directory.blocks_by_name_hash is not None and not full_scan:
            yield from self._read_entries(directory, fd, names)
        elif names is None or names or full_scan:
            yield from self._read_entries(directory, fd, None)
        pending += (
            child for child in directory.children.values() if full_scan or child.needs_visit
        )

    def _watch_directory(self, directory: Directory, fd: int, is_large: bool) -> None:
        tracker, other = self._filesystem.directory_tracker, self._filesystem.entry_tracker
        if is_large:
            tracker, other = other, tracker
        other.remove_watch(directory)
        is_cached = self._directory_count <= MAX_CACHED_DIRECTORY_COUNT or directory is self.root
        if not (is_cached and tracker.add_watch(directory, fd, self._on_change)):
            self.has_unwatched_directories = True
        elif is_large:
            directory.blocks_by_name_hash = {}

    def _read_entries(self, directory: Directory, fd: int, names: set[str] | None) -> Steps[None]:
        """Update `directory` from the entries in `names`, or from all entries if it is None."""
        own_info = os.fstat(fd)
        if names is None:
            self._clear_files(directory)
            # Add the watch first, so that a change during the read triggers another read.
            self._watch_directory(directory, fd, own_info.st_size >= LARGE_DIRECTORY_BYTES)
            small_bytes = file_count = 0
            previous_children, directory.children = directory.children, {}
        else:
            small_bytes, file_count = directory.small_bytes, directory.file_count
            previous_children = {}
        inodes, index = self._inodes, directory.blocks_by_name_hash
        with ExitStack() as stack, suppress(FileNotFoundError):
            stack.callback(self._discard_children, previous_children)
            # The directory's own blocks are indexed like an entry, under the empty name.
            listing: Iterable[str] = (
                names - {""} if names else (e.name for e in stack.enter_context(os.scandir(fd)))
            )
            if index is not None:
                small_bytes -= index.get(hash(""), 0) * 512
                self._indexed_count += hash("") not in index
                index[hash("")] = own_info.st_blocks
            small_bytes += own_info.st_blocks * 512
            file_count += names is None
            for entry_index, name in enumerate(listing, 1):
                if not entry_index % ENTRIES_PER_STEP:
                    yield
                # A listing can repeat a name, so every entry replaces its previous state.
                if name in directory.children:
                    self._discard_children({name: previous_children.pop(name, None)})
                    previous_children[name] = directory.children.pop(name)
                elif name in directory.recorded_keys:
                    inodes.remove_link(directory.recorded_keys.pop(name))
                elif index and (blocks := index.pop(hash(name), None)) is not None:
                    small_bytes, file_count = small_bytes - blocks * 512, file_count - 1
                    self._indexed_count -= 1
                try:
                    info = os.lstat(name, dir_fd=fd)
                except OSError:
                    continue
                if stat.S_ISDIR(info.st_mode):
                    self._add_child(directory, name, info.st_ino, previous_children)
                elif (used_bytes := self._add_file(directory, name, info, fd)) is not None:
                    small_bytes, file_count = small_bytes + used_bytes, file_count + 1
                    if index is not None and self._indexed_count < MAX_INDEXED_FILE_COUNT:
                        index[hash(name)] = used_bytes // 512
                        self._indexed_count += 1
                    elif index is not None:
                        self._discard_index(directory)
                        index = None
                        if names:  # The remaining names have lost their previous sizes.
                            directory.mark_dirty()
                            break
        self._set_totals(directory, small_bytes, file_count)

    def _add_child(
        self, directory: Directory, name: str, inode: int, previous_children: dict[str, Directory]
    ) -> None:
        if (child := previous_children.get(name)) and child.inode == inode:
            directory.children[name] = previous_children.pop(name)
        elif self._directory_count > MAX_DIRECTORY_COUNT:
            self.is_partial = self.has_unwatched_directories = True
        else:
            self._directory_count += 1
            directory.children[name] = Directory(name, inode, directory)

    def _add_file(
        self, directory: Directory, name: str, info: os.stat_result, fd: int
    ) -> int | None:
        """Record the file in the inode table, or return its bytes for the directory's total."""
        inodes, used_bytes, link_count = self._inodes, info.st_blocks * 512, info.st_nlink
        if used_bytes < xfs.MIN_PREALLOCATION_BYTES:
            pass
        elif self.may_estimate and xfs.is_being_appended(used_bytes, info.st_size, info.st_ctime):
            used_bytes = xfs.round_up_to_block(info.st_size)
            directory.mark_dirty(name)
        else:
            identity = info.st_dev, info.st_ino
            used_bytes = self._filesystem.measure_file(used_bytes, info.st_size, identity, name, fd)
        key = inodes.get_key(info.st_dev, info.st_ino)
        if used_bytes < LARGE_FILE_BYTES and key not in inodes.records:
            if link_count <= 1:
                return used_bytes
            if len(inodes.records) >= MAX_INODE_RECORD_COUNT:
                return used_bytes // link_count // 512 * 512
        if (record := inodes.records.get(key)) and record.link_count != link_count:
            entry = stat_entry(name, fd)
            if entry and 0 < record.change_time < (entry.birth_time or 0):
                record.reset_origin(used_bytes)
        record = inodes.update_record(key, used_bytes, link_count)
        record.sandbox_link_count += 1
        record.directory, record.name, record.change_time = directory, name, info.st_ctime
        directory.recorded_keys[name] = key
        return None

    def _set_totals(self, directory: Directory, small_bytes: int, file_count: int) -> None:
        self.freed_bytes += max(0, directory.small_bytes - small_bytes)
        self.freed_count += max(0, directory.file_count - file_count)
        self.small_bytes += small_bytes - directory.small_bytes
        self.file_count += file_count - directory.file_count
        directory.small_bytes, directory.file_count = small_bytes, file_count

    def _clear_files(self, directory: Directory) -> None:
        for key in directory.recorded_keys.values():
            self._inodes.remove_link(key)
        directory.recorded_keys = {}
        self._discard_index(directory)

    def _discard_index(self, directory: Directory) -> None:
        self._indexed_count -= len(directory.blocks_by_name_hash or ())
        directory.blocks_by_name_hash = None

    def _discard_children(self, children: Mapping[str, Directory | None]) -> None:
        for child in filter(None, children.values()):
            self.has_removed_directories = True
            self._discard_subtree(child)

    def _reset_directory(self, directory: Directory, parent_fd: int) -> None:
        """Empty the record of a `directory` that cannot be opened. It counts again once found."""
        self._discard_subtree(directory)
        self._directory_count += 1
        directory.changed_names, directory.needs_visit = None, True
        info = stat_entry(directory.name, parent_fd)
        if not info or info.inode != directory.inode:
            self.has_removed_directories = self.has_missed_directories = True

    def _collapse_subtree(self, directory: Directory) -> None:
        """Add the totals and links of all descendants to `directory`, and free their records."""
        small_bytes, file_count = directory.small_bytes, directory.file_count
        for child in directory.children.values():
            for descendant in child.iter_subtree():
                small_bytes += descendant.small_bytes
                file_count += descendant.file_count
                for key in descendant.recorded_keys.values():
                    directory.recorded_keys[f"/{len(directory.recorded_keys)}"] = key
                descendant.recorded_keys = {}
            self._discard_subtree(child)
        directory.children = {}
        self._discard_index(directory)
        self._set_totals(directory, small_bytes, file_count)
        self._has_collapsed = self.has_unwatched_directories = True
