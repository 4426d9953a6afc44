"""Apptainer and Java."""

import json
import re
from functools import partial

import pytest

from tests.node.guest import wait_until
from tests.node.tools import install_tools

from .cases import CGROUP_MODES, assert_completes, assert_held, assert_held_for_memory
from .every_limit import EVERY_LIMIT_CONFIG, assert_has_every_limit

pytestmark = [pytest.mark.on("forky"), pytest.mark.soak]
CONFIG = EVERY_LIMIT_CONFIG
BUILD_IMAGES = """
    mkdir -p /opt/images/directory; cd /opt/images/directory; mkdir -p bin .singularity.d
    cp /usr/bin/busybox bin; for name in $(busybox --list); do ln -s busybox bin/$name || :; done
    printf '#!/bin/sh\\nsleep 4\\n' > .singularity.d/test; chmod +x .singularity.d/test
    cd ..; mkdir -p /var/lib/apptainer/mnt/session
    apptainer -q build --sandbox complete directory; apptainer -q build image.sif complete
    chmod -R a+rX .
    cd /usr/libexec/condor  # Debian omits the image with which the starter tests for SIF.
    apptainer -q build exit_37.sif singularity_test_sandbox
"""
FILL_HEAP = """
import java.util.*;
class Fill {
    public static void main(String[] arguments) {
        long maxBytes = Runtime.getRuntime().maxMemory();
        System.out.println(maxBytes >> 20);
        List<byte[]> blocks = new ArrayList<>();
        while ((long) blocks.size() << 16 < 0.9 * maxBytes) blocks.add(new byte[1 << 16]);
    }
}
"""


@pytest.fixture(scope="module")
def apptainer_node(pool):
    install_tools(pool, "apptainer")
    pool.run_script(BUILD_IMAGES)
    with pool.restart_with_config("SINGULARITY = /usr/bin/apptainer"):
        yield


def submit_container(pool, script, image, cgroup_mode, is_transferred=False, **submit_commands):
    return pool.submit_job(
        "",
        cgroup_mode,
        setup_script=f"cat > script <<'END'\n{script}\nEND",
        universe="container",
        container_image=f"/opt/images/{image}",
        transfer_container=str(is_transferred),
        executable="/bin/sh",
        arguments="script",
        transfer_input_files="script",
        **submit_commands,
    )


@pytest.mark.parametrize(
    ("image", "cgroup_mode", "is_transferred"),
    [
        ("image.sif", "own", True),
        ("image.sif", "condor", False),
        ("complete/", "own", False),
        ("complete", "condor", True),
    ],
)
def test_apptainer_job_is_limited_as_a_whole(
    pool, apptainer_node, image, cgroup_mode, is_transferred
):
    options = {"image": image, "cgroup_mode": cgroup_mode, "is_transferred": is_transferred}
    options["request_disk"] = "600M" if image == "complete" else "40M"
    compliant = submit_container(pool, "echo ready; until [ -e go ]; do sleep 1; done", **options)
    writer = submit_container(pool, "fallocate -l 700M /tmp/excess; sleep 200", **options)
    allocator = submit_container(pool, "dd if=/dev/zero of=/dev/null bs=400M; sleep 200", **options)
    compliant.wait_for_output()
    (status,) = json.loads(pool.run_script(f"slotguard explain --json {compliant.id}"))["jobs"]
    names = {entry["name"] for entry in status["largest_processes"]}
    assert any("squashfuse" in name for name in names) == image.endswith(".sif"), names
    assert len(compliant.read_journal("confined")) == 1
    pool.run_script(f"touch {status['sandbox']}/scratch/go")
    assert "Largest file: /tmp/excess " in assert_held(writer, 104)
    assert_held_for_memory(allocator)
    assert_completes(compliant)
    wait_until(
        lambda: pool.try_script("pgrep -x condor_starter").returncode, "the slots to be free"
    )
    assert pool.try_script("pgrep squashfuse").returncode


@pytest.mark.parametrize("cgroup_mode", CGROUP_MODES)
def test_apptainer_job_has_every_limit(pool, apptainer_node, cgroup_mode):
    submit_script = partial(submit_container, pool, image="image.sif", cgroup_mode=cgroup_mode)
    assert_has_every_limit(pool, submit_script)


def test_apptainer_test_is_not_taken_for_job(pool, apptainer_node):
    job = submit_container(pool, "sleep 1", "complete/", "own")
    assert_completes(job)
    peaks = json.loads(job.wait_for_journal_event("finished")["record"])["peaks"]
    starter_log = pool.run_script(f"grep -h -A99 'Job {job.id} ' /var/log/condor/StarterLog.slot*")
    times = re.findall(r"(\d\d):(\d\d) .*(?:Create_Process succeeded|Process exited)", starter_log)
    start, end = (60 * int(minutes) + int(seconds) for minutes, seconds in times[:2])
    assert peaks["wall_time"] < (end - start) % 3600 + 3  # The image's test takes 4 s.


def test_java_sizes_heap_from_slot_and_completes(pool):
    install_tools(pool, "java")
    java = pool.run_script("ls /usr/lib/jvm/java-*-openjdk-*/bin/java").split()[0]
    job = pool.submit_job(
        f"""
        wait_for_limits()
        options = "-XX:MaxRAMPercentage=85 -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Xmn32m"
        os.execv({java!r}, ["java", *options.split(), "Fill.java"])
        """,
        "own",
        setup_script=f"cat > Fill.java <<'END'{FILL_HEAP}END",
        transfer_input_files="Fill.java",
        request_memory="1G",
    )
    assert_completes(job)
    assert 0.8 * 1024 < int(job.read_output()) <= 0.86 * 1024
