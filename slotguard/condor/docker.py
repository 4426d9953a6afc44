"""Find the container of a Docker job, from the `docker start` that its starter runs."""

import errno
import json
import os
import re
import socket
import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from slotguard.linux import process
from slotguard.linux.process import ProcessStat

SOCKET_PATH = "/var/run/docker.sock"  # The starter reads a container's statistics here too.
REQUEST_TIMEOUT_SECONDS = 10.0
# Docker needs 0.1 s or more to start a container, and raises no event that names it.
POLL_INTERVAL_SECONDS, START_TIMEOUT_SECONDS = 0.03, 30.0
UPPER_DIRECTORY = re.compile(rb"^(?:\S+ ){4}/ .* - overlay .*[ ,]upperdir=([^,\n]+)", re.MULTILINE)


@dataclass(frozen=True)
class Container:
    init: ProcessStat
    cgroup_path: Path
    layer_path: Path | None  # the writable layer, if the storage driver is overlayfs


def find_container_name(client: ProcessStat) -> str | None:
    """Return `None` for a client that does not run the job, such as `docker pull`."""
    *_, command, option, name = ["", "", "", *process.read_nul_separated(client.pid, "cmdline")]
    is_own = re.fullmatch(rf"HTCJob\d+_\d+_[\w.-]*_PID{client.parent_pid}", name, re.ASCII)
    return name if is_own and (command, option) == ("start", "-a") else None


def inspect_container(name: str) -> dict[str, Any]:
    connection = HTTPConnection("localhost")
    try:
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(REQUEST_TIMEOUT_SECONDS)
            connection.sock.connect(SOCKET_PATH)
            connection.request("GET", f"/containers/{name}/json")
            details: dict[str, Any] = json.load(connection.getresponse())
    except (OSError, HTTPException, ValueError) as error:
        raise OSError(f"dockerd gave no answer on {SOCKET_PATH}: {error}") from None
    return details


def wait_for_container(client: ProcessStat, name: str) -> Container:
    """Blocks. Raises `OSError` if the container `name` does not start while `client` runs."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.is_running(client) and time.monotonic() < deadline:
        details = inspect_container(name)
        pid = details.get("State", {}).get("Pid")
        if pid and (init := process.read_stat(pid)) and (path := process.read_cgroup_path(pid)):
            # The systemd driver names it `docker-ID.scope`, and the cgroupfs driver `ID`.
            names = (f"docker-{details['Id']}.scope", details["Id"])
            upper = UPPER_DIRECTORY.search(process.read_file(pid, "mountinfo"))
            for candidate in (path, *path.parents):
                if candidate.name in names:
                    return Container(init, candidate, upper and Path(os.fsdecode(upper[1])))
        time.sleep(POLL_INTERVAL_SECONDS)
    raise ProcessLookupError(errno.ESRCH, f"the container {name} is not running")
