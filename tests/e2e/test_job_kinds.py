"""Pilots and VM jobs. Docker, Apptainer, sessions and LVM have their own modules."""

import json

import pytest

from tests.node.pool import EXECUTED, NODE_DIRECTORY

from .cases import assert_held
from .every_limit import EVERY_LIMIT_CONFIG, assert_has_every_limit

pytestmark = pytest.mark.soak
CONFIG = EVERY_LIMIT_CONFIG
RUN_IN_SUB_CGROUP = """
    root = get_limits_cgroup()
    os.mkdir(f"{root}/payload")
    os.write(os.open(f"{root}/payload/cgroup.procs", os.O_WRONLY), b"0")
    os.write(os.open(f"{root}/cgroup.subtree_control", os.O_WRONLY), b"+memory +pids +cpu")
    os.execv("/bin/sh", ["sh", "script"])
"""
VM_CONFIG = """
    VM_TYPE = kvm
    VM_GAHP_SERVER = /usr/local/bin/vm_gahp
    SLOTGUARD_DISK_LIMIT_KB = Disk
"""


def test_pilot_has_every_limit(pool):
    def submit_pilot(script, **submit_commands):
        return pool.submit_job(
            RUN_IN_SUB_CGROUP,
            setup_script=f"cat > script <<'END'\n{script}\nEND",
            transfer_input_files="script",
            **submit_commands,
        )

    assert_has_every_limit(pool, submit_pilot)


def test_vm_job_is_held_at_disk_and_wall_time_limits(pool):
    def submit_vm(cgroup_mode, **submit_commands):
        return pool.submit_job(
            "",
            cgroup_mode,
            setup_script="echo > disk.img",
            universe="vm",
            vm_type="kvm",
            vm_memory=128,
            vm_disk="disk.img:vda:w",
            transfer_input_files="disk.img",
            **dict.fromkeys(("arguments", "output", "error", "stream_output")),
            **submit_commands,
        )

    pool.write_file("/usr/local/bin/vm_gahp", (NODE_DIRECTORY / "vm_gahp.py").read_text(), "755")
    with pool.restart_with_config(VM_CONFIG):
        writer, sleeper = submit_vm("condor"), submit_vm("own", MaxRuntime=75)
        writer.wait_for_event(EXECUTED)
        (status,) = json.loads(pool.run_script(f"slotguard explain --json {writer.id}"))["jobs"]
        assert "virtual machine" in " ".join(status["not_enforced"])
        pool.run_script(f"fallocate -l 2G $(find {status['sandbox']} -name disk.img)")
        assert "disk.img" in assert_held(writer, 104)
        assert "running time" in assert_held(sleeper, 103)
