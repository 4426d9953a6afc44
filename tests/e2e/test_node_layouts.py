"""Alternative slot, sandbox and cgroup layouts. Each requires an HTCondor restart."""

import json

import pytest

from tests.node.guest import wait_until

from .cases import (
    EXCEED_DISK,
    assert_completes,
    assert_held,
    assert_held_for_memory,
    finish_jobs,
    start_jobs,
)
from .every_limit import EVERY_LIMIT_CONFIG, VIOLATIONS, assert_has_every_limit

pytestmark = pytest.mark.soak
ANY_SLOT = {"requirements": "true", "request_disk": "1M"}
WAIT_FOR_TRIGGER = "print_line('ready'); wait_for_trigger()"
LIMIT_CONFIG = """
SLOTGUARD_DISK_LIMIT_KB = 40960
SLOTGUARD_MEMORY_LIMIT_MB = ifThenElse(TARGET.RequiresWholeMachine =?= true, TotalMemory, Memory)
"""


def build_slot_config(slot_count):
    disabled_slot_types = "".join(f"NUM_SLOTS_TYPE_{slot_type} = 0\n" for slot_type in (2, 3, 4))
    return f"""{disabled_slot_types}
NUM_CPUS = {slot_count}
MEMORY = {128 * slot_count}
SLOT_TYPE_1 = cpus=1, memory=128
NUM_SLOTS_TYPE_1 = {slot_count}
SLOT_TYPE_1_PARTITIONABLE = false
"""


def test_limits_apply_to_static_slots_of_named_startd_with_whole_machine_job(pool):
    with pool.restart_with_config(
        f"{build_slot_config(10)}{LIMIT_CONFIG}STARTD_NAME = glidein_1_2@node", slot_count=10
    ):
        whole_machine_job = pool.submit_job(
            "wait_for_limits(); allocate_memory(400)",
            requirements="SlotID == 2",
            request_disk="1M",
            RequiresWholeMachine="true",
        )
        violating_job, compliant_job = (
            pool.submit_job(code, requirements=f"SlotID == {slot_id}", request_disk="1M")
            for code, slot_id in ((f"wait_for_trigger(); {EXCEED_DISK}", 1), (WAIT_FOR_TRIGGER, 10))
        )
        compliant_job.wait_for_output("ready")
        violating_job.send_trigger()
        assert_held(violating_job, 104)
        assert violating_job.wait_for_journal_event("exceeded")["slot"] == "slot1@glidein_1_2@node"
        finish_jobs(compliant_job, whole_machine_job)


@pytest.mark.parametrize("cgroup_config", ["", "BASE_CGROUP ="], ids=["condor", "own"])
def test_single_core_job_can_use_all_memory_of_partitionable_slot(pool, cgroup_config):
    whole_node = "SLOT_TYPE_1 = 100%\nSLOT_TYPE_1_PARTITIONABLE = true\nNUM_SLOTS_TYPE_1 = 1\n"
    with pool.restart_with_config(build_slot_config(8) + whole_node + cgroup_config, slot_count=1):
        job = pool.submit_job(
            "wait_for_limits(); allocate_memory(950)",
            **ANY_SLOT,
            request_memory="TARGET.TotalMemory",
        )
        assert_completes(job)
        assert "memory 1 GiB" in job.wait_for_journal_event("confined")["message"]
        assert_held_for_memory(
            pool.submit_job(
                "wait_for_limits(); allocate_memory(950); sleep_until_held()", **ANY_SLOT
            )
        )


def test_execute_directory_named_like_htcondors_cgroups_limits_only_job_cgroup(pool):
    pool.run_script("install -d -o condor -g condor /condor /htcondor")
    find_shared_limits = (
        "find /sys/fs/cgroup/system.slice/condor.service -maxdepth 2 -name pids.max"
    )
    read_shared_limits = f"{find_shared_limits} -exec cat {{}} +"
    with pool.restart_with_config("SLOT1_EXECUTE = /htcondor\nSLOT4_EXECUTE = /condor"):
        selected_slots = (("condor", "xfs"), ("own", "ext4"))
        jobs = [
            pool.submit_job(f"wait_for_trigger(); {EXCEED_DISK}", *slot) for slot in selected_slots
        ]
        for job in jobs:
            job.wait_for_journal_event("confined")
        assert set(pool.run_script(read_shared_limits).split()) <= {"max", "4194303"}
        for job in jobs:
            job.send_trigger()
        for job in jobs:
            assert_held(job, 104)


@pytest.mark.on("forky")
def test_job_is_held_on_single_slot_node_without_nested_scratch(pool):
    layout = "STARTER_NESTED_SCRATCH = false\nBASE_CGROUP ="
    with pool.restart_with_config(build_slot_config(1) + LIMIT_CONFIG + layout, slot_count=1):
        assert_held(pool.submit_job(EXCEED_DISK, **ANY_SLOT), 104)


@pytest.mark.on("forky")
def test_job_on_lvm_volume_has_its_ads_and_every_limit(pool):
    pool.run_script("wipefs -aq /dev/vde; vgcreate -q -y jobs /dev/vde")
    lvm_config = """
        STARTD_ENFORCE_DISK_LIMITS = true
        LVM_VOLUME_GROUP_NAME = jobs
        LVM_USE_THIN_PROVISIONING = false
    """
    code = """
        write_file("data", 10)
        wait_for_limits()
        wait_until(lambda: read_cgroup_file("io.max"))
        device = os.stat(".").st_dev
        assert read_cgroup_file("io.max").startswith(f"{os.major(device)}:{os.minor(device)} ")
        print_line("ready")
        wait_for_trigger()
    """

    def submit_script(script, **submit_commands):
        return pool.submit_job(f"os.system({script!r})", request_disk="100M", **submit_commands)

    try:
        with pool.restart_with_config(lvm_config + EVERY_LIMIT_CONFIG):
            # The volume itself enforces the disk limit.
            assert_has_every_limit(pool, submit_script, VIOLATIONS.keys() - {"disk"})
            job = pool.submit_job(code, request_disk="100M", WriteMbps=50)
            job.wait_for_output()
            pool.wait_for_verification()
            finish_jobs(job)
            assert job.read_journal("ads_differ") + job.read_journal("not_enforced") == []
            assert (
                json.loads(job.wait_for_journal_event("finished")["record"])["peaks"]["disk"] > 1e7
            )
            wait_until(lambda: not pool.run_script("lvs --noheadings jobs"), "the volumes to go")
    finally:
        pool.run_script("vgremove -q -f jobs; wipefs -aq /dev/vde")


@pytest.mark.on("trixie")
def test_job_of_second_startd_is_reported_and_first_startd_still_holds(pool):
    pool.run_script("install -d -o condor -g condor /ext4/second")
    second_startd = """
        SECOND = $(STARTD)
        SECOND_ARGS = -local-name second
        DAEMON_LIST = $(DAEMON_LIST) SECOND
        DC_DAEMON_LIST = + SECOND
        SECOND.STARTD_NAME = second
        SECOND.STARTD_LOG = $(LOG)/SecondLog
        SECOND.SLOT1_EXECUTE = /ext4/second
        SECOND.NUM_SLOTS_TYPE_2 = 0
        SECOND.NUM_SLOTS_TYPE_3 = 0
        SECOND.NUM_SLOTS_TYPE_4 = 0
        SECOND.EXECUTE = /ext4/second
    """
    with pool.restart_with_config(second_startd, slot_count=5):
        unguarded = pool.submit_job(
            f"write_file('data', 100); {WAIT_FOR_TRIGGER}", requirements='regexp("second", Name)'
        )
        unguarded.wait_for_output()
        assert "startd with a local name" in pool.run_script("slotguard status")
        assert_held(
            pool.submit_job(EXCEED_DISK, requirements='regexp("^slot1(_.)?@node", Name)'), 104
        )
        unguarded.send_trigger()
        assert unguarded.wait_for_outcome().state == "exit 0"


@pytest.mark.on("trixie")
def test_job_is_held_without_delegate_subgroup_as_on_enterprise_linux_9(pool):
    drop_in_path = "/etc/systemd/system/condor.service.d/old.conf"
    pool.write_file(drop_in_path, "[Service]\nDelegateSubgroup=\n")
    pool.run_script("systemctl daemon-reload; systemctl stop condor; systemctl start condor")
    try:
        pool.wait_for_slots()
        jobs = start_jobs(
            pool,
            "wait_for_limits(); print_line('ready', get_cgroup()); wait_for_trigger(); "
            f"{EXCEED_DISK}",
        )
        assert "/system.slice/htcondor/" in jobs[0].read_output()
        pool.run_script("systemctl daemon-reload")
        for job in jobs:
            job.send_trigger()
        for job in jobs:
            assert_held(job, 104)
    finally:
        pool.remove_all_jobs()
        pool.run_script(f"rm {drop_in_path}; systemctl daemon-reload; systemctl restart condor")
        pool.wait_for_slots()
