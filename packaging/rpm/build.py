"""Writes a source RPM, and an RPM for Enterprise Linux 9 and 10, to dist/. Requires rpmbuild."""

import argparse
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(PROJECT_ROOT))

from slotguard import __version__  # noqa: E402

SOURCE_NAMES = ("slotguard", "config", "docs", "packaging", "systemd", "LICENSE", "CHANGELOG.md")
# Enterprise Linux 9 has glibc 2.34.
PLATFORMS = ("manylinux_2_34", "manylinux_2_28", "manylinux2014")


def write_sources(directory: Path, python_version: str) -> None:
    requirements = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python_version}"]
    options += [f"--platform={name}_{platform.machine()}" for name in PLATFORMS]
    command = [sys.executable, "-m", "pip", "download", f"--dest={directory}/wheels", *options]
    subprocess.run([*command, *requirements["dependencies"]], check=True)
    with tarfile.open(directory / f"slotguard-wheels-{__version__}.tar.gz", "w:gz") as archive:
        archive.add(directory / "wheels", "wheels")
    with tarfile.open(directory / f"slotguard-{__version__}.tar.gz", "w:gz") as archive:
        for name in SOURCE_NAMES:
            archive.add(
                PROJECT_ROOT / name,
                f"slotguard-{__version__}/{name}",
                filter=lambda entry: None if "__pycache__" in entry.name else entry,
            )
    spec = (PROJECT_ROOT / "packaging/rpm/slotguard.spec").read_text()
    spec = spec.replace("@VERSION@", __version__).replace("@ARCHITECTURE@", platform.machine())
    (directory / "slotguard.spec").write_text(spec)


def run_rpmbuild(directory: Path, *arguments: str | Path, **macros: object) -> None:
    macros |= {"_topdir": directory, "_sourcedir": directory, "build_python": sys.executable}
    macros |= {"_buildhost": "localhost", "_binary_payload": "w6.gzdio", "_buildshell": "/bin/bash"}
    options = [f"--define={name} {value}" for name, value in macros.items()]
    subprocess.run(["rpmbuild", "--quiet", "--nodeps", *options, *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="the node's")
    parser.add_argument("--output-directory", type=Path, default=PROJECT_ROOT / "dist")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        write_sources(directory := Path(name), arguments.python_version)
        macros = {"python_version": arguments.python_version}
        run_rpmbuild(directory, "-bs", directory / "slotguard.spec", **macros)
        (source_rpm,) = directory.glob("SRPMS/*.rpm")
        for release in (9, 10):
            rebuild_macros = {"rhel": release, "dist": f".el{release}", **macros}
            run_rpmbuild(directory / "rebuild", "--rebuild", source_rpm, **rebuild_macros)
        for package in directory.glob("**/*.rpm"):
            print(shutil.copy(package, arguments.output_directory))


if __name__ == "__main__":
    main()
