"""The RPM, the Ansible role and the dashboard, each with the real tool."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.node.guest import wait_until
from tests.node.image import PROJECT
from tests.node.tools import install_tools

from .cases import EXCEED_DISK, assert_held, finish_jobs, start_jobs

pytestmark = [pytest.mark.on("trixie"), pytest.mark.soak]
SETTINGS_PATH = "/etc/condor/config.d/50-slotguard.conf"
PROMETHEUS_CONFIG = """
global: {scrape_interval: 5s, evaluation_interval: 5s}
rule_files: [/usr/share/slotguard/slotguard.rules.yml]
scrape_configs: [{job_name: node, static_configs: [{targets: ["127.0.0.1:9100"]}]}]
"""
START_PROMETHEUS = """
    mkdir -p /run/metrics
    systemd-run -qu exporter prometheus-node-exporter --web.listen-address=127.0.0.1:9100 \\
        --collector.disable-defaults --collector.textfile \\
        --collector.textfile.directory=/run/metrics
    systemd-run -qu scraper prometheus --web.listen-address=127.0.0.1:9090 \\
        --config.file=/root/prometheus.yml --storage.tsdb.path=/run/tsdb
"""
RUN_QUERIES = """python3 -c '
import json, sys, urllib.parse, urllib.request
url = "http://127.0.0.1:9090/api/v1/query?query="
responses = (urllib.request.urlopen(url + urllib.parse.quote(q)) for q in json.load(sys.stdin))
print(json.dumps([json.load(response)["data"]["result"] for response in responses]))'
"""


@pytest.fixture(scope="module", autouse=True)
def tools(pool):
    install_tools(pool, "fleet")


@pytest.fixture
def node_without_package(pool):
    pool.run_script("dpkg --purge slotguard")
    yield
    pool.run_script(f"dpkg --purge slotguard; rm -f {SETTINGS_PATH}*")
    pool.install_package()
    pool.start_daemon()


def test_rpm_passes_rpmlint_and_is_installed_upgraded_and_removed(
    pool, node_without_package, tmp_path
):
    version = pool.run_script("python3 -V").split()[1].rpartition(".")[0]
    options = [f"--python-version={version}", f"--output-directory={tmp_path}"]
    subprocess.run([sys.executable, PROJECT / "packaging/rpm/build.py", *options], check=True)
    lint_config = PROJECT / "packaging/rpm/rpmlint.toml"
    subprocess.run(["rpmlint", "--strict", "-c", lint_config, *tmp_path.glob("*.rpm")], check=True)
    for release in (9, 10):
        (package,) = tmp_path.glob(f"*.el{release}.*.rpm")
        pool.write_file(f"/root/el{release}.rpm", package.read_bytes())
    # Debian's packages are not in RPM's database.
    pool.run_script("rpm -i --nodeps /root/el9.rpm; systemctl start slotguard")
    jobs = start_jobs(pool)
    assert_held(pool.submit_job(EXCEED_DISK), 104)
    pool.run_script(f"echo 'SLOTGUARD_FILE_LIMIT = 77' >> {SETTINGS_PATH}")
    pool.run_script("rpm -U --nodeps /root/el10.rpm")
    assert "77" in pool.run_script(f"slotguard explain {jobs[0].id} | grep FILE_LIMIT")
    assert_held(pool.submit_job(EXCEED_DISK), 104)
    pool.run_script("rpm -e slotguard")
    assert pool.try_script("systemctl is-active slotguard").returncode
    assert pool.run_script("find /usr/lib64 /usr/bin /etc/condor -name '*slotguard*'").split() == [
        f"{SETTINGS_PATH}.rpmsave"
    ]
    finish_jobs(*jobs)


def test_ansible_role_is_idempotent_and_refuses_misspelt_setting(
    pool, node_without_package, tmp_path
):
    *ssh_options, destination = pool.ssh_command[1:]
    variables = {"slotguard_package": "/root/slotguard.deb"}
    variables |= {"ansible_ssh_common_args": shlex.join(ssh_options), "ansible_ssh_args": ""}
    variables |= {"ansible_python_interpreter": "/usr/bin/python3", "ansible_pipelining": True}
    variables["ansible_ssh_transfer_method"] = "piped"
    playbook = [{"hosts": "all", "gather_facts": False, "roles": ["slotguard"], "vars": variables}]
    (tmp_path / "site.yml").write_text(json.dumps(playbook))

    def run_play(**settings):
        command = [Path(sys.executable).with_name("ansible-playbook"), tmp_path / "site.yml"]
        command += ["-i", f"{destination},", "-e", json.dumps({"slotguard_settings": settings})]
        environment = {"ANSIBLE_ROLES_PATH": str(PROJECT / "packaging/ansible/roles")}
        environment |= {"ANSIBLE_HOME": str(tmp_path), "LC_ALL": "C.UTF-8"}
        result = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True
        )
        counts = re.search(r"changed=(\d+) +unreachable=0 +failed=(\d+)", result.stdout)
        assert counts, result
        return int(counts[1]), int(counts[2]), result.stdout

    settings = {"SLOTGUARD_DISK_LIMIT_KB": "1.2 * RequestDisk"}
    assert (result := run_play(**settings))[:2] == (4, 0), result[2]
    job = pool.submit_job("write_file('data', 100); time.sleep(6)")
    assert job.wait_for_outcome().state == "exit 0"
    assert [(e["action"], e["limit"]) for e in job.read_journal("exceeded")] == [
        ("log", "50331648")
    ]
    assert (result := run_play(**settings))[:2] == (0, 0), result[2]
    changed_count, failed_count, text = run_play(SLOTGUARD_DISK_LIMT_KB=1)
    assert (changed_count, failed_count) == (0, 1)
    assert "did you mean SLOTGUARD_DISK_LIMIT_KB" in text


def test_each_dashboard_query_has_data_and_absent_node_raises_alert(pool):
    def run_queries(queries):
        result = pool.try_script(RUN_QUERIES, stdin=json.dumps(queries).encode())
        return json.loads(result.stdout or "[]")

    dashboard = json.loads(pool.run_script("cat /usr/share/slotguard/slotguard-dashboard.json"))
    queries = [
        target["expr"].replace("$node", ".*")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    pool.write_file("/root/prometheus.yml", PROMETHEUS_CONFIG)
    pool.run_script(START_PROMETHEUS)
    try:
        with pool.override_config("SLOTGUARD_METRICS_FILE = /run/metrics/slotguard.prom"):
            jobs = start_jobs(pool)
            wait_until(
                lambda: (results := run_queries(queries)) and all(results),
                "each query to have data",
                interval_seconds=5,
            )
            wait_until(
                lambda: run_queries(['slotguard_requested_bytes{resource="memory"} == 2^28'])[0],
                "the jobs' requests",
                interval_seconds=5,
            )
            finish_jobs(*jobs)
        pool.run_script("rm /run/metrics/slotguard.prom")
        alert = 'ALERTS{alertname="SlotguardAbsent"}'
        wait_until(lambda: run_queries([alert])[0], "the alert", interval_seconds=5)
    finally:
        pool.run_script("systemctl stop exporter scraper; rm -rf /run/tsdb")
