"""Build and cache the disk image of a Debian execute node."""

import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotguard"
RELEASES = ("trixie", "forky")
# This release has Linux 5.10, which predates Enterprise Linux 9's kernel and lacks pids.peak and
# cgroup.kill.
OLD_KERNEL_RELEASE = "bullseye"
AS_ROOT = [] if os.geteuid() == 0 else ["sudo"]
# HTCondor's Python bindings set CONDOR_CONFIG, which would make HTCondor's package create the wrong
# LOG directory.
MMDEBSTRAP = ["env", "-u", "CONDOR_CONFIG", "mmdebstrap"]

# The upgrade test installs an earlier package, which depends on the last two.
NODE_PACKAGES = """systemd-sysv udev dbus kmod linux-image-cloud-amd64 initramfs-tools minicondor
    openssh-server procps xfsprogs e2fsprogs lvm2 fdisk mount make python3-venv less
    python3-pydantic python3-systemd"""
# Packages for tests that run on only one release.
EXTRA_PACKAGES = {
    "trixie": "man-db docker.io docker-cli busybox-static nfs-kernel-server promtool",
    "forky": "openssh-client",
}

# Runs inside the new root file system.
CUSTOMISE_SCRIPT = r"""
set -e
echo node > /etc/hostname
printf '127.0.0.1 localhost\n10.0.2.15 node\n' > /etc/hosts
echo '/dev/vda / ext4 defaults,noatime 0 0' > /etc/fstab
printf '[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\nLinkLocalAddressing=no\n' \
    > /etc/systemd/network/wired.network
printf 'UsePAM no\nMaxSessions 64\n' > /etc/ssh/sshd_config.d/node.conf
useradd --create-home alice
useradd --create-home bob
systemctl enable systemd-networkd ssh
for unit in condor docker docker.socket containerd nfs-server nfs-client.target rpcbind{,.socket}
do systemctl disable $unit || true; done
systemctl mask systemd-networkd-wait-online getty@tty1 serial-getty@ttyS0 lvm2-monitor \
    apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer e2scrub_reap fstrim.timer \
    xfs_scrub_all.timer dpkg-db-backup.timer man-db.timer
"""

# The default initramfs contains every driver and is slow to unpack under emulation.
SMALL_INITRAMFS_SCRIPT = """
mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"
echo MODULES=list > "$1/etc/initramfs-tools/conf.d/small"
printf 'virtio_pci\\nvirtio_blk\\next4\\n' > "$1/usr/share/initramfs-tools/modules.d/node"
"""

PACK_SCRIPT = """
set -e
install -D -m 600 key.pub tree/root/.ssh/authorized_keys
install -m 644 tree/boot/vmlinuz-* kernel
install -m 644 tree/boot/initrd.img-* initrd
mke2fs -q -t ext4 -d tree root.img 6G
chmod 644 root.img
"""


def run_command(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def list_packages(release, kernel_release):
    """Return the node's packages and slotguard's dependencies, as the guest has no network."""
    control = (PROJECT / "packaging/deb/control").read_text()
    depends = re.search(r"^Depends: (.*)", control, re.MULTILINE)[1]
    node_packages = f"{NODE_PACKAGES} {EXTRA_PACKAGES.get(release, '')}".split()
    if kernel_release:
        node_packages = [
            f"{name}/{kernel_release}" if "linux-image" in name else name for name in node_packages
        ]
    return node_packages + [entry.split()[0] for entry in depends.split(",")]


def get_host_apt_options(kernel_release):
    """Return mmdebstrap arguments for the host's Debian mirror, if any, and its apt options."""
    options = re.findall(
        r"^Acquire::(?:Check-|https?::Proxy).*", run_command("apt-config", "dump"), re.M
    )
    mirrors = run_command("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    sources = mirrors.split()[:1]
    sources += [f"deb {mirror} {kernel_release} main" for mirror in sources if kernel_release]
    return [f"--aptopt={option}" for option in options] + sources


def ensure_image(release, kernel_release=None):
    """Return the directory with `kernel`, `initrd`, `root.img` and the ssh `key`.

    Build the image if it is not cached.
    """
    cache_key = repr(
        (
            MMDEBSTRAP,
            list_packages(release, kernel_release),
            CUSTOMISE_SCRIPT,
            SMALL_INITRAMFS_SCRIPT,
            PACK_SCRIPT,
        )
    )
    name = f"{release}+{kernel_release}" if kernel_release else release
    image = CACHE_DIRECTORY / f"{name}-{hashlib.sha256(cache_key.encode()).hexdigest()[:12]}"
    if not image.exists():
        for stale_image in CACHE_DIRECTORY.glob(f"{name}-*"):
            subprocess.run([*AS_ROOT, "rm", "-rf", "--one-file-system", stale_image], check=True)
        print(f"Building the {name} image, once (a minute or two)\n", end="", flush=True)
        build_image(release, kernel_release, image.with_suffix(".partial")).rename(image)
    return image


def build_image(release, kernel_release, directory):
    directory.mkdir(parents=True)
    log_path = directory / "build.log"
    steps = [
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"],
        [
            *AS_ROOT,
            *MMDEBSTRAP,
            "--variant=apt",
            f"--include={','.join(list_packages(release, kernel_release))}",
            "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg",
            "--dpkgopt=force-unsafe-io",
            f"--setup-hook={SMALL_INITRAMFS_SCRIPT}",
            '--customize-hook=chroot "$1" bash < customise.sh',
            release,
            "tree",
            *get_host_apt_options(kernel_release),
        ],
        [*AS_ROOT, "sh", "-c", PACK_SCRIPT],
        [*AS_ROOT, "rm", "-rf", "--one-file-system", "tree"],
    ]
    (directory / "customise.sh").write_text(CUSTOMISE_SCRIPT)
    with log_path.open("w") as log_file:
        for step in steps:
            if subprocess.run(step, cwd=directory, stdout=log_file, stderr=log_file).returncode:
                raise RuntimeError(
                    f"image build failed in {directory}:\n{log_path.read_text()[-3000:]}"
                )
    return directory


if __name__ == "__main__":
    with ThreadPoolExecutor() as executor:
        list(executor.map(ensure_image, RELEASES))
