"""What the mixers with a matrix state share: a slot holds a checkpoint and a ring.

`state` is the checkpoint, and `position` the tokens in it, once for each tile of 16 values, so
that programs which own different tiles share no written cell. `span` has the same tiles. The other
parts are the ring of the inputs since, in which position p has cell p % ring. Only tokens that
cannot be withdrawn are ever folded into the checkpoint.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hal.limits import Limits
from hal.ops.base import Cache, Part, StateSpec
from hal.ops.span import SPAN

POSITION_TILE = 16


def ring_cells(limits: Limits, dtype: torch.dtype) -> int:
    """A power of two that holds two steps, or four where 16-bit cells make that cheap."""
    steps = 8 // dtype.itemsize if limits.drafts < 16 else 2
    return max(16, 1 << (steps * limits.short - 1).bit_length())


@dataclass(frozen=True)
class RingSpec(StateSpec):
    allows_bare_state: ClassVar[bool] = True

    @abstractmethod
    def checkpoint(self) -> Part:
        """The checkpoint."""

    @abstractmethod
    def ring(self, cells: int, dtype: torch.dtype) -> dict[str, Part]:
        """The ring's parts, among them `ring_keys` [groups, cells, K]."""

    @abstractmethod
    def replay(self, state: Tensor, slot: Cache, cells: Tensor, held: Tensor) -> Tensor:
        """`state` after these cells, oldest first. Those not `held` [H, n, 1] hold anything."""

    def exported_part(self, dtype: torch.dtype) -> Part:
        return Part(self.checkpoint().shape, torch.float32)

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        heads, values = self.output_shape()
        by_tile = Part((heads, -(-values // POSITION_TILE)), torch.int32)
        ring = self.ring(ring_cells(limits, dtype), dtype)
        return {"state": self.checkpoint(), "position": by_tile, **ring, SPAN: by_tile}

    def export_state(self, slot: Cache, length: int) -> Tensor:
        state = slot["state"].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if not length:
            return state.zero_()
        if "position" not in slot:
            return state
        ring = slot["ring_keys"].shape[1]
        at = torch.arange(length - ring, length, device=state.device)
        with torch.autocast(state.device.type, enabled=False):
            return self.replay(state, slot, at % ring, (at >= slot["position"][:, :1])[..., None])

    def import_state(self, slot: Cache, length: int, state: Tensor) -> None:
        slot["state"].copy_(state)
        if "position" in slot:
            slot["position"].fill_(length)
