"""A one-node HTCondor pool in a guest, with slotguard's package installed."""

import json
import re
import shlex
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from .guest import DEFAULT_TIMEOUT_SECONDS, Guest, wait_until
from .image import PROJECT

NODE_DIRECTORY = Path(__file__).parent
EVENT_PATTERN = re.compile(r"^(\d{3}) \(.*?\) \S+ \S+ (.*?)^\.\.\.$", re.MULTILINE | re.DOTALL)
EXECUTED, EVICTED, TERMINATED, ABORTED, SUSPENDED, HELD = 1, 4, 5, 9, 10, 12


@dataclass
class Outcome:
    state: str  # "held", "exit 0", "signal 9" or "removed"
    code: tuple[int, int] | None = None
    reason: str = ""


class Job:
    def __init__(self, pool, job_id, directory):
        self.pool, self.id, self.directory = pool, job_id, directory

    def read_events(self, *event_codes):
        log = self.pool.run_script(f"cat {self.directory}/log")
        return [
            (int(event_code), text)
            for event_code, text in EVENT_PATTERN.findall(log)
            if int(event_code) in event_codes
        ]

    def wait_for_event(self, *event_codes, match_count=1):
        pattern = "|".join(f"^{event_code:03} " for event_code in event_codes)
        self._require_line(f"tail -n +1 -F {self.directory}/log", pattern, match_count)
        return wait_until(
            lambda: self.read_events(*event_codes)[match_count - 1 :], "the complete event record"
        )[0]

    def _require_line(self, follow_command, pattern, match_count):
        if not self.pool.wait_for_line(follow_command, pattern, match_count):
            file_tails = self.pool.try_script(f"cd {self.directory}; tail -n 30 log out err").stdout
            journal_messages = "\n".join(entry["message"] for entry in self.read_journal())
            raise TimeoutError(
                f"job {self.id} timed out waiting for {pattern}\n{file_tails}\n{journal_messages}"
            )

    def wait_for_outcome(self, occurrence=1):
        """Wait for termination, removal or hold number `occurrence`, and return its Outcome."""
        event_code, text = self.wait_for_event(TERMINATED, ABORTED, HELD, match_count=occurrence)
        if event_code == HELD:
            match = re.search(r"\n\t(.*)\n\tCode (\d+) Subcode (\d+)", text)
            return Outcome("held", (int(match[2]), int(match[3])), match[1])
        if event_code == ABORTED:
            return Outcome("removed")
        termination_type, value = re.search(r"\((return value|signal) (\d+)\)", text).groups()
        stderr = self.pool.run_script(f"cat {self.directory}/err")
        return Outcome(
            f"{'signal' if termination_type == 'signal' else 'exit'} {value}", reason=stderr
        )

    def read_output(self):
        return self.pool.try_script(f"cat {self.directory}/out").stdout

    def wait_for_output(self, pattern="ready", match_count=1):
        files = f"{self.directory}/out {self.directory}/log"
        self._require_line(
            f"tail -n +1 -F {files}", f"{pattern}|^00{TERMINATED} |^0{HELD} ", match_count
        )
        assert len(re.findall(pattern, self.read_output())) >= match_count, self.wait_for_outcome()

    def send_trigger(self, trigger="go"):
        self.pool.run_script(f"touch {self.directory}/{trigger}")

    def read_journal(self, event=None):
        return self.pool.read_journal(event, job=self.id)

    def wait_for_journal_event(self, event):
        return wait_until(
            lambda: self.read_journal(event), f"{event} of job {self.id}", interval_seconds=1
        )[0]

    def query_attribute(self, expression):
        query = f"{self.id} -af {shlex.quote(expression)}"
        return self.pool.run_script(
            f"condor_q {query} | grep . || condor_history -limit 1 {query}"
        ).strip()


class Pool(Guest):
    daemon_enabled = True
    _id_counter = count()

    def set_up(self):
        self.run_script((NODE_DIRECTORY / "setup.sh").read_text())
        self.write_file(
            "/etc/condor/config.d/10-node.conf", (NODE_DIRECTORY / "node.conf").read_text()
        )
        self.install_package()
        self.run_script(f"systemctl start {'slotguard' * self.daemon_enabled} condor")
        self.wait_for_slots()

    def wait_for_line(self, follow_command, pattern, match_count=1):
        """Return whether `follow_command` prints `match_count` lines matching `pattern` in time.

        The wait runs in the guest, because polling over ssh would use much of the guest's CPU.
        """
        script = f"""
            exec 3< <(exec timeout {DEFAULT_TIMEOUT_SECONDS} {follow_command} 2>/dev/null)
            grep -acE -m {match_count} {shlex.quote(pattern)} <&3 || true
            kill $! 2>/dev/null || true
        """
        return int(self.run_script(script)) == match_count

    def install_package(self):
        (package,) = PROJECT.glob("dist/slotguard_*.deb")
        self.write_file("/root/slotguard.deb", package.read_bytes())
        self.write_file(
            "/usr/local/lib/jobs/job_helpers.py", (NODE_DIRECTORY / "job_helpers.py").read_text()
        )
        self.run_script("apt-get install -y --reinstall /root/slotguard.deb")
        self.run_script("python3 -m compileall -q /usr/local/lib/jobs")

    def wait_for_verification(self):
        """Wait until the startd has verified each job, which it does within 10 s of its start."""

        def are_all_verified():
            status = self.try_script("slotguard status --json").stdout
            return status and all(job["verified"] for job in json.loads(status)["jobs"])

        wait_until(are_all_verified, "the jobs to be verified", interval_seconds=1)

    def wait_for_slots(self, slot_count=4):
        script = "condor_status -af Name | grep -cv ^slot._; condor_status -schedd -af Name"
        wait_until(
            lambda: re.match(rf"{slot_count}\n.", self.try_script(script).stdout),
            "the slots and the schedd",
            interval_seconds=1,
        )

    def submit_job(
        self,
        code,
        cgroup_mode="condor",
        scratch="xfs",
        user="alice",
        setup_script="",
        job_count=1,
        **submit_commands,
    ):
        """Submit Python source `code`, which can use every name in `job_helpers`.

        A capitalized key of `submit_commands` is a job attribute. `setup_script` is a shell script
        that prepares the submit directory.
        """
        directory = f"/var/lib/jobs/{next(self._id_counter)}"
        timeout_seconds = DEFAULT_TIMEOUT_SECONDS if self.daemon_enabled else 20
        description = {
            "executable": "/usr/bin/python3",
            "arguments": f"-sS {directory}/job.py",
            "transfer_executable": "false",
            "should_transfer_files": "yes",
            "transfer_output_files": '""',
            "environment": '"PYTHONPATH=/usr/local/lib/jobs'
            f' TEST_DIRECTORY={directory} TEST_TIMEOUT_SECONDS={timeout_seconds}"',
            "requirements": f'Cgroups == "{cgroup_mode}" && Scratch == "{scratch}"',
            "request_memory": "128M",
            "request_disk": "40M",
            "log": "log",
            "output": "out",
            "error": "err",
            "stream_output": "true",
        } | {f"{'MY.' * name[0].isupper()}{name}": value for name, value in submit_commands.items()}
        lines = [f"{name} = {value}" for name, value in description.items() if value is not None]
        submit_output = self.run_script(
            f"mkdir {directory}; cd {directory}; cat > job.py; {setup_script or ':'}\n"
            f"printf '%s\\n' {shlex.join(lines)} 'queue {job_count}' | condor_submit -terse",
            stdin=f"from job_helpers import *\n{textwrap.dedent(code)}".encode(),
            user=user,
        )
        return Job(self, submit_output.split()[0], directory)

    def remove_all_jobs(self):
        """Remove all jobs and wait until their starters have exited and deleted the sandboxes."""
        self.try_script("condor_rm -all || true; pkill -QUIT -x condor_starter")
        wait_until(
            lambda: self.try_script("pgrep -x condor_starter").returncode, "all starters to exit"
        )

    def read_journal(self, event=None, **fields):
        """Return slotguard's journal entries that match `event` and `fields`.

        Field names are in lower case, without the SLOTGUARD_ prefix.
        """
        fields |= {"event": event} if event else {}
        matches = [f"SLOTGUARD_{name.upper()}={value}" for name, value in fields.items()]
        lines = self.run_script(f"journalctl -t slotguard -o json --all {shlex.join(matches)}")
        return [
            {name.removeprefix("SLOTGUARD_").lower(): value for name, value in entry.items()}
            for entry in map(json.loads, lines.splitlines())
        ]

    def reload_daemon(self):
        """Reload the daemon and return its `reloaded` or `bad_settings` journal message."""

        def read_reload_messages():
            events = ("reloaded", "bad_settings")
            matches = " ".join(f"SLOTGUARD_EVENT={event}" for event in events)
            return self.run_script(f"journalctl -o cat {matches}").splitlines()

        if not self.daemon_enabled:
            return None
        previous_count = len(read_reload_messages())
        self.try_script("systemctl reload slotguard")
        return wait_until(lambda: read_reload_messages()[previous_count:], "the reload")[-1]

    @contextmanager
    def override_config(self, text, name="60-test.conf"):
        """Apply the settings in `text` within the context, and yield the reload message.

        HTCondor is also reconfigured, unless every setting starts with SLOTGUARD_.
        """
        text, path = textwrap.dedent(text), f"/etc/condor/config.d/{name}"
        affects_htcondor = re.search(r"^(?!SLOTGUARD_)\w", text, re.MULTILINE)

        def apply_config():
            if affects_htcondor:
                self.reconfigure_htcondor()
            return self.reload_daemon()

        self.write_file(path, text)
        try:
            yield apply_config()
        finally:
            self.run_script(f"rm {path}")
            apply_config()

    @contextmanager
    def restart_with_config(self, text, slot_count=4):
        """Restart HTCondor with `text`, for settings that the startd reads only at startup."""

        def restart_htcondor(expected_count):
            self.reload_daemon()
            self.run_script("systemctl restart condor")
            self.wait_for_slots(expected_count)

        self.remove_all_jobs()
        self.write_file(path := "/etc/condor/config.d/62-test.conf", textwrap.dedent(text))
        try:
            restart_htcondor(slot_count)
            yield
        finally:
            self.remove_all_jobs()
            self.run_script(f"rm {path}")
            restart_htcondor(4)

    def reconfigure_htcondor(self):
        generation = next(self._id_counter)
        self.write_file(
            "/etc/condor/config.d/11-generation.conf", f"TEST_GENERATION = {generation}\n"
        )
        self.run_script("systemctl reload condor")
        script = (
            "condor_config_val -startd TEST_GENERATION; condor_config_val -schedd TEST_GENERATION"
        )
        wait_until(
            lambda: self.try_script(script).stdout.split() == [str(generation)] * 2, "the reconfig"
        )

    @contextmanager
    def daemon_stopped(self):
        self.run_script("systemctl stop slotguard")
        try:
            yield
        finally:
            self.start_daemon()

    @contextmanager
    def startd_stopped(self):
        """Yield a function that stops the startd until the context ends."""
        try:
            yield lambda: self.run_script("pkill -STOP -x condor_startd")
        finally:
            self.run_script("pkill -CONT -x condor_startd")

    def start_daemon(self):
        if self.daemon_enabled:
            self.run_script("systemctl start slotguard")
