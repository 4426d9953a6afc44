"""Unpack into a guest the programs that only `make soak` needs, which its image lacks."""

import subprocess
from zlib import crc32

from . import image

# By name: the Debian suite, and the packages.
TOOL_SETS = {
    "build": ("forky", "gcc,libc6-dev,git,xz-utils"),
    "java": ("forky", "default-jre-headless"),
    "apptainer": ("sid", "apptainer,squashfuse,fuse3,squashfs-tools,busybox-static"),
    "fleet": ("trixie", "rpm,python3-apt,prometheus,prometheus-node-exporter"),
}


def ensure_archive(name):
    suite, packages = TOOL_SETS[name]
    archive = image.CACHE_DIRECTORY / f"tools-{name}-{crc32(packages.encode()):08x}.tar"
    if not archive.exists():
        options = ["--quiet", "--variant=extract", f"--include={packages}"]
        options += ["--keyring=/usr/share/keyrings/debian-archive-keyring.gpg"]
        partial_archive = archive.with_suffix(".partial.tar")
        command = [*image.AS_ROOT, *image.MMDEBSTRAP, *options, suite, partial_archive]
        subprocess.run([*command, *image.get_host_apt_options(None)], check=True)
        partial_archive.rename(archive)
    return archive


def install_tools(guest, name):
    """Files that the guest already has are kept."""
    script = "tar -C / -x --skip-old-files --exclude=./usr/share/doc ./usr ./etc; ldconfig"
    guest.run_script(script, stdin=ensure_archive(name).read_bytes())
