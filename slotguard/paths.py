"""Paths of the daemon's runtime files."""

from pathlib import Path

RUN_DIRECTORY = Path("/run/slotguard")
FEED_PATH = RUN_DIRECTORY / "feed"
PUBLIC_SOCKET = RUN_DIRECTORY / "socket"
ROOT_SOCKET = RUN_DIRECTORY / "root-socket"
# Kept across reboots.
STATE_DIRECTORY = Path("/var/lib/slotguard")
# Below the cgroup root. It contains the cgroups of the jobs for which HTCondor makes none.
JOBS_UNIT_CGROUP = Path("system.slice/slotguard-jobs.service")
