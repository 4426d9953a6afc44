"""One execute directory is on NFS, whose server can become unresponsive."""

import json

import pytest

from tests.node.guest import wait_until

from .cases import AFTER_TRIGGER, EXCEED_DISK, MIB, assert_held, finish_jobs

pytestmark = [pytest.mark.on("trixie"), pytest.mark.soak]
START_NFS_SERVER = "systemctl start nfs-server"
NFS_SLOT = {"cgroup_mode": "own", "scratch": "ext4"}


@pytest.fixture(scope="module", autouse=True)
def nfs_mount(pool):
    pool.run_script(f"""
        install -d -o condor /xfs/export
        printf '[nfsd]\\ngrace-time=10\\nlease-time=10\\n' > /etc/nfs.conf.d/quick.conf
        echo '/xfs/export 127.0.0.1(rw,no_root_squash,async,no_subtree_check)' > /etc/exports
        {START_NFS_SERVER}
        mount -t nfs -o hard 127.0.0.1:/xfs/export /ext4/own
    """)
    yield
    pool.remove_all_jobs()
    wait_until(
        lambda: not pool.try_script("umount /ext4/own").returncode,
        "the daemon to release the mount",
        interval_seconds=2,
    )
    pool.run_script("systemctl stop nfs-server")


def test_sandbox_on_nfs_is_measured(pool):
    compliant_job = pool.submit_job("write_file('data', 30); wait_for_disk_scan()", **NFS_SLOT)
    assert_held(pool.submit_job(EXCEED_DISK, **NFS_SLOT), 104)
    finish_jobs(compliant_job)


@pytest.mark.parametrize("cgroup_mode", ["condor", "own"])
def test_io_on_nfs_is_measured_apart_from_sandbox(pool, cgroup_mode):
    pool.run_script("install -d -m 1777 /ext4/own/shared")
    code = """
        def copy_data(path, size_mib):
            os.fsync(fd := write_file(path, size_mib))
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.lseek(fd, size_mib // 2 * MIB, 0)
            while os.read(fd, MIB):
                pass
        wait_for_limits()
        os.waitpid(fork_child(lambda: copy_data(f"/ext4/own/shared/{os.getpid()}", 80)), 0)
        copy_data("local", 60)
        print_line("ready")
        wait_for_trigger()
    """
    job = pool.submit_job(code, cgroup_mode, request_disk="100M", request_memory="512M")
    job.wait_for_output()
    (status,) = json.loads(pool.run_script("slotguard status --json --sort remote_write"))["jobs"]
    finish_jobs(job)
    for usage in (
        status["usage"],
        json.loads(job.wait_for_journal_event("finished")["record"])["peaks"],
    ):
        measured = (usage["remote_read"] / MIB, usage["remote_write"] / MIB)
        print(f"MiB read and written: {measured}")
        assert measured == pytest.approx((40, 80), rel=0.1)


def test_hung_filesystem_does_not_block_enforcement_for_other_jobs(pool):
    blocked_job, violating_job = (
        pool.submit_job(AFTER_TRIGGER + EXCEED_DISK, **NFS_SLOT),
        pool.submit_job(AFTER_TRIGGER + EXCEED_DISK),
    )
    for job in (blocked_job, violating_job):
        job.wait_for_output("ready")
    start_count = len(pool.read_journal("started"))
    pool.run_script("systemctl stop nfs-server")
    try:
        blocked_job.send_trigger()
        # 12 s exceeds the interval at which the daemon rescans the execute directories.
        assert (
            pool.try_script("timeout --foreground -s KILL 12 stat -f /ext4/own").returncode == 137
        )
        assert blocked_job.id in pool.run_script("slotguard status")
        violating_job.send_trigger()
        violating_job.wait_for_journal_event("exceeded")
    finally:
        pool.run_script(START_NFS_SERVER)
    for job in (blocked_job, violating_job):
        assert_held(job, 104)
    assert len(pool.read_journal("started")) == start_count
