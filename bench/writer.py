"""A job that writes at full speed and records timestamped counts of the bytes written.

writer.py PATTERN TRACE_FILE MAX_BYTES [DELAY_SECONDS]
"""

import mmap
import os
import struct
import sys
import time

MIB = 1 << 20
SAMPLE_STRUCT = struct.Struct("dq")
SMALL_FILE_BYTES = 16 << 10
BLOCK = bytes(MIB)


def create_file(name):
    return os.open(name, os.O_RDWR | os.O_CREAT)


def write_one_file(_):
    fd = create_file("data")
    while True:
        yield os.write(fd, BLOCK)


def write_deleted(_):
    fd = create_file("data")
    os.unlink("data")
    while True:
        yield os.write(fd, BLOCK)


def write_by_mmap(max_bytes):
    fd = create_file("data")
    os.ftruncate(fd, max_bytes)
    pages = mmap.mmap(fd, max_bytes)
    while True:
        yield pages.write(BLOCK)


def write_across_64_files(_):
    fds = [create_file(f"data{index}") for index in range(64)]
    while True:
        for fd in fds:
            yield os.write(fd, BLOCK[: MIB // 4])


def write_small_files(_):
    for directory_index in range(sys.maxsize):
        os.mkdir(f"data{directory_index}")
        for index in range(1024):
            fd = create_file(f"data{directory_index}/{index}")
            os.write(fd, BLOCK[:SMALL_FILE_BYTES])
            os.close(fd)
            if index % 16 == 15:
                yield 16 * SMALL_FILE_BYTES


WRITE_PATTERNS = {
    function.__name__.removeprefix("write_"): function
    for function in (
        write_one_file,
        write_by_mmap,
        write_deleted,
        write_across_64_files,
        write_small_files,
    )
}


def parse_samples(trace):
    """Return (seconds since the first write, bytes written) for each sample in `trace`."""
    recorded = [sample for sample in SAMPLE_STRUCT.iter_unpack(trace) if sample[0]]
    return [(timestamp - recorded[0][0], written_bytes) for timestamp, written_bytes in recorded]


def compute_overshoot_seconds(limit_bytes, trace):
    """Return seconds from the start of the write that passes `limit_bytes` to the last sample."""
    points = parse_samples(trace)
    return points[-1][0] - max(
        timestamp for timestamp, written_bytes in points if written_bytes <= limit_bytes
    )


def main(pattern, trace_path, max_bytes, delay_seconds=0):
    size = SAMPLE_STRUCT.size * (4 * int(max_bytes) // MIB + 2)
    os.ftruncate(fd := create_file(trace_path), size)
    trace = mmap.mmap(fd, size)
    time.sleep(float(delay_seconds))
    written_bytes, writes = 0, WRITE_PATTERNS[pattern](int(max_bytes))
    while written_bytes < int(max_bytes):
        trace.write(SAMPLE_STRUCT.pack(time.monotonic(), written_bytes))
        written_bytes += next(writes)
    trace.write(SAMPLE_STRUCT.pack(time.monotonic(), written_bytes))


if __name__ == "__main__":
    main(*sys.argv[1:])
