"""Containers, sessions and other children of a starter, on the simulated node."""

import asyncio
import signal
from dataclasses import replace

import pytest

from slotguard.condor.starter import OTHER_STARTD_PROBLEM, SIDE_CLAIM_PROBLEM
from slotguard.daemon.job_cgroup import remove_unused_cgroups
from slotguard.daemon.server import Peer
from slotguard.daemon.status_service import StatusService
from slotguard.linux import process
from slotguard.model.units import MIB

from .simulation import CONDOR_UID, JOB_UID, SLOT_DISK, SLOT_MEMORY


def start_container(node):
    job = node.submit_job().spawn_container()
    node.advance_clock(11)
    return job


def use_layer(job, size_mib):
    job.layer.disk_bytes = size_mib * MIB
    job.layer.monitor.request_scan()


def start_session(node, job):
    parent = job.cgroup_path.with_suffix("")
    path = node.create_cgroup(parent / "sshd.slice/sshd.scope")
    session = job.spawn_child(JOB_UID, path, {})
    shell = node.create_process(session.stat.pid, JOB_UID, path, {})
    node.advance_clock(1)
    return session, shell


def request_explanation(node, peer, *selectors):
    service = StatusService(node.daemon, node.controllers.values())
    return asyncio.run(service.handle_request(["explain", *selectors], peer))


def test_container_is_limited_and_its_client_is_not(node):
    job = start_container(node)
    assert job.payload.cgroup_path == node.starter_cgroup_path
    assert (job.status.not_enforced, job.read_file("memory.swap.max")) == ([], "0")
    (drop_in,) = node.directory.glob("units/*/slotguard.conf")
    assert {"MemorySwapMax=0", f"MemoryMax={SLOT_MEMORY}"} <= {*drop_in.read_text().split()}
    job.use_memory(129 * MIB)
    node.advance_clock(1)
    assert job.is_frozen
    remove_unused_cgroups(node.cgroup_root, lambda _: True)
    assert drop_in.exists()
    node.advance_clock(10)
    node.remove_cgroup(job.cgroup_path)
    remove_unused_cgroups(node.cgroup_root, lambda _: True)
    assert (job.outcome, drop_in.parent.exists()) == ("held 102", False)


@pytest.mark.parametrize("arguments", ["pull -q x", "create x start -a HTCJob1_0_slot1_PID7"])
def test_other_docker_client_is_not_the_job(node, arguments):
    job = node.submit_job()
    cmdline = f"/usr/bin/docker {arguments} ".replace(" ", "\0").encode()
    job.spawn_child(CONDOR_UID, node.starter_cgroup_path, {"cmdline": cmdline})
    node.advance_clock(11)
    assert job.status.state == "starting"


def test_silent_dockerd_is_reported_and_retried(node):
    node.failing_operations.add("dockerd")
    job = start_container(node)
    assert (job.status.limits, len(job.status.not_enforced)) == ({"disk": SLOT_DISK}, 1)
    node.failing_operations.clear()
    node.advance_clock(20)
    assert (job.status.limits["memory"], job.status.not_enforced) == (SLOT_MEMORY, [])


def test_writable_layer_and_sandbox_share_disk_limit(node):
    job = start_container(node)
    for sandbox_mib, layer_mib in ((35, 0), (0, 0), (0, 38), (1, 38)):
        job.use_disk(sandbox_mib * MIB)
        use_layer(job, layer_mib)
        node.advance_clock(6)
        assert (job.outcome, job.is_throttled) == (None, False)
    job.use_disk(3 * MIB)
    node.advance_clock(6)
    assert "41 MiB in 2 files. Largest file: /data (38 MiB)" in job.hold_reason


def test_session_joins_job_and_returns_to_its_own_cgroup_when_job_exits(node):
    job = node.start_job(has_htcondor_cgroup=True)
    session, shell = start_session(node, job)
    assert session.cgroup_path == shell.cgroup_path == job.cgroup_path
    job_path, payload, job.payload = job.cgroup_path, job.payload, session
    node.end_process(payload)
    node.advance_clock(1)
    session_path = job_path.with_suffix("") / "sshd.slice"
    assert session.cgroup_path == shell.cgroup_path == session_path
    assert (job.read_file("pids.max"), node.xattrs.get(session_path.parent)) == ("24576", None)


def test_child_with_own_mount_namespace_but_no_session_counts_only_beside_job(node, monkeypatch):
    job = node.submit_job()
    monkeypatch.setattr(process, "read_link", lambda pid, _: f"mnt:[{pid}]")
    test_run = job.spawn_child(JOB_UID, node.starter_cgroup_path, {})
    test_run.stat = replace(test_run.stat, session=1)
    node.advance_clock(11)
    assert job.status.state == "starting"
    node.end_process(test_run)
    job.spawn()
    node.advance_clock(1)
    session = job.spawn_child(JOB_UID, node.starter_cgroup_path, {})
    session.stat = replace(session.stat, session=1)
    node.advance_clock(1)
    assert session.cgroup_path == job.cgroup_path


@pytest.mark.parametrize("problem", [SIDE_CLAIM_PROBLEM, OTHER_STARTD_PROBLEM])
def test_job_that_startd_cannot_be_asked_about_is_reported(node, problem):
    node.crash_daemon()
    job = node.submit_job().spawn()
    if problem == SIDE_CLAIM_PROBLEM:
        job.starter.files["cmdline"] = b"condor_starter\0-f\0-append\0cod-1\0"
    else:
        files = {"cmdline": b"condor_startd\0-local-name\0second\0"}
        startd = node.create_process(1, 0, node.starter_cgroup_path, files)
        job.starter.stat = replace(job.starter.stat, parent_pid=startd.stat.pid)
    node.start_daemon().advance_clock(60)
    assert (job.status.state, job.status.not_enforced) == ("unguarded", [problem])
    assert node.query_times == []


def test_frozen_job_is_stopped_so_that_end_of_suspension_does_not_resume_it(node):
    node.has_drop_in = node.schedd_holds = False
    job = node.start_job(has_htcondor_cgroup=True)
    job.use_disk(50 * MIB)
    node.advance_clock(2)
    node.crash_daemon()
    assert node.sent_signals[:2] == [(job.cgroup_path, s) for s in (signal.SIGSTOP, signal.SIGCONT)]


def test_only_root_and_job_itself_may_explain_it(node):
    other, job = node.start_job(), node.start_job()
    job.use_disk(MIB)
    sub_cgroup = node.create_cgroup(job.cgroup_path / "pay load")
    (sub_cgroup / "memory.stat").write_text("anon 4096 active_anon 4096")
    inside = Peer(node.create_process(1, JOB_UID, sub_cgroup, {}).stat.pid, JOB_UID)
    for peer, selectors in ((Peer(1, 0), [job.slot]), (inside, []), (inside, [job.job_id])):
        (explanation,) = request_explanation(node, peer, *selectors)["jobs"]
        assert explanation["largest_files"] == [{"path": "data", "bytes": MIB}]
        (entry,) = explanation["sub_cgroups"]
        assert (entry["path"], entry["usage"]["memory"]) == ("pay%20load", 4096)
    for peer, selector in ((inside, other.job_id), (inside._replace(uid=7), job.job_id)):
        assert "only root" in request_explanation(node, peer, selector)["error"]


def test_remote_io_is_process_io_less_that_of_sandbox(node):
    job = node.start_job()
    job.payload.files["io"] = b"read_bytes: 500\nwrite_bytes: 900\ncancelled_write_bytes: 100\n"
    job.starter.files["io"] = b"read_bytes: 50\n"  # a child that it has reaped
    job.write_file("io.stat", "8:0 rbytes=200 wbytes=300\n9:0 rbytes=100 wbytes=100")
    job.write_file("memory.stat", "file_dirty 40\nfile_writeback 10")
    expected = {"remote_read": 350, "remote_write": 450}
    assert job.status.usage.items() >= expected.items()
    node.advance_clock(20)
    node.crash_daemon()
    node.start_daemon().advance_clock(1)
    job.payload.files["io"] = b"read_bytes: 600\nwrite_bytes: 900\ncancelled_write_bytes: 100\n"
    assert job.status.usage.items() >= (expected | {"remote_read": 450}).items()
    assert node.daemon.usage_totals["remote_read"] == 100


def test_starter_that_outlasts_job_held_for_time_is_killed(node):
    node.set_settings(wall_time_limit="3", hold_via="startd")
    node.has_drop_in = False
    job = node.start_job()
    node.advance_clock(4)
    job.slot_attributes = 'State = "Preempting"'
    job.ignores_quit = True
    job.exit_payload()
    node.advance_clock(35)
    assert job.signals == [signal.SIGQUIT, signal.SIGKILL]


def test_vm_job_has_wall_time_limit_and_its_helper_is_not_moved(node):
    node.extra_config = node.extra_config | {"VM_TYPE": "kvm", "VM_GAHP_SERVER": "/vm-gahp"}
    node.set_settings(wall_time_limit="20")
    job = node.submit_job(has_htcondor_cgroup=False, attributes="JobUniverse = 13")
    job.spawn_child(0, node.starter_cgroup_path, {"cmdline": b"/vm-gahp\0-f\0"}, is_payload=True)
    node.advance_clock(15)
    assert (job.status.state, job.cgroup_path) == ("running", node.starter_cgroup_path)
    node.advance_clock(15)
    assert job.outcome == "held 103"
    assert True not in node.suspension_requests
