"""A QEMU guest with a real kernel and systemd, accessed by ssh on the loopback address."""

import re
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from .image import PROJECT, ensure_image

BOOT_TIMEOUT_SECONDS = 180
# An emulated kernel occasionally hangs, or panics when one core executes code that the other is
# patching. A successful boot writes to the console every few seconds.
MAX_BOOT_ATTEMPTS, CONSOLE_IDLE_TIMEOUT_SECONDS = 3, 45
DEFAULT_TIMEOUT_SECONDS = 180
# With address randomization QEMU retranslates every program, which halves the guest's speed.
KERNEL_SPEED_OPTIONS = "norandmaps mitigations=off init_on_alloc=0"
# Sparse files: vdb and vdc for scratch, vdd for swap, vde for individual tests.
EXTRA_DISK_SIZES = ("24G", "24G", "1G", "16G")


def wait_until(
    predicate, description, timeout_seconds=DEFAULT_TIMEOUT_SECONDS, interval_seconds=0.3
):
    """Call `predicate` every `interval_seconds` and return its first truthy result.

    Raise TimeoutError, naming `description`, after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_seconds} s waiting for {description}")
        time.sleep(interval_seconds)
    return result


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def get_cpu_options():
    has_virtualization = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    kvm = Path("/dev/kvm")
    if has_virtualization and kvm.exists() and subprocess.run(["test", "-w", kvm]).returncode == 0:
        return ["-accel", "kvm", "-cpu", "host"]
    # Westmere has no AVX, which is slower under emulation than the non-AVX code paths.
    return ["-accel", "tcg,thread=multi", "-cpu", "Westmere"]


class Guest:
    def __init__(self, release, kernel_release=None, memory_mib=6144):
        self.release = release
        self.memory_mib = memory_mib
        self.image_directory = ensure_image(release, kernel_release)
        # The log is per checkout, so that two checkouts can run guests of the same release.
        self.console_log = PROJECT / "build" / f"console-{release}.log"
        self.console_log.parent.mkdir(exist_ok=True)

    def __enter__(self):
        for attempts_left in reversed(range(MAX_BOOT_ATTEMPTS)):
            self._start_qemu()
            try:
                wait_until(
                    self._is_ssh_ready,
                    f"ssh; see {self.console_log}",
                    BOOT_TIMEOUT_SECONDS,
                    interval_seconds=1,
                )
                break
            except BaseException as error:
                self.__exit__()
                if not (attempts_left and isinstance(error, TimeoutError)):
                    raise
                self.console_log.rename(self.console_log.with_suffix(".hung"))
        return self

    def __exit__(self, *_):
        self._qemu.kill()
        self._qemu.wait()
        self._temp_directory.cleanup()

    def _start_qemu(self):
        self._temp_directory = tempfile.TemporaryDirectory(prefix="slotguard-", dir="/var/tmp")
        temp_directory = Path(self._temp_directory.name)
        port = find_free_port()
        self.console_log.write_text("")
        options = {
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
            "LogLevel": "ERROR",
            "BatchMode": "yes",
            "IdentitiesOnly": "yes",
            "ConnectTimeout": "10",
            "ControlMaster": "auto",
            "ControlPersist": "600",
            "ControlPath": temp_directory / "ssh",
        }
        self.ssh_command = [
            "ssh",
            "-F",
            "none",
            "-i",
            str(self.image_directory / "key"),
            "-p",
            str(port),
        ]
        self.ssh_command += [f"-o{name}={value}" for name, value in options.items()] + [
            "root@127.0.0.1"
        ]
        command = ["setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64", *get_cpu_options()]
        command += ["-smp", "2", "-m", str(self.memory_mib), "-nodefaults", "-display", "none"]
        command += ["-serial", f"file:{self.console_log}", "-no-reboot"]
        command += [
            "-kernel",
            self.image_directory / "kernel",
            "-initrd",
            self.image_directory / "initrd",
        ]
        command += [
            "-append",
            f"root=/dev/vda rw console=ttyS0 fsck.mode=skip {KERNEL_SPEED_OPTIONS}",
        ]
        command += ["-device", "virtio-rng-pci", "-device", "virtio-net-pci,netdev=net,romfile="]
        command += ["-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"]
        command += [
            "-drive",
            f"file={self.image_directory}/root.img,format=raw,if=virtio,snapshot=on",
        ]
        for index, size in enumerate(EXTRA_DISK_SIZES):
            disk = temp_directory / f"disk{index}"
            subprocess.run(["truncate", "-s", size, disk], check=True)
            command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
        self._qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def _is_ssh_ready(self):
        if self._qemu.poll() is not None:
            raise RuntimeError(f"QEMU exited; see {self.console_log}")
        if self.try_script("true").returncode == 0:
            return True
        is_console_idle = (
            time.time() - self.console_log.stat().st_mtime > CONSOLE_IDLE_TIMEOUT_SECONDS
        )
        if is_console_idle or b"Kernel panic" in self.console_log.read_bytes():
            raise TimeoutError(f"guest hung or panicked during boot; see {self.console_log}")
        return False

    def try_script(self, script, stdin=b"", user=None, timeout_seconds=600):
        """Run shell `script` as `user` (default: root) and return the CompletedProcess."""
        script = f"set -e\n{script}"
        if user:
            switch = f"setpriv --reuid={user} --regid={user} --init-groups --reset-env"
            script = f"cd ~{user}; {switch} sh -c {shlex.quote(script)}"
        result = subprocess.run(
            [*self.ssh_command, script], input=stdin, capture_output=True, timeout=timeout_seconds
        )
        result.stdout = result.stdout.decode(errors="replace")
        result.stderr = result.stderr.decode(errors="replace")
        return result

    def run_script(self, script, **options):
        """Run shell `script`, assert that its exit status is 0, and return its stdout."""
        result = self.try_script(script, **options)
        assert result.returncode == 0, (
            f"{script}\nexit {result.returncode}\n{result.stdout}{result.stderr}"
        )
        return result.stdout

    def write_file(self, path, content, mode="644"):
        content = content.encode() if isinstance(content, str) else content
        self.run_script(f"install -D -m {mode} /dev/stdin {path}", stdin=content)
