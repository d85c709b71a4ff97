"""A float32 checkpoint kept as two 16-bit planes, so that a decode step reads only half of it.

The first plane is the checkpoint rounded to bfloat16. The second is what that rounding left of its
bits, as a signed integer. Together they are the float32 exactly, and take no more memory.
"""

from typing import Any

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Kernel, Setup, SlotCopy

PLANES = "planes"  # the part that replaces `state`: int16 [heads, 2, rows, columns]
QUIET_NAN = 0x7FC00000  # rounding the bits of some other NaNs would carry into the sign


def in_planes(parts: dict[str, hal.Part]) -> dict[str, hal.Part]:
    """A slot's standard parts, with planes in place of its float32 state."""
    others = dict(parts)
    heads, *matrix = others.pop("state").shape
    return {PLANES: hal.Part((heads, 2, *matrix), torch.int16), **others}


def split(state: Tensor) -> Tensor:
    """float32 [..., rows, columns] as int16 [..., 2, rows, columns]."""
    bits = state.view(torch.int32).masked_fill(state.isnan(), QUIET_NAN)
    return torch.stack([((bits + 0x8000) >> 16).short(), bits.short()], -3)


def joined(planes: Tensor) -> Tensor:
    """The inverse of `split`."""
    high, low = planes.unbind(-3)
    return ((high.int() << 16) + low).view(torch.float32)


class PlanesCopy(Kernel[hal.Spec]):
    """Converts slots for export, import, and kernels that were written for the standard parts."""

    name = "planes-copy"
    specs = (hal.Mamba2, hal.LinearAttention, hal.GatedDelta)
    roles = ("write", "gather")
    own_layout = True

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        return None if PLANES in setup.parts else "the state is stored whole"

    def run(self, plan: None, call: SlotCopy, cache: Cache, workspace: Tensor) -> None:
        for name, part in call.parts.items():
            stored = cache[PLANES if name == "state" else name]
            if self.setup.role == "write":
                stored[call.slots] = split(part) if name == "state" else part
            else:
                part.copy_(joined(stored[call.slots]) if name == "state" else stored[call.slots])
