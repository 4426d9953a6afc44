"""What a job's owner gets: the warning, the peaks in the job ad, and advice."""

import json
import re

import pytest

from tests.node.guest import wait_until
from tests.node.image import PROJECT

from .cases import (
    MIB,
    assert_completes,
    assert_held,
    assert_held_for_memory,
    make_cases,
    parametrize_job,
    parametrize_jobs,
)

pytestmark = pytest.mark.quick_on("forky")
CONFIG = "SLOTGUARD_WALL_TIME_LIMIT = TARGET.MaxRuntime ?: undefined"
SOAK = {"marks": [pytest.mark.soak]}
WARNED = {"SlotguardWarningSignal": '"SIGUSR1"'}
AWAIT_WARNING = """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    wait_for_limits()
    {}
    signal.sigwait([signal.SIGUSR1])
    print_line("warned")
    {}
"""


def read_retry_commands():
    """Return the submit commands of docs/held.md, with a first request of 128 MiB."""
    text = (PROJECT / "docs/held.md").read_text().replace("1024 * pow", "128 * pow")
    return dict(re.findall(r"^(request_memory|periodic_release) = (.*)", text, re.MULTILINE))


def query_peaks(job):
    """Return the peak memory and disk usage in MiB."""
    names = "strcat(SlotguardPeakMemoryUsage, ' ', SlotguardPeakDiskUsage)".replace("'", '"')
    text = wait_until(lambda: job.query_attribute(names), "the job ad")
    memory_mib, disk_kib = map(int, text.split())
    return memory_mib, disk_kib / 1024


@parametrize_jobs(
    make_cases(
        "disk",
        AWAIT_WARNING.format("write_file('old', 37)", "os.truncate('old', 0); write_file('x', 37)"),
        **WARNED,
    ),
    make_cases("memory", AWAIT_WARNING.format("allocate_memory(113)", ""), **WARNED),
)
def test_job_can_clean_up_on_warning_and_go_on(job):
    assert_completes(job)
    (entry,) = job.read_journal("warning")
    assert (job.read_output(), "gets SIGUSR1" in entry["message"]) == ("warned\n", True)


@parametrize_job(
    AWAIT_WARNING.format("write_file('result', 37)", ""),
    transfer_output_files="result",
    **WARNED | SOAK,
)
def test_job_can_exit_on_warning_with_its_output_transferred(job):
    assert_completes(job)
    assert int(job.pool.run_script(f"stat -c %s {job.directory}/result")) == 37 * MIB


@parametrize_job(
    AWAIT_WARNING.format(
        "if os.path.exists('checkpoint'): sys.exit(print_line('resumed'))",
        "open('checkpoint', 'w'); sys.exit(85)",
    ),
    checkpoint_exit_code=85,
    transfer_checkpoint_files="checkpoint",
    MaxRuntime=60,
    **WARNED | SOAK,
)
def test_job_can_checkpoint_on_warning_before_time_limit(job):
    job.wait_for_output("resumed")
    assert job.read_journal("warning")[0]["resource"] == "wall_time"


@parametrize_jobs(
    make_cases("unset", "write_file('data', 37); wait_for_disk_scan()", ["own"]),
    make_cases(
        "invalid",
        "write_file('data', 37); wait_for_disk_scan()",
        ["condor"],
        SlotguardWarningSignal='"SIGKILL"',
    ),
)
def test_job_without_valid_signal_is_only_logged(job, request):
    assert_completes(job)
    assert len(job.read_journal("warning")) == 1
    assert len(job.read_journal("not_enforced")) == ("invalid" in request.node.name)


@parametrize_job(
    """
    wait_for_limits()
    os.close(write_file("cached", 150))
    memory = allocate_memory(100)
    print_line(os.getcwd(), "ready")
    wait_for_trigger()
    memory.close()
    os.unlink("cached")
    """,
    request_memory="512M",
    request_disk="400M",
)
def test_job_ad_has_peaks_of_completed_job_without_page_cache(job):
    job.wait_for_output()
    scratch_path = job.read_output().split()[0]
    paths = f"{scratch_path}/.update.ad {scratch_path}/../htcondor/.update.ad"
    script = f"grep -sqE 'PeakMemoryUsage = +[0-9]{{3}}' {paths}"
    wait_until(lambda: not job.pool.try_script(script).returncode, "the peak in .update.ad")
    job.send_trigger()
    assert_completes(job)
    memory_mib, disk_mib = query_peaks(job)
    assert (100 <= memory_mib <= 125, 149 <= disk_mib <= 155) == (True, True), query_peaks(job)


@parametrize_job(
    "wait_for_limits(); allocate_memory(900); sleep_until_held()", request_memory="384M"
)
def test_job_ad_has_peak_of_job_held_for_memory(job):
    assert_held_for_memory(job, 384)
    assert query_peaks(job)[0] >= 384


@parametrize_job(
    """
    wait_for_limits()
    os.posix_fallocate(os.open("/tmp/excess", os.O_WRONLY | os.O_CREAT), 0, 300 * MIB)
    sleep_until_held()
    """
)
def test_held_job_gets_its_peak_a_known_path_and_twice_its_usage(job):
    reason = assert_held(job, 104)
    assert 299 <= query_peaks(job)[1] <= 305
    size_mib = float(re.search(r"Largest file: /tmp/excess \(([\d.]+) MiB", reason)[1])
    assert int(re.search(r"Set request_disk = (\d+)M", reason)[1]) >= 2 * size_mib
    assert ("retry_request_disk" in reason) == (job.pool.release == "forky")


@parametrize_job(
    "wait_for_limits(); os.system('fallocate -l 100G huge'); sleep_until_held()", **SOAK
)
def test_advice_after_fallocate_past_disk_size_covers_whole_file(job):
    reason = assert_held(job, 104)
    # On ext4 the job can be stopped while its file is still growing.
    match = re.search(r"Largest file: huge \(([\d.]+) ([MG])iB", reason)
    assert match, reason
    size_mib = float(match[1]) * (1024 if match[2] == "G" else 1)
    assert int(re.search(r"Set request_disk = (\d+)M", reason)[1]) >= size_mib


@parametrize_job(
    "wait_for_limits(); allocate_memory(200); time.sleep(3)",
    **read_retry_commands(),
    **SOAK,
)
def test_release_expression_of_manual_doubles_memory_after_hold(job):
    assert_held_for_memory(job)
    assert job.wait_for_outcome(occurrence=2).state == "exit 0"


@parametrize_job(
    "sleep_until_held()",
    setup_script="head -c 62M /dev/urandom > input",
    transfer_input_files="input",
    **SOAK,
)
def test_advice_for_oversized_input_covers_all_of_it(job):
    reason = assert_held(job, 104)
    assert int(re.search(r"Its input is about (\d+) MiB", reason)[1]) >= 62
    assert int(re.search(r"Set request_disk = (\d+)M", reason)[1]) >= 124


@parametrize_job(
    """
    import subprocess
    wait_for_limits()
    subprocess.run(["/usr/bin/slotguard", "explain", "--json"])
    """
)
def test_job_can_explain_itself(job):
    assert_completes(job)
    assert [entry["job"] for entry in json.loads(job.read_output())["jobs"]] == [job.id]
