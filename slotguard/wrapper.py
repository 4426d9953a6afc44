#!/usr/bin/python3 -IS
"""HTCondor's USER_JOB_WRAPPER: waits until slotguard has confined this process, and runs the job.

It is installed as a standalone script, and imports only built-in modules to minimize startup time.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys
import time

SOCKET_PATH = "/run/slotguard/socket"
# Connection attempts are retried for this duration, which covers a daemon restart.
CONNECT_TIMEOUT_SECONDS = 3
RESPONSE_TIMEOUT_SECONDS = 20


def wait_for_limits() -> None:
    deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.settimeout(RESPONSE_TIMEOUT_SECONDS)
            connection.connect(SOCKET_PATH)
            connection.sendall(b"confine\n")
            if connection.recv(1):
                return
        except OSError:
            pass
        finally:
            connection.close()
        time.sleep(0.1)


def restore_signals() -> None:
    """Restore the inherited dispositions of SIGPIPE and SIGXFSZ, which Python sets to SIG_IGN.

    They are read from the parent's `SigIgn` mask.
    """
    try:
        with open(f"/proc/{os.getppid()}/status", "rb") as file:
            ignored_mask = int(file.read().partition(b"\nSigIgn:")[2].split()[0], 16)
    except OSError:  # /proc hides other users' processes. HTCondor's starter ignores SIGPIPE.
        ignored_mask = 1 << _signal.SIGPIPE - 1
    for signal_number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        if not ignored_mask & 1 << signal_number - 1:
            _signal.signal(signal_number, _signal.SIG_DFL)


def main(command: list[str]) -> int:
    if not command:
        print("usage: slotguard-wrapper PROGRAM [ARGUMENT...]", file=sys.stderr)
        return 2
    # Read the original environment, because Python adds LC_CTYPE to `os.environ`.
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    environment = {name: value for name, separator, value in entries if name and separator}
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    # These variables only mark the process as a job. The daemon identifies it through the kernel.
    if environment.get(b"_CONDOR_JOB_AD") or environment.get(b"_CONDOR_MACHINE_AD"):
        wait_for_limits()
    restore_signals()
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"slotguard-wrapper: {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
