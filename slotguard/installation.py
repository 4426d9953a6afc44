"""Installs slotguard's files on a node, for the packages and `slotguard install`."""

import subprocess
from pathlib import Path

from slotguard import SlotguardError

PACKAGE_DIRECTORY = Path(__file__).parent
# The data directories are inside the package in a wheel, and next to it in a checkout.
DATA_DIRECTORY = (
    PACKAGE_DIRECTORY / "data"
    if (PACKAGE_DIRECTORY / "data").exists()
    else PACKAGE_DIRECTORY.parent
)
CONDOR_CONFIG_DIRECTORY = Path("/etc/condor/config.d")
SETTINGS_PATH = CONDOR_CONFIG_DIRECTORY / "50-slotguard.conf"


def build_destination_map(prefix: Path) -> dict[Path, Path]:
    directories_by_pattern = {
        "systemd/*.service": prefix / "lib/systemd/system",
        "systemd/*.catalog": prefix / "lib/systemd/catalog",
        "config/*.conf": CONDOR_CONFIG_DIRECTORY,
        "config/*.yml": prefix / "share/slotguard",
        "config/*.json": prefix / "share/slotguard",
        "docs/*.8": prefix / "share/man/man8",
    }
    return {PACKAGE_DIRECTORY / "wrapper.py": prefix / "bin/slotguard-wrapper"} | {
        source: directory / source.name
        for pattern, directory in directories_by_pattern.items()
        for source in DATA_DIRECTORY.glob(pattern)
    }


def install_files(root: Path, prefix: Path, program: Path, python: Path) -> None:
    for source, destination in build_destination_map(prefix).items():
        target = root / destination.relative_to("/")
        if not (destination == SETTINGS_PATH and target.exists()):
            target.parent.mkdir(parents=True, exist_ok=True)
            text = source.read_text().replace("=/usr/bin/slotguard", f"={program}")
            target.write_text(text.replace("#!/usr/bin/python3", f"#!{python}"))
            target.chmod(0o755 if text.startswith("#!") else 0o644)


def remove_files(prefix: Path) -> None:
    for destination in set(build_destination_map(prefix).values()) - {SETTINGS_PATH}:
        destination.unlink(missing_ok=True)


def run_script(name: str) -> None:
    if exit_code := subprocess.run(
        ["sh", "-e", DATA_DIRECTORY / "systemd" / f"{name}.sh"]
    ).returncode:
        raise SlotguardError(f"{name}.sh failed with exit code {exit_code}")
