"""How far a job may burst past its slot, and whose burst is revoked first."""

from collections.abc import Mapping

from slotguard.model.units import MIB

# Headroom is what is free beyond this share of the node's memory, or of the file system.
RESERVE_RATIO = 0.10
# With under two reserves free, stalls in this share of the time mean that there is no headroom.
MAX_PRESSURE_RATIO = 0.10
MIN_BURST_INCREMENT_BYTES = 16 * MIB


def compute_headroom(free: float, total: float, pressure: float = 0) -> float:
    """Return the bytes available for bursts. A negative result means that some must be revoked."""
    headroom = free - RESERVE_RATIO * total
    is_under_pressure = pressure > MAX_PRESSURE_RATIO and headroom < RESERVE_RATIO * total
    return min(headroom, -1) if is_under_pressure else headroom


def compute_burst_increment(usage: float, headroom: float) -> float:
    """A spike takes few increments, and no increment takes more than half of `headroom`."""
    return max(MIN_BURST_INCREMENT_BYTES, min(usage / 2, headroom / 2))


def select_jobs_to_revoke[Key](excesses: Mapping[Key, float], headroom: float) -> list[Key]:
    """Return the jobs furthest over their slots, until their excesses make `headroom` positive."""
    selected = []
    for key in sorted(excesses, key=excesses.__getitem__, reverse=True):
        if headroom >= 0 or excesses[key] <= 0:
            break
        selected.append(key)
        headroom += excesses[key]
    return selected
