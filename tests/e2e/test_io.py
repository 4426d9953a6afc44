"""I/O limits. XFS is on a partition and ext4 on a device-mapper volume."""

import pytest

from .cases import assert_completes, make_cases, parametrize_jobs

pytestmark = pytest.mark.quick_on("trixie")
CONFIG = """
    SLOTGUARD_IO_READ_MBPS = TARGET.ReadMbps ?: undefined
    SLOTGUARD_IO_WRITE_MBPS = TARGET.WriteMbps ?: undefined
    SLOTGUARD_IO_READ_IOPS = TARGET.ReadIops ?: undefined
    SLOTGUARD_IO_WRITE_IOPS = TARGET.WriteIops ?: undefined
"""

# A measurement below 93% of the limit is repeated, because a busy guest can lower the rate.
MEASURE_RATE = """
    wait_for_limits()
    wait_until(lambda: read_cgroup_file("io.max"))
    block = mmap.mmap(-1, {size})
    fd = os.open("data", os.O_RDWR | os.O_CREAT | {flags})
    os.write(fd, mmap.mmap(-1, {size} * {count}))
    rates = []
    while len(rates) < 8 and max(rates, default=0) < 0.93 * {rate}:
        os.fdatasync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        start_time = time.monotonic()
        for index in range({count}):
            os.{call}(fd, [block], index * {size})
            # Start writeback now, or the disk would be idle while the page cache fills.
            os.posix_fadvise(fd, index * {size}, {size}, os.POSIX_FADV_DONTNEED)
        os.fdatasync(fd)
        rates.append({count} / (time.monotonic() - start_time))
    print_line(max(rates), {rate})
"""


def make_io_cases(name, call, flags, size, **limit):
    (rate,) = limit.values()
    code = MEASURE_RATE.format(call=call, flags=flags, size=size, count=5 * rate, rate=rate)
    return make_cases(name, code, **limit)


@parametrize_jobs(
    make_io_cases("write-direct", "pwritev", "os.O_DIRECT", "MIB", WriteMbps=4),
    make_io_cases("write-buffered", "pwritev", 0, "MIB", WriteMbps=4),
    make_io_cases("read-direct", "preadv", "os.O_DIRECT", "MIB", ReadMbps=4),
    make_io_cases("read-buffered", "preadv", 0, "MIB", ReadMbps=4),
    make_io_cases("write-operations", "pwritev", "os.O_DIRECT", 4096, WriteIops=20),
    make_io_cases("read-operations", "preadv", "os.O_DIRECT", 4096, ReadIops=20),
)
def test_io_rate_is_within_10_percent_of_limit(job, record_property):
    assert_completes(job)
    measured, limit = map(float, job.read_output().split())
    record_property("rate_to_limit_ratio", measured / limit)
    assert measured == pytest.approx(limit, rel=0.1)
