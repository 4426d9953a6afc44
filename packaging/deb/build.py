"""Writes dist/slotguard_VERSION_all.deb. Requires dpkg-deb, but not root."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tree import PROJECT_ROOT, build_tree, write_file

from slotguard import __version__, installation

INSTALL_DIRECTORY = "usr/share/slotguard"


def bundle_asyncinotify(root: Path) -> None:
    """Copy asyncinotify, which is pure Python and not in Debian 13, into `root`."""
    package = distribution("asyncinotify")
    for file in package.files or ():
        if file.parts[0] == "asyncinotify" and file.suffix == ".py":
            write_file(root / INSTALL_DIRECTORY / file, file.read_text())
        elif file.name.startswith("LICENSE"):
            write_file(root / "usr/share/doc/slotguard/copyright.asyncinotify", file.read_text())


def write_maintainer_scripts(root: Path) -> None:
    def write_script(name: str, action: str, source_name: str, preamble: str = "") -> None:
        body = (PROJECT_ROOT / "systemd" / source_name).read_text()
        text = f'#!/bin/sh\nset -e\n{preamble}\n[ "$1" = {action} ] || exit 0\n{body}'
        write_file(root / "DEBIAN" / name, text, 0o755)

    write_script(
        "postinst", "configure", "activate.sh", f"py3compile -p slotguard /{INSTALL_DIRECTORY}"
    )
    write_script("prerm", "remove", "deactivate.sh", "py3clean -p slotguard")
    write_script("postrm", "remove", "forget.sh")


def build_package_tree(root: Path) -> None:
    build_tree(root, Path("/", INSTALL_DIRECTORY), Path("/usr/bin/python3"))
    bundle_asyncinotify(root)
    shutil.copy(PROJECT_ROOT / "LICENSE", root / "usr/share/doc/slotguard/copyright")
    control = (PROJECT_ROOT / "packaging/deb/control").read_text()
    write_file(root / "DEBIAN/control", control.replace("@VERSION@", __version__))
    # The drop-in is not a conffile, because it must be removed with the package.
    write_file(root / "DEBIAN/conffiles", f"{installation.SETTINGS_PATH}\n")
    write_maintainer_scripts(root)
    subprocess.run(["chmod", "-R", "u+w,go-w,a+rX", root], check=True)


if __name__ == "__main__":
    os.makedirs(PROJECT_ROOT / "dist", exist_ok=True)
    for old_package in PROJECT_ROOT.glob("dist/slotguard_*.deb"):
        old_package.unlink()
    with tempfile.TemporaryDirectory() as directory:
        build_package_tree(Path(directory))
        target = PROJECT_ROOT / f"dist/slotguard_{__version__}_all.deb"
        subprocess.run(
            ["dpkg-deb", "--root-owner-group", "-Zxz", "-b", directory, target], check=True
        )
