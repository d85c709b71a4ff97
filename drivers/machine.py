"""What the Triton kernels need to know of a GPU."""

from typing import NamedTuple

import torch

import hal

KIB = 1024
# Bytes of shared memory that one program may use. An NVIDIA device reports its own.
SHARED = {
    "gfx90a": 64 * KIB,
    "gfx942": 64 * KIB,
    "gfx950": 160 * KIB,
    "sm_80": 163 * KIB,
    "sm_90": 227 * KIB,
    "sm_100": 227 * KIB,
    "sm_120": 99 * KIB,
}
EMULATED_PROCESSORS = 8  # so few that small inputs are split as large ones are on a device


class Machine(NamedTuple):
    architecture: str  # "sm_90", "gfx942"
    processors: int
    shared: int  # 0 for an architecture that has no tiles

    @staticmethod
    def emulating(architecture: str) -> "Machine":
        return Machine(architecture, EMULATED_PROCESSORS, SHARED[architecture])

    @property
    def nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def fp8(self) -> tuple[torch.dtype, ...]:
        """The 8-bit floats that it converts itself, the more precise first."""
        if self.architecture == "gfx942":
            return (torch.float8_e4m3fnuz,)
        if self.architecture == "gfx950" or (self.nvidia and int(self.architecture[3:]) >= 89):
            return torch.float8_e4m3fn, torch.float8_e5m2
        return (torch.float8_e5m2,) if self.nvidia else ()


def machine_of(driver: hal.Driver) -> Machine:
    """Any driver that has a `machine` can run the Triton kernels."""
    machine = getattr(driver, "machine", None)
    if not isinstance(machine, Machine):
        raise hal.HalError(f"the Triton kernels need a `machine`, and the {driver} has none")
    return machine
