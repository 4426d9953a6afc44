"""Jobs that try to evade their limits, or to make slotguard act on another job."""

import pytest

from .cases import (
    EXCEED_DISK,
    assert_held,
    assert_held_for_memory,
    finish_jobs,
    make_cases,
    parametrize_jobs,
    start_jobs,
)

pytestmark = pytest.mark.on("trixie")
CONFIG = "SLOTGUARD_FILE_LIMIT = TARGET.TestFileLimit ?: undefined"


@pytest.fixture(scope="module", autouse=True)
def compliant_jobs(pool):
    return start_jobs(pool)


SWAP_DIRECTORY_AND_SYMLINK = """
    def swap_paths():
        while True:
            for name in ("directory", "link"):
                os.rename(name, "swapped")
                os.rename("swapped", name)
    os.makedirs("directory/inner")
    os.symlink("/usr", "link")
    fork_child(swap_paths)
    for _ in range(12):
        os.close(write_file("temporary", 30))
        os.unlink("temporary")
        time.sleep(0.3)
    print_line("still running")
    write_file("excess", 100)
    sleep_until_held()
"""
NEST_DIRECTORIES = """
    for _ in range(100_000):
        os.mkdir("d")
        os.chdir("d")
    os.close(write_file("excess", 300))
    sleep_until_held()
"""
FLOOD_SOCKET = """
    import socket
    def flood_socket():
        while True:
            connection = socket.socket(socket.AF_UNIX)
            if not connection.connect_ex("/run/slotguard/socket") and len(allocations) < 900:
                allocations.append(connection)
                connection.send([b"", b"status", b"confine", b"\\xff" * 9999][len(allocations) % 4])
    wait_for_limits()
    fork_child(flood_socket)
    time.sleep(3)
    write_file("excess", 100)
    sleep_until_held()
"""
SPOOF_UPDATE_AD = """
    for path in ("/run/slotguard/feed", "/run/slotguard/root-socket", "/run/slotguard/jobs"):
        assert not os.access(path, os.W_OK) and not os.access(path, os.R_OK)
    assert not os.access("/run/slotguard", os.W_OK)
    with open(".update.ad.new", "w") as file:
        file.write('SlotguardHeldRun = strcat(JobId, "@", JobStart)\\nJobId = "1.0"\\n')
    write_file("excess", 100)
    sleep_until_held()
"""
ENTER_SUB_CGROUP = """
    wait_for_limits()
    root = get_cgroup()
    os.makedirs(f"{root}/a/b")
    with open(f"{root}/a/b/cgroup.procs", "w") as file:
        file.write("0")
    for name in ("memory.max", "memory.high", "pids.max", "cgroup.freeze"):
        assert not os.access(f"{root}/{name}", os.W_OK)
"""
POST_COMMAND_ARGUMENTS = "\"-c 'while :; do head -c 20M /dev/zero >> excess; sleep 1; done'\""


@parametrize_jobs(
    make_cases("links", SWAP_DIRECTORY_AND_SYMLINK, ["own"], marks=[pytest.mark.soak]),
    make_cases("files", "create_files(10**9, size_bytes=0)", ["condor"], TestFileLimit=3000),
    make_cases("socket-flood", FLOOD_SOCKET, ["own"]),
    make_cases("spoofed-update-ad", SPOOF_UPDATE_AD, ["own"]),
    make_cases(
        "sub-cgroup",
        ENTER_SUB_CGROUP
        + "    os.unlink('.job.ad'); write_file('excess', 100); sleep_until_held()",
        ["condor"],
    ),
    make_cases(
        "after-exit",
        "wait_for_limits()",
        ["own"],
        PostCmd='"/bin/sh"',
        PostArguments=POST_COMMAND_ARGUMENTS,
    ),
)
def test_job_cannot_evade_disk_limit(job):
    assert_held(job, 104)
    assert "/usr" not in job.wait_for_journal_event("exceeded")["message"]


@parametrize_jobs(
    make_cases("", ENTER_SUB_CGROUP + "    allocate_memory(400); sleep_until_held()", ["condor"])
)
def test_sub_cgroup_does_not_evade_memory_limit(job):
    assert_held_for_memory(job)


@pytest.mark.soak
def test_process_impersonating_starter_is_ignored(pool):
    pool.run_script("chmod 1777 /xfs/own")
    fake_starter_code = """
        argv = "condor_starter", "-c", "mkdir /xfs/own/dir_$$; fallocate -l 99M /xfs/own/dir_$$/x"
        script = argv[2] + "; echo ready; sleep 100; :"
        environment = {"_CONDOR_EXECUTE": "/xfs/own", "PATH": "/usr/bin"}
        fork_child(lambda: os.execve("/bin/sh", [*argv[:2], script, "-a", "slot1_1"], environment))
        wait_for_trigger()
    """
    try:
        job = pool.submit_job(fake_starter_code)
        job.wait_for_output("ready")
        assert_held(pool.submit_job(EXCEED_DISK), 104)
        assert pool.run_script("slotguard status").count(" 1_1 ") == 1
        finish_jobs(job)
    finally:
        pool.run_script(
            "chmod 755 /xfs/own; find /xfs/own -maxdepth 1 -user alice -exec rm -r {} +"
        )


def test_compliant_jobs_are_unaffected(compliant_jobs):
    finish_jobs(*compliant_jobs)


@pytest.mark.soak
def test_job_with_directory_depth_100_000_is_held(pool):
    job = pool.submit_job(NEST_DIRECTORIES, request_disk="200M", request_memory="1G")
    assert "nested over 10000 deep" in assert_held(job, 104)
    job.wait_for_journal_event("finished")
