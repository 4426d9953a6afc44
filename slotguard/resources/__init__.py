"""The registry of resources. Each has one module here, and one line in `CONTROLLERS`."""

from slotguard.model.resources import ResourceSpecs
from slotguard.resources.base import ResourceController
from slotguard.resources.cpu import CpuController
from slotguard.resources.cpu_time import CpuTimeController
from slotguard.resources.disk import DiskController
from slotguard.resources.io import IoController
from slotguard.resources.memory import MemoryController
from slotguard.resources.processes import ProcessController
from slotguard.resources.remote_io import RemoteIoController
from slotguard.resources.wall_time import WallTimeController

CONTROLLERS: tuple[type[ResourceController], ...] = (
    MemoryController,
    DiskController,
    IoController,
    CpuController,
    ProcessController,
    CpuTimeController,
    WallTimeController,
    RemoteIoController,
)
SPECS: ResourceSpecs = {spec.key: spec for controller in CONTROLLERS for spec in controller.specs}
