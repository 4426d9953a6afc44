"""Following HTCondor's configuration, and health that every interface agrees on."""

import json

import pytest

from slotguard.doctor.node import START_RECIPE
from tests.node.guest import wait_until
from tests.node.pool import EXECUTED

from .cases import EXCEED_DISK, WITHIN_LIMITS, assert_completes, assert_held, finish_jobs

pytestmark = [pytest.mark.on("forky"), pytest.mark.soak]
CONFIG = "SLOTGUARD_METRICS_FILE = /run/slotguard.prom"
CONFIG_DIRECTORY = "/etc/condor/config.d"
QUERY_STARTD = "condor_status -direct $(head -1 /var/log/condor/.startd_address)"
READ_HEALTH = f"""
    {QUERY_STARTD} -af SlotguardHealthy | head -1
    slotguard status --pool | awk 'NR == 2 {{print $2}}'
    awk '/^slotguard_healthy/ {{print $2}}' /run/slotguard.prom
    slotguard doctor --fail-on error >/dev/null && echo passes || echo fails
"""
HEALTHY, UNHEALTHY = "true ok 1.0 passes", "false unhealthy 0.0 fails"


def wait_for_health(pool, expected):
    wait_until(lambda: " ".join(pool.run_script(READ_HEALTH).split()) == expected, expected)


def test_daemon_follows_reconfig_and_moved_execute_directory(pool):
    path = f"{CONFIG_DIRECTORY}/61-test.conf"
    job = pool.submit_job(f"write_file('data', 20); {WITHIN_LIMITS}")
    job.wait_for_output()
    pool.write_file(path, "SLOTGUARD_DISK_LIMIT_KB = 10240\n")
    try:
        pool.run_script("condor_reconfig")
        assert "limit of 10 MiB" in assert_held(job, 104)
        pool.write_file(path, "SLOT1_EXECUTE = /xfs/moved\n")
        pool.run_script("install -d -o condor -g condor /xfs/moved; systemctl restart condor")
        pool.wait_for_slots()
        assert_held(pool.submit_job(EXCEED_DISK), 104)
    finally:
        pool.remove_all_jobs()
        pool.run_script(f"rm {path}; systemctl restart condor")
        pool.wait_for_slots()


def test_reload_fails_and_names_misspelt_setting(pool):
    with pool.override_config("SLOTGUARD_DISK_LIMT_KB = 1", "61-test.conf"):
        assert pool.try_script("systemctl reload slotguard").returncode
        assert "SLOTGUARD_DISK_LIMT_KB" in pool.run_script("systemctl status slotguard")
        assert "SLOTGUARD_DISK_LIMT_KB" in pool.try_script("slotguard reload").stderr


def test_all_interfaces_report_overwritten_policy_as_unhealthy(pool):
    wait_for_health(pool, HEALTHY)
    with pool.override_config("PREEMPT = false\nWANT_HOLD = false", "zzz-test.conf"):
        wait_for_health(pool, UNHEALTHY)
    wait_for_health(pool, HEALTHY)


def test_purged_configuration_does_not_end_dry_run(pool):
    with pool.override_config('SLOTGUARD_ACTION = "log"', "61-test.conf"):
        purge = f"mkdir /root/purged; cd {CONFIG_DIRECTORY}; mv *slotguard* 6?-test* /root/purged"
        pool.run_script(f"{purge}; condor_reconfig")
        try:
            wait_until(lambda: "purged" in pool.run_script("slotguard status"), "the reload")
            pool.run_script("systemctl restart slotguard")
            job = pool.submit_job("write_file('data', 100); time.sleep(6)")
            assert job.wait_for_outcome().state == "exit 0"
            assert job.wait_for_journal_event("exceeded")["action"] == "log"
            assert json.loads(pool.run_script("slotguard status --json"))["health_errors"]
        finally:
            pool.run_script(f"mv /root/purged/* {CONFIG_DIRECTORY}; rmdir /root/purged")
            pool.reconfigure_htcondor()


def test_start_recipe_makes_job_wait_for_scratch_space(pool):
    def query_available_mib():
        query = f"{QUERY_STARTD} -const 'Name == \"slot1@node\"' -af SlotguardDiskAvailable"
        return int(pool.run_script(query)) // 1024

    code, options = "write_file('data', 300)", {"request_disk": "400M"}
    pool.run_script("fallocate -l $(($(df --output=avail /xfs | tail -1) - 150 * 1024))K /xfs/big")
    try:
        outcome = pool.submit_job(code, **options).wait_for_outcome()
        assert (outcome.state, "No space left" in outcome.reason) == ("exit 1", True)
        with pool.override_config(START_RECIPE, "61-test.conf"):
            wait_until(lambda: 100 < query_available_mib() <= 150, "the free space")
            waiting = pool.submit_job(code, **options)
            small = pool.submit_job(WITHIN_LIMITS, request_disk="90M")
            small.wait_for_output()
            wait_until(lambda: query_available_mib() <= 60, "the running job's reservation")
            finish_jobs(small)
            assert not waiting.read_events(EXECUTED)
            pool.run_script("rm /xfs/big")
            wait_until(lambda: query_available_mib() > 400, "the freed space")
            pool.reconfigure_htcondor()  # The collector would learn of it in 5 minutes.
            assert_completes(waiting)
    finally:
        pool.run_script("rm -f /xfs/big")
