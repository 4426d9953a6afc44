"""Run a program with a timeout. HTCondor's calls can hang, and the bindings hold the GIL."""

import os
import subprocess
import sys
from collections.abc import Iterator
from typing import IO

from slotguard import SlotguardError, TemporaryError
from slotguard.linux.memfd import create_memory_file

TOOL_TIMEOUT_SECONDS = 30


def build_module_command(module: str, *arguments: str) -> list[str]:
    """Return a command that runs `module`, with the libraries that a package has beside ours."""
    code = f"import sys; sys.path[:] = {sys.path!r}\n"
    code += f"import runpy; runpy.run_module({module!r}, None, '__main__')"
    return [sys.executable, "-c", code, *arguments]


def run_command(*command: str, timeout_seconds: int = TOOL_TIMEOUT_SECONDS) -> str:
    """Return the standard output. Raise `TemporaryError` unless the program is missing."""
    return "".join(iterate_output_lines(*command, timeout_seconds=timeout_seconds))


def iterate_output_lines(*command: str, timeout_seconds: int) -> Iterator[str]:
    """Like `run_command`, but with one line on the heap at a time. Runs at the first `next`."""
    try:
        fd = create_memory_file("output")
        # By default a carriage return would end a line, which to HTCondor it does not.
        with open(fd, encoding="utf-8", errors="replace", newline="\n") as file:
            _run_to_file(command, file, timeout_seconds)
            file.seek(0)
            yield from file
    except FileNotFoundError:
        raise SlotguardError(f"HTCondor is not installed: {command[0]} is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise TemporaryError(f"{command[0]} gave no answer in {timeout_seconds} s") from None
    except OSError as error:
        raise TemporaryError(f"cannot run {command[0]}: {error}") from None


def _run_to_file(command: tuple[str, ...], output: IO[str], timeout_seconds: int) -> None:
    result = subprocess.run(
        command,
        # Otherwise `condor_status` ends after 60 s, whatever `timeout_seconds` is.
        env=os.environ | {"_CONDOR_QUERY_TIMEOUT": str(2 * timeout_seconds)},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.PIPE,
        timeout=timeout_seconds,
    )
    if result.returncode:
        message = " ".join(result.stderr.decode(errors="replace").split())
        raise TemporaryError(message or f"{command[0]} exited with status {result.returncode}")
