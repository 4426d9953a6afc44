import subprocess
import sys
import tarfile

import pytest

from tests.node.image import PROJECT

from .cases import EXCEED_DISK, assert_held, finish_jobs, start_jobs

DROP_IN = "/etc/condor/config.d/zz-slotguard-hold.conf"
INSTALL_WHEEL = """
    python3 -m venv /opt/slotguard
    /opt/slotguard/bin/pip install wheels/slotguard-*.whl
    /opt/slotguard/bin/slotguard install
"""


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments], check=True)


@pytest.fixture
def jobs_after_removal(pool):
    """Remove the package, and yield the jobs that were running at that time."""
    jobs = start_jobs(pool)
    pool.run_script("dpkg --remove slotguard")
    yield jobs
    pool.install_package()
    pool.start_daemon()


def copy_checkout(pool, directory):
    """Copy the checkout, its wheel and its dependencies to the guest, which has no network."""
    version = pool.run_script("python3 -V").split()[1]
    run_pip("wheel", "--no-deps", "-w", directory, PROJECT)
    (wheel,) = directory.iterdir()
    options = ["--only-binary=:all:", "--python-version", version, "-d", directory]
    run_pip("download", *options, "hatchling", wheel)
    with tarfile.open(archive := directory.with_suffix(".tar"), "w") as tar:
        tar.add(directory, "wheels")
        for name in ("slotguard", "config", "systemd", "docs", "Makefile", "pyproject.toml"):
            tar.add(PROJECT / name, name)
        tar.add(PROJECT / "README.md", "README.md")
    pool.run_script("mkdir -p /root/checkout; tar -xC /root/checkout", stdin=archive.read_bytes())


@pytest.mark.on("trixie")
@pytest.mark.soak
def test_package_removal_kills_no_job_and_make_install_and_wheel_enforce_limits(
    pool, jobs_after_removal, tmp_path
):
    pool.run_script(f"test ! -e {DROP_IN} -a ! -e /usr/share/slotguard -a ! -e /run/slotguard")
    finish_jobs(*jobs_after_removal)
    copy_checkout(pool, tmp_path / "wheels")
    offline = "cd /root/checkout; export PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels"
    for install_script in ("make install", INSTALL_WHEEL):
        pool.run_script(f"{offline}; {install_script}\nsystemctl start slotguard")
        assert "/opt/slotguard/" in pool.run_script("systemctl show -p ExecStart slotguard")
        assert_held(pool.submit_job(EXCEED_DISK), 104)
        pool.run_script("/opt/slotguard/bin/slotguard doctor --fail-on error")
        pool.run_script(f"{offline}; make uninstall; test ! -e {DROP_IN} -a ! -e /opt/slotguard")
        assert pool.try_script("systemctl cat slotguard").returncode
