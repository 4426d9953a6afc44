"""Helper functions for test jobs. This module runs on the node, in the job's process."""

import mmap
import os
import signal
import sys
import time

MIB = 1 << 20
allocations = []


def print_line(*values):
    os.write(1, (" ".join(map(str, values)) + "\n").encode())


def allocate_memory(size_mib, flags=mmap.MAP_PRIVATE):
    memory = mmap.mmap(-1, size_mib * MIB, flags=flags)
    for offset in range(0, size_mib * MIB, mmap.PAGESIZE):
        memory[offset] = 1
    allocations.append(memory)
    return memory


def write_file(path, size_mib, flags=0):
    """Append `size_mib` MiB to `path` and return the open file descriptor."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | flags)
    block = mmap.mmap(-1, MIB)
    for _ in range(size_mib):
        os.write(fd, block)
    return fd


def create_files(file_count, size_bytes=1, prefix="f"):
    for index in range(file_count):
        fd = os.open(f"{prefix}{index}", os.O_WRONLY | os.O_CREAT)
        os.write(fd, bytes(size_bytes))
        os.close(fd)


def consume_cpu(seconds):
    deadline = time.process_time() + seconds
    while time.process_time() < deadline:
        pass


def fork_child(target):
    if not (pid := os.fork()):
        target()
        os._exit(0)
    return pid


def get_cgroup():
    with open("/proc/self/cgroup") as file:
        return "/sys/fs/cgroup" + file.read().strip().partition("::")[2]


def get_limits_cgroup():
    path = get_cgroup()
    return os.path.dirname(path) if path.endswith((".scope", "/sshd")) else path


def read_cgroup_file(name):
    with open(f"{get_limits_cgroup()}/{name}") as file:
        return file.read().strip()


def wait_until(predicate, timeout_seconds=240):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        if time.monotonic() > deadline:
            sys.exit(f"wait_until timed out after {timeout_seconds} s")
        time.sleep(0.2)


def wait_for_limits():
    """Wait until slotguard has applied the cgroup limits, shortly after the job starts."""
    wait_until(lambda: "slot" in get_cgroup() and read_cgroup_file("pids.max") != "max")


def wait_for_trigger(trigger="go"):
    """Wait until the test calls `Job.send_trigger` with `trigger`."""
    wait_until(lambda: os.path.exists(f"{os.environ['TEST_DIRECTORY']}/{trigger}"), 900)


def sleep_until_held():
    """End a violating job: sleep for TEST_TIMEOUT_SECONDS, so it completes only if not held."""
    print_line("ready")
    time.sleep(float(os.environ["TEST_TIMEOUT_SECONDS"]))


def wait_for_disk_scan():
    """End a compliant job: sleep for longer than the interval of the periodic disk scan."""
    wait_for_limits()
    print_line("ready")
    time.sleep(6)


def ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def report_interruptions():
    """Print "interrupted" whenever epoll_wait returns EINTR, as it does after a cgroup freeze."""
    import ctypes

    libc = ctypes.CDLL(None)

    def wait_for_interruptions():
        epoll, events = libc.epoll_create1(0), ctypes.create_string_buffer(64)
        while libc.epoll_wait(epoll, events, 1, -1) == -1:
            print_line("interrupted")

    fork_child(wait_for_interruptions)
