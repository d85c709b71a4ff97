"""What the Triton kernels need to know of a GPU."""

from collections.abc import Mapping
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
MOST_KEYS, MOST_RING = 256, 64  # of a state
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

    def declines_ring(
        self, parts: Mapping[str, hal.Part], limits: hal.Limits, dtype: torch.dtype
    ) -> str | None:
        """Why the kernels cannot serve a slot of a checkpoint and a ring, if they cannot."""
        _, ring, keys = parts["ring_keys"].shape
        if keys > MOST_KEYS:
            return f"the state is {keys} keys wide, and it takes at most {MOST_KEYS}"
        if ring > MOST_RING:
            return f"{limits.drafts} drafts need a ring of {ring}, and it takes at most {MOST_RING}"
        # Keys and queries of the window, a block of the state, and the window's scores.
        operands = (2 * ring + 32) * max(16, 1 << (keys - 1).bit_length()) + ring * ring
        if operands * (2 if dtype == torch.bfloat16 else 4) > self.shared:
            return (
                f"{limits.drafts} drafts of {keys} keys pass {self.shared} bytes of shared memory"
            )
        return None


def machine_of(driver: hal.Driver) -> Machine:
    """Any driver that has a `machine` can run the Triton kernels."""
    machine = getattr(driver, "machine", None)
    if not isinstance(machine, Machine):
        raise hal.HalError(f"the Triton kernels need a `machine`, and the {driver} has none")
    return machine
