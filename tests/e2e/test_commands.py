import json
import re

import pytest

from tests.node.guest import wait_until

from .cases import EXCEED_DISK, assert_held, finish_jobs

pytestmark = pytest.mark.on("trixie")
METRICS_PATH = "/var/tmp/slotguard.prom"
CONFIG = f"""
    SLOTGUARD_DISK_LIMIT_KB = RequestDisk
    SLOTGUARD_ACTION = ifThenElse(Owner == "bob", "log", "hold")
    SLOTGUARD_METRICS_FILE = {METRICS_PATH}
    START = SlotguardHealthy
"""
MIB = 1 << 20


def run_json_command(pool, command, user=None):
    return json.loads(pool.try_script(f"slotguard {command} --json", user=user).stdout)


@pytest.fixture(scope="module")
def since_option(pool):
    return "--since @" + pool.run_script("date +%s").strip()


@pytest.fixture(scope="module")
def jobs(pool, since_option):
    compliant_job = pool.submit_job(
        "allocate_memory(60); write_file('secret', 20); print_line('ready'); wait_for_trigger()"
    )
    held_job = pool.submit_job(EXCEED_DISK)
    log_only_job = pool.submit_job("write_file('data', 100); wait_for_trigger()", user="bob")
    compliant_job.wait_for_output("ready")
    assert_held(held_job, 104)
    log_only_job.wait_for_journal_event("exceeded")
    log_only_job.send_trigger()
    for job in (held_job, log_only_job):
        job.wait_for_journal_event("finished")
    yield compliant_job, held_job, log_only_job
    finish_jobs(compliant_job)


def test_status_shows_usage_and_limits_to_any_user_but_no_file_names(pool, jobs):
    (row,) = run_json_command(pool, "status")["jobs"]
    assert (row["job"], row["state"], row["limits"]["disk"]) == (jobs[0].id, "running", 40 * MIB)
    assert 60 * MIB < row["usage"]["memory"] < 80 * MIB
    assert 20 * MIB <= row["usage"]["disk"] < 21 * MIB
    table = pool.run_script("slotguard status", user="bob")
    assert re.search(rf"{jobs[0].id} +alice +1_\d+ +running +\d+M/128M +0/0 +20M/40M", table)
    denied_result = pool.try_script(f"slotguard explain {jobs[0].id}", user="bob")
    assert (denied_result.returncode, "only root" in denied_result.stderr) == (1, True)
    assert pool.try_script("cat /run/slotguard/jobs/* /run/slotguard/feed", user="bob").stdout == ""


def test_status_watch_draws_bars_in_terminal(pool, jobs):
    watch_command = (
        "TERM=xterm LANG=C.UTF-8 script -qfc 'stty rows 24 cols 100; slotguard status --watch'"
    )
    assert pool.wait_for_line(f"env {watch_command} /dev/null", "20M/40M.*━")


def test_explain_shows_expression_source_file_and_largest_consumers(pool, jobs):
    text = pool.run_script(f"slotguard explain {jobs[0].id}")
    assert "SLOTGUARD_DISK_LIMIT_KB = RequestDisk  [/etc/condor/config.d/60-test.conf" in text
    assert "read TARGET.RequestDisk = 40960" in text
    assert re.search(r"Largest files\n +20 MiB +secret\n\nLargest processes\n.* python3", text)
    offline_script = f"""
        condor_q -allusers -long {jobs[0].id} > job.ad
        condor_status -long slot1@node > slot.ad
        slotguard explain --machine-ad slot.ad --job-ad job.ad
    """
    assert "disk: 40 MiB (action hold)" in pool.run_script(offline_script, user="bob")


def test_history_and_report_read_journal_and_ignore_spoofed_entries(pool, jobs, since_option):
    _, held_job, log_only_job = jobs
    entry = held_job.wait_for_journal_event("exceeded")
    fields = f"MESSAGE_ID={entry['message_id']}\nSLOTGUARD_RECORD={entry['record']}\nMESSAGE=x"
    pool.run_script("logger --journald", stdin=fields.encode(), user="bob")
    violations = run_json_command(pool, f"history {since_option}")["violations"]
    assert {(violation["job"], violation["action"]) for violation in violations} == {
        (held_job.id, "hold"),
        (log_only_job.id, "log"),
    }
    assert len(violations) == 2
    assert "Set request_disk" in pool.run_script(
        f"slotguard history {held_job.id} --resource disk --since 1h"
    )
    assert "No violations" in pool.run_script(f"slotguard history {held_job.id} --owner bob")
    alice, bob = run_json_command(pool, f"report {since_option}")["owners"]
    assert (alice["stopped"], bob["would_stop"], bob["disk"]["requested"]) == (1, 1, 40 * MIB)
    assert 100 * MIB <= bob["disk"]["fits_95"] < 102 * MIB
    assert "can read the journal" in pool.try_script("slotguard history", user="bob").stderr


@pytest.mark.soak
def test_pool_report_reads_history_and_names_silent_schedd(pool, jobs):
    silent_ad = 'MyType = "Scheduler"\nName = "silent"\nMyAddress = "<127.0.0.1:9>"\n'
    pool.run_script("condor_advertise UPDATE_SCHEDD_AD", stdin=silent_ad.encode())
    setting = "--set 'SLOTGUARD_DISK_LIMIT_KB = 2 * RequestDisk'"
    try:
        report = run_json_command(pool, f"report --pool --since 1h --owner bob {setting}")
    finally:
        query = 'MyType = "Query"\nTargetType = "Scheduler"\nRequirements = Name == "silent"\n'
        pool.run_script("condor_advertise INVALIDATE_SCHEDD_ADS", stdin=query.encode())
    (row,) = report["owners"]
    assert (list(report["silent_schedds"]), list(row["would_stop_by_resource"])) == (
        ["silent"],
        ["disk"],
    )
    assert 100 * MIB <= row["disk"]["fits_95"] < 102 * MIB


@pytest.mark.soak
def test_pool_status_shows_health_limits_and_usage(pool, jobs):
    def get_updated_node():
        pool.reconfigure_htcondor()  # Forces an immediate collector update.
        (node_status,) = run_json_command(pool, "status --pool")["nodes"]
        return node_status["usage"]["disk"] >= 20 * MIB and node_status

    node_status = wait_until(get_updated_node, "the slot attributes")
    assert (node_status["health"], node_status["jobs"], node_status["limits"]["disk"]) == (
        "ok",
        1,
        40 * MIB,
    )


def test_metrics_and_alerts_pass_promtool(pool, jobs):
    counter_pattern = r'slotguard_violations_total\{action="log",resource="disk"\} [1-9]'
    wait_until(
        lambda: re.search(counter_pattern, pool.try_script(f"cat {METRICS_PATH}").stdout),
        "metrics",
        interval_seconds=2,
    )
    assert pool.run_script(f"grep -c ^slotguard_ {METRICS_PATH}").strip() == "63"
    pool.run_script(f"promtool check metrics < {METRICS_PATH}")
    pool.run_script("promtool check rules /usr/share/slotguard/slotguard.rules.yml")


def test_doctor_passes_on_healthy_node(pool):
    assert "hold-route" in pool.run_script("slotguard doctor")


def test_journal_catalog_and_man_page_are_installed(pool, jobs):
    assert "slotguard explain" in pool.run_script("journalctl -x -n 1 SLOTGUARD_EVENT=exceeded")
    assert "doctor" in pool.run_script("man --warnings slotguard")


@pytest.mark.soak
def test_doctor_reports_each_misconfiguration(pool):
    def get_findings():
        return {
            finding["check"]: finding["problem"]
            for finding in run_json_command(pool, "doctor")["findings"]
        }

    pool.run_script("mkdir /xfs/own/dir_999999; mount -t tmpfs -o size=1M none /ext4/own")
    pool.write_file("/etc/condor/config.d/20-invalid.conf", "WANT_HOLD = DiskUsage > Disk\n")
    bad_settings = "WANT_VACATE = true\nMOUNT_UNDER_SCRATCH =\nSLOTGUARD_IO_READ_MBS = 1\n"
    pool.write_file("/etc/condor/config.d/zzz-invalid.conf", bad_settings)
    try:
        with pool.daemon_stopped():
            assert pool.try_script("slotguard doctor").returncode == 1
            findings = get_findings()
            pool.run_script("rm /etc/condor/config.d/*-invalid.conf")
    finally:
        pool.run_script("rmdir /xfs/own/dir_999999; umount /ext4/own")
    expected_checks = "service settings drop-in site-holds overcommit tmp orphans io-device"
    assert set(findings) == set(expected_checks.split())
    assert "zzz-invalid.conf" in findings["drop-in"]


@pytest.mark.soak
def test_doctor_reports_startd_without_hold_policy(pool):
    with pool.override_config("WANT_HOLD = false", "zzz-test.conf"):
        assert "holds no violating job" in pool.try_script("slotguard doctor").stdout
