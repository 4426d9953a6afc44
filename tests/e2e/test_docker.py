"""Docker jobs, with both of Docker's cgroup drivers."""

import json
import re
from functools import partial

import pytest

from tests.node.guest import wait_until

from .cases import EXCEED_DISK, MIB, assert_completes, assert_held
from .every_limit import EVERY_LIMIT_CONFIG, assert_has_every_limit

pytestmark = [pytest.mark.on("trixie"), pytest.mark.soak]
SETTINGS = f"""{EVERY_LIMIT_CONFIG}
DOCKER_PERFORM_TEST = false
# Under emulation each `docker` command of a starter takes seconds.
KILLING_TIMEOUT = 150
DOCKER_VOLUMES = JOBS
DOCKER_VOLUME_DIR_JOBS = /var/lib/jobs
DOCKER_MOUNT_VOLUMES = JOBS
"""
IMPORT_IMAGE = """
    mkdir -p /root/image/bin; cd /root/image; install -d -m 1777 layer
    cp /usr/bin/busybox bin; for name in $(busybox --list); do ln -s busybox bin/$name || :; done
    tar -c . | docker import - busybox
"""
PREAMBLE = """
    until [ $(cat /sys/fs/cgroup/pids.max) = 16444 ]; do sleep 0.2; done
    wait_for_trigger() { echo ready; until [ -e $TEST_DIRECTORY/go ]; do sleep 0.5; done; }
"""
ALLOCATE = "dd if=/dev/zero of=/dev/null bs={}M count=1"


@pytest.fixture(scope="module", autouse=True)
def docker_node(pool):
    pool.write_file("/etc/docker/daemon.json", '{"bridge": "none", "iptables": false}')
    pool.run_script(f"usermod -aG docker condor; systemctl start docker\n{IMPORT_IMAGE}")
    with pool.restart_with_config(SETTINGS):
        yield
    pool.run_script("systemctl stop docker docker.socket containerd")


def select_driver(pool, driver):
    if pool.run_script("docker info -f '{{.CgroupDriver}}'").strip() != driver:
        options = {"bridge": "none", "iptables": False}
        options["exec-opts"] = [f"native.cgroupdriver={driver}"]
        pool.write_file("/etc/docker/daemon.json", json.dumps(options))
        pool.run_script("systemctl restart docker")


def submit_container(pool, script, universe="docker", **submit_commands):
    return pool.submit_job(
        "",
        setup_script=f"cat > script <<'END'\n{PREAMBLE}{script}\nEND",
        universe=universe,
        docker_image="busybox",
        docker_network_type="none",
        executable="/bin/sh",
        arguments="script",
        transfer_input_files="script",
        **submit_commands,
    )


def get_status(pool, job):
    (status,) = json.loads(pool.run_script(f"slotguard explain --json {job.id}"))["jobs"]
    return status


@pytest.mark.parametrize(("driver", "universe"), [("systemd", "docker"), ("cgroupfs", "container")])
def test_container_has_every_limit(pool, driver, universe):
    select_driver(pool, driver)
    assert_has_every_limit(pool, partial(submit_container, pool, universe=universe))
    script = "fallocate -l 25M data; dd if=/dev/zero of=/layer/big bs=1M count=30; sleep 200"
    writer = submit_container(pool, script, universe)
    compliant = submit_container(
        pool,
        f"""{ALLOCATE.format(110)}
        fallocate -l 34M data; rm data; fallocate -l 34M /layer/data; wait_for_trigger""",
        universe,
    )
    assert re.search(r"Largest file: (/layer/big|data)", assert_held(writer, 104))
    compliant.wait_for_output()
    status = wait_until(
        lambda: (s := get_status(pool, compliant))["usage"]["disk"] >= 34 * MIB and s, "the layer"
    )
    assert (status["not_enforced"], status["usage"]["processes"] >= 2) == ([], True)
    compliant.send_trigger()
    assert_completes(compliant)
    wait_until(lambda: not pool.run_script("docker ps -aq"), "the containers to be removed")


def test_container_gets_its_warning_and_is_held_at_wall_time_limit(pool):
    script = "trap 'echo warned' USR1; for n in $(seq 400); do sleep 0.5; done"
    job = submit_container(pool, script, MaxRuntime=30, SlotguardWarningSignal='"SIGUSR1"')
    assert "running time" in assert_held(job, 103)
    assert "warned" in job.read_output()
    job.wait_for_journal_event("finished")


def test_limits_survive_daemon_reload_and_hung_dockerd_delays_no_other_job(pool):
    select_driver(pool, "systemd")
    job = submit_container(pool, "wait_for_trigger", MaxCores=0.5)
    job.wait_for_output()
    names = "memory.high memory.max memory.swap.max pids.max cpu.max"
    read_limits = f"cd /sys/fs/cgroup/system.slice/docker-*.scope; cat {names}"
    expected = pool.run_script(read_limits)
    assert pool.run_script(f"systemctl daemon-reload; sleep 2; {read_limits}") == expected
    pool.run_script("pkill -STOP -x dockerd")
    try:
        pool.run_script("systemctl restart slotguard")
        assert_held(pool.submit_job(EXCEED_DISK), 104)
        problem = job.wait_for_journal_event("not_enforced")["message"]
        assert "dockerd gave no answer" in problem
    finally:
        pool.run_script("pkill -CONT -x dockerd")
    wait_until(lambda: pool.run_script(read_limits) == expected, "the limits to return")
    job.send_trigger()
    assert_completes(job)
    wait_until(
        lambda: pool.try_script("ls /run/systemd/system/docker-*.scope.d").returncode,
        "the drop-in to be removed",
        interval_seconds=2,
    )
