"""The files that the deb and the RPM share: tree.py ROOT INSTALL_DIRECTORY PYTHON."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(PROJECT_ROOT))

from slotguard import installation  # noqa: E402

# The launcher imports from its own directory, so a package can put libraries there. The name
# `slotguard` would collide with the package directory.
LAUNCHER_NAME = "main"
LAUNCHER_SOURCE = "#!{} -sB\nfrom slotguard.cli import main\n\nmain(prog_name='slotguard')\n"
PROGRAM_PATH = Path("/usr/bin/slotguard")


def write_file(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def build_tree(root: Path, install_directory: Path, python: Path) -> None:
    """`install_directory` and `python` are paths on the node."""
    directory = root / install_directory.relative_to("/")
    ignore_patterns = shutil.ignore_patterns("__pycache__", "*install*.py", "wrapper.py")
    shutil.copytree(PROJECT_ROOT / "slotguard", directory / "slotguard", ignore=ignore_patterns)
    write_file(directory / LAUNCHER_NAME, LAUNCHER_SOURCE.format(python), 0o755)
    installation.install_files(root, Path("/usr"), PROGRAM_PATH, python)
    link = root / PROGRAM_PATH.relative_to("/")
    link.symlink_to(os.path.relpath(directory / LAUNCHER_NAME, link.parent))
    shutil.copytree(PROJECT_ROOT / "docs", root / "usr/share/doc/slotguard/docs")
    subprocess.run(["chmod", "-R", "u+w,go-w,a+rX", root], check=True)


if __name__ == "__main__":
    build_tree(*map(Path, sys.argv[1:]))
