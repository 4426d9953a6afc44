import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from slotguard import wrapper

BYTES_WITHOUT_NUL = st.binary().filter(lambda text: b"\0" not in text)
WRAPPER_COMMAND = [sys.executable, "-IS", wrapper.__file__]


@settings(max_examples=20)
@given(BYTES_WITHOUT_NUL, BYTES_WITHOUT_NUL, st.sampled_from(["", "trap '' PIPE INT;"]))
def test_arguments_environment_and_exit_status_pass_through(argument, value, trap):
    script = "cat /proc/$$/cmdline /proc/$$/environ; grep SigIgn /proc/$$/status; exit 7"
    direct, wrapped = (
        subprocess.run(
            [
                "/bin/sh",
                "-c",
                f'{trap} "$@"; exit $?',
                "parent",
                *prefix,
                "/bin/sh",
                "-c",
                script,
                argument,
            ],
            env={"TEST_VALUE": value, "PYTHONHOME": "/nonexistent"},
            capture_output=True,
        )
        for prefix in ([], WRAPPER_COMMAND)
    )
    assert (wrapped.returncode, wrapped.stdout, wrapped.stderr) == (7, direct.stdout, b"")


def test_missing_program_exits_127_and_reports_path():
    result = subprocess.run([*WRAPPER_COMMAND, "/no/such"], capture_output=True, text=True)
    assert (result.returncode, "/no/such: No such file" in result.stderr) == (127, True)
