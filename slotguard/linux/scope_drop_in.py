"""Keep limits on a container's scope across `systemctl daemon-reload`.

At a reload systemd writes a unit's limit files again, from its properties and its drop-ins.
"""

import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

UNIT_DIRECTORY = Path("/run/systemd/system")
FILE_NAME = "slotguard.conf"
SCOPE_NAME = re.compile(r"docker-[0-9a-f]{64}\.scope")


def format_amount(value: str) -> str:
    return "infinity" if value == "max" else value


def format_cpu_quota(value: str) -> str:
    quota, period = value.split()
    return "" if quota == "max" else f"{100 * int(quota) / int(period):.2f}%"


# systemd leaves `io.max` alone for a device that no property names.
PROPERTIES: dict[str, tuple[str, Callable[[str], str]]] = {
    "memory.max": ("MemoryMax", format_amount),
    "memory.high": ("MemoryHigh", format_amount),
    "memory.low": ("MemoryLow", format_amount),
    "memory.swap.max": ("MemorySwapMax", format_amount),
    "pids.max": ("TasksMax", format_amount),
    "cpu.max": ("CPUQuota", format_cpu_quota),
}


def write_drop_in(cgroup_path: Path, values: Mapping[str, str]) -> None:
    """`values` has the content of limit files, by their names in `PROPERTIES`."""
    lines = [f"# {cgroup_path}", "[Scope]"]
    lines += [f"{PROPERTIES[name][0]}={PROPERTIES[name][1](v)}" for name, v in values.items() if v]
    (directory := UNIT_DIRECTORY / f"{cgroup_path.name}.d").mkdir(exist_ok=True)
    (directory / "draft").write_text("\n".join([*lines, ""]))
    (directory / "draft").replace(directory / FILE_NAME)


def remove_unused_drop_ins() -> None:
    for path in UNIT_DIRECTORY.glob(f"docker-*.scope.d/{FILE_NAME}"):
        if not Path(path.read_text().partition("\n")[0].removeprefix("# ")).exists():
            shutil.rmtree(path.parent)
