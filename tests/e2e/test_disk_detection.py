"""Disk usage that is easy to miss, or to charge wrongly. The slot has 40 MiB by default."""

import json
from pathlib import Path

import pytest

from tests.node import disk_guarantee_check
from tests.node.guest import wait_until

from .cases import MIB, assert_completes, assert_held, make_cases, parametrize_job, parametrize_jobs

pytestmark = pytest.mark.on("forky")
CONFIG = """
    SLOTGUARD_ACTION = ifThenElse(TARGET.LogDisk =?= true && SlotguardResource == "disk", log, hold)
"""
ON_XFS = {"cgroup_modes": ["own"], "scratch": "xfs"}

# A job that ends with this completes, unless it is stopped within 5 s of its violation.
STOP_WITHIN_BOUND = "    time.sleep(5)"
RESERVE_AT_START = """
    os.system("touch f; fallocate -n -l 400M f")
    sleep_until_held()
"""
COPY_BY_REFLINK = """
    os.close(write_file("data", 30))
    wait_for_disk_scan()
    assert not os.system("cp --reflink=always data copy")
"""
ALLOCATE_AMONG_FILES = """
    create_files(1000)
    wait_for_disk_scan()
    wait_for_trigger()
    assert not os.system("fallocate -l 1500M db")
"""
WRITE_BESIDE_THREADS = """
    import threading
    start_time = time.monotonic()
    wait_for_limits()
    files = [open(f"f{index}", "wb") for index in range(200)]
    for _ in range(400):
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    time.sleep(max(0, start_time + 31 - time.monotonic()))  # A full scan is due after 30 s.
    write_file("excess", 900)
    sleep_until_held()
"""
# XFS preallocates enough for these files to appear as dense, and as larger than the limit.
APPEND_AFTER_HOLE = """
    wait_for_limits()
    for name in "ab":
        os.ftruncate(fd := write_file(name, 0), 12 * MIB)
        for _ in range(17):
            os.write(fd, bytes(MIB))
    for _ in range(60):
        for name in "ab":
            os.write(write_file(name, 0), b"x")
        time.sleep(0.1)
"""
OUTSIDE_DIRECTORY = """
    wait_for_disk_scan()
    os.mkdir(outside := f"/xfs/shared/{os.getpid()}")
"""
LINK_CACHE = """
    for index in range(30):
        os.close(write_file(f"{outside}/large{index}", 2))
    create_files(120, MIB // 2, f"{outside}/small")
    assert not os.system(f"cp -al {outside} environment")
    wait_for_disk_scan()
"""
READ_REPLACED_FILE = """
    os.close(write_file(f"{outside}/reference", 100))
    fd = os.open(f"{outside}/reference", os.O_RDONLY)
    os.system(f"cd {outside}; touch new; mv new reference")
    os.close(write_file("output", 1))
    wait_for_disk_scan()
"""
APPEND_AND_DELETE = """
    wait_for_limits()
    for seconds in [0.05] * 30 + [2]:
        fd = write_file("data", 32)
        os.write(fd, b"x")  # XFS now preallocates as much again.
        time.sleep(seconds)
        os.close(fd)
        os.unlink("data")
"""


@pytest.fixture(scope="module", autouse=True)
def outside_directory(pool):
    pool.run_script("install -d -m 1777 /xfs/shared")
    yield
    pool.run_script("rm -rf /xfs/shared")


@parametrize_jobs(
    make_cases("reserved-at-start", RESERVE_AT_START, **ON_XFS),
    make_cases("reflink", COPY_BY_REFLINK + STOP_WITHIN_BOUND, **ON_XFS),
)
def test_allocation_without_writes_is_held(job):
    assert "over its disk limit" in assert_held(job, 104)


@parametrize_jobs(
    make_cases("linked-cache", OUTSIDE_DIRECTORY + LINK_CACHE, **ON_XFS),
    make_cases("replaced-input", OUTSIDE_DIRECTORY + READ_REPLACED_FILE, **ON_XFS),
)
def test_outside_files_are_not_charged(job):
    assert_completes(job)


@parametrize_job(APPEND_AFTER_HOLE, **ON_XFS)
def test_holes_in_growing_files_are_not_charged(job):
    assert_completes(job)


@parametrize_job(APPEND_AND_DELETE, request_disk="100M", **ON_XFS)
def test_recorded_peak_excludes_speculative_preallocation(job):
    assert_completes(job)
    peaks = json.loads(job.wait_for_journal_event("finished")["record"])["peaks"]
    assert peaks["disk"] == pytest.approx(32 * MIB, rel=0.1)


@pytest.mark.soak
def test_status_shows_usage_after_neighbour_with_large_file_exits(pool):
    def read_used_bytes():
        jobs = json.loads(pool.try_script("slotguard status --json").stdout)["jobs"]
        return next(row["usage"].get("disk", 0) for row in jobs if row["job"] == job.id)

    code = "wait_for_limits(); os.close(write_file('data', {})); print_line('ready'); "
    neighbour = pool.submit_job(code.format(400) + "wait_for_trigger()", request_disk="1G")
    neighbour.wait_for_output()
    job = pool.submit_job(code.format(300) + "wait_for_trigger()", LogDisk="true")
    job.wait_for_output()
    wait_until(lambda: read_used_bytes() >= 300 * MIB, "the usage", interval_seconds=1)
    neighbour.send_trigger()
    neighbour.wait_for_journal_event("finished")
    for _ in range(5):
        assert read_used_bytes() == pytest.approx(300 * MIB, rel=0.01)
    pool.remove_all_jobs()


@pytest.mark.soak
def test_writer_with_many_threads_and_descriptors_is_stopped_early(pool):
    job = pool.submit_job(WRITE_BESIDE_THREADS, request_disk="100M", request_memory="2G")
    assert_held(job, 104)
    assert float(job.wait_for_journal_event("exceeded")["usage"]) < 300 * MIB


@pytest.mark.soak
def test_allocation_by_short_lived_process_beside_idle_jobs_is_held(pool):
    sleep_options = {"executable": "/bin/sleep", "arguments": "3600", "stream_output": None}
    expected_count = len(pool.read_journal("confined")) + 32
    pool.submit_job("", job_count=32, **sleep_options)
    wait_until(
        lambda: len(pool.read_journal("confined")) >= expected_count,
        "the idle jobs",
        timeout_seconds=600,
        interval_seconds=5,
    )
    job = pool.submit_job(ALLOCATE_AMONG_FILES + STOP_WITHIN_BOUND)
    job.wait_for_output()
    job.send_trigger()
    assert_held(job, 104)
    pool.remove_all_jobs()


@pytest.mark.parametrize("scratch", ["/xfs", "/ext4"])
def test_random_programs_meet_detection_guarantee(pool, scratch):
    script = f"PYTHONPATH=/usr/share/slotguard python3 - {scratch} 7"
    output = pool.run_script(script, stdin=Path(disk_guarantee_check.__file__).read_bytes())
    assert "the guarantee holds" in output
    assert scratch != "/xfs" or "reflink detected" in output
