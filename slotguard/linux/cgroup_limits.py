"""Override a cgroup's limit files, and restore the values that another program had put there.

Each original value is kept in an extended attribute, so that the next daemon can restore it.
"""

from slotguard.linux import scope_drop_in
from slotguard.linux.cgroup import Cgroup
from slotguard.linux.throttle import Throttle

FORMAT_XATTR, FORMAT = "format", "2"
# Format 1 kept the originals of these two files, under these names.
XATTR_NAMES = {"memory.max": "found-with", "memory.swap.max": "swap"}
# It overwrote these, and lifted a limit by writing the kernel's default.
FORMAT_1_DEFAULTS = {
    "memory.high": "max",
    "cpu.max": "max 100000",
    "pids.max": "max",
    "io.max": "",
    "cgroup.max.descendants": "max",
    "cgroup.max.depth": "max",
}


def get_xattr_name(name: str) -> str:
    return XATTR_NAMES.get(name) or f"original-{name}"


class CgroupLimits:
    """Only one instance at a time may change a cgroup."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self.throttle = Throttle(cgroup)
        self._is_scope = bool(scope_drop_in.SCOPE_NAME.fullmatch(cgroup.path.name))
        self._xattr_names = cgroup.list_xattrs()
        if FORMAT_XATTR not in self._xattr_names and self.is_overridden("memory.max"):
            for name, default in FORMAT_1_DEFAULTS.items():
                self._set_xattr(get_xattr_name(name), default)
            self._set_xattr(FORMAT_XATTR, FORMAT)

    def _set_xattr(self, name: str, value: str) -> None:
        self._cgroup.set_xattr(name, value)
        self._xattr_names.add(name)

    def is_overridden(self, name: str) -> bool:
        return get_xattr_name(name) in self._xattr_names

    def get_original(self, name: str) -> str:
        if self.is_overridden(name):
            return self._cgroup.get_xattr(get_xattr_name(name)) or ""
        return self._read(name)

    def set(self, name: str, value: object) -> None:
        """Write `value` to the file `name`. `None` restores the original, if it was overridden."""
        if value is None:
            if self.is_overridden(name):
                self.restore(name, self.get_original(name))
            return
        if FORMAT_XATTR not in self._xattr_names:
            self._set_xattr(FORMAT_XATTR, FORMAT)
        if not self.is_overridden(name):
            self._set_xattr(get_xattr_name(name), self.get_original(name))
        self._write(name, value)

    def restore(self, name: str, value: str) -> None:
        """End the override by writing `value`."""
        self._write(name, value)
        self._cgroup.set_xattr(get_xattr_name(name), None)
        self._xattr_names.discard(get_xattr_name(name))

    def _read(self, name: str) -> str:
        return self.throttle.get_cpu_max() if name == "cpu.max" else self._cgroup.read(name)

    def _write(self, name: str, value: object) -> None:
        if name == "cpu.max":
            self.throttle.set_cpu_max(str(value))
        else:
            self._cgroup.write(name, value)
        if name in scope_drop_in.PROPERTIES and self._is_scope:
            names = filter(self.is_overridden, scope_drop_in.PROPERTIES)
            scope_drop_in.write_drop_in(self._cgroup.path, {n: self._read(n) for n in names})
