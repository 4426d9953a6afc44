"""What a new job could still use: the free capacity, less what the running jobs may yet take."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from slotguard.daemon.job import JobController
from slotguard.model.resources import Amounts
from slotguard.resources import CONTROLLERS

type Reservations = list[tuple[Path, Amounts]]  # by execute directory


def list_reservations(jobs: Iterable[JobController]) -> Reservations:
    return [
        (
            job.view.sandbox_path.parent,
            {
                key: max(0, limit - job.resources.usage.get(key, 0))
                for key, limit in job.resources.limits.amounts.items()
                if limit < math.inf
            },
        )
        for job in jobs
        if not job.view.has_volume
    ]


def measure_available(
    directories: Iterable[Path], reservations: Reservations
) -> dict[Path, Amounts]:
    """Blocks. Execute directories on one file system share its capacity."""
    devices, free = {}, defaultdict[int, Amounts](dict)
    for directory in directories:
        with suppress(OSError):
            devices[directory] = device = os.stat(directory).st_dev
            for controller_type in CONTROLLERS:
                free[device] |= controller_type.measure_free_capacity(directory)
    for directory, amounts in reservations:
        for key in (remaining := free[devices.get(directory, -1)]):
            remaining[key] = max(0, remaining[key] - amounts.get(key, 0))
    return {directory: free[device] for directory, device in devices.items()}
