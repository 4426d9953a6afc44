from functools import partial

import pytest

from slotguard.daemon.burst_allocator import BurstConsumer
from slotguard.model.units import MIB
from slotguard.resources.memory.node import NodeMemory

from .simulation import SLOT_MEMORY


@pytest.mark.parametrize(
    ("free_mib", "stall_ratio", "keeps_burst"),
    [(1080, 0, True), (1080, 0.5, False), (480, 0, False)],
    ids=["recovered", "still-stalling", "still-short"],
)
def test_second_burst_is_revoked_only_if_first_released_too_little(
    node, monkeypatch, free_mib, stall_ratio, keeps_burst
):
    pressure = [0.0, 0.0]  # the average, and the total seconds
    monkeypatch.setattr("slotguard.linux.memory.read_node_pressure", lambda: pressure)

    def advance_clock(seconds, stall_ratio):
        for _ in range(10 * seconds):
            pressure[1] += 0.1 * stall_ratio
            node.advance_clock(0.1)

    node.meminfo = {"MemTotal": 6000 * MIB, "MemAvailable": 3000 * MIB}
    allocator = node.daemon.get_burst_allocator(node.daemon.get_service(NodeMemory))
    small, large = (
        BurstConsumer(SLOT_MEMORY, partial(int, mib * MIB), lambda: None) for mib in (160, 600)
    )
    assert all(allocator.request_burst(job, job.get_usage()) for job in (small, large))
    node.meminfo["MemAvailable"], pressure[0] = 480 * MIB, 0.3
    advance_clock(10, stall_ratio=0.5)
    assert [*allocator.burst_limits] == [small]
    allocator.remove(large)
    advance_clock(1, stall_ratio=0.5)  # Its last processes are still exiting.
    node.meminfo["MemAvailable"] = free_mib * MIB
    advance_clock(10, stall_ratio)
    assert (small in allocator.burst_limits) == keeps_burst
