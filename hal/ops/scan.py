"""What Mamba2 and linear attention share: S ← exp(decay)·S + step·k⊗v, y = q·S.

A slot holds a checkpoint of S and a ring of the inputs since, in which position p has cell
p % ring. Only tokens that cannot be withdrawn are ever folded into the checkpoint.

| Part          | Shape                     | Holds                                         |
|---------------|---------------------------|-----------------------------------------------|
| `state`       | [H, K, V] or [H, V, K]    | the checkpoint                                |
| `position`    | [H, ceil(V / 16)]         | the tokens in it, once per tile of the state  |
| `ring_keys`   | [groups, ring, K]         | k                                             |
| `ring_values` | [H, ring, V]              | v                                             |
| `ring_gates`  | [H, 2, ring]              | the log-decay, then the step                  |

The position is repeated so that programs which own different tiles share no written cell.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from hal.limits import Limits
from hal.ops.base import Cache, Call, Part, StateSpec

POSITION_TILE = 16


class ScanShape(NamedTuple):
    heads: int
    groups: int  # heads of a group share q and k
    key_dim: int
    value_dim: int
    key_major: bool  # the state is [H, K, V], not [H, V, K]
    state_dtype: torch.dtype
    scale: float  # of the output
    dt_limit: tuple[float, float] | None  # None: no dt, and every step is 1


@dataclass(slots=True)
class ScanCall(Call):
    """In Mamba2's names, q is C, k is B and v is x; the log-decay is Δ·A. Without dt it is -A."""

    v: Tensor
    q: Tensor
    k: Tensor
    A: Tensor
    dt: Tensor | None = None
    dt_bias: Tensor | None = None
    D: Tensor | None = None
    z: Tensor | None = None


def ring_cells(limits: Limits, dtype: torch.dtype) -> int:
    """A power of two that holds two steps, or four where 16-bit cells make that cheap."""
    steps = 8 // dtype.itemsize if limits.drafts < 16 else 2
    return max(16, 1 << (steps * limits.short - 1).bit_length())


@dataclass(frozen=True)
class ScanSpec(StateSpec):
    _bare: ClassVar[bool] = True

    @property
    @abstractmethod
    def scan(self) -> ScanShape:
        """The spec in the terms of the shared recurrence."""

    def _out(self) -> tuple[int, ...]:
        return self.scan.heads, self.scan.value_dim

    def _exported(self, dtype: torch.dtype) -> Part:
        heads, _, keys, values, key_major, *_ = self.scan
        return Part((heads, keys, values) if key_major else (heads, values, keys), torch.float32)

    def _parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        shape, ring = self.scan, ring_cells(limits, dtype)
        return {
            "state": Part(self._exported(dtype).shape, shape.state_dtype),
            "position": Part((shape.heads, -(-shape.value_dim // POSITION_TILE)), torch.int32),
            "ring_keys": Part((shape.groups, ring, shape.key_dim), dtype),
            "ring_values": Part((shape.heads, ring, shape.value_dim), dtype),
            "ring_gates": Part((shape.heads, 2, ring), torch.float32),
        }

    def _export(self, slot: Cache, length: int) -> Tensor:
        state = slot["state"].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if not length:
            return state.zero_()
        if "position" not in slot:
            return state
        ring = slot["ring_gates"].shape[-1]
        at = torch.arange(length - ring, length, device=state.device)
        held = (at >= slot["position"][:, :1])[..., None]
        decay, step = torch.where(held, slot["ring_gates"][..., at % ring].mT, 0).unbind(-1)
        keys = slot["ring_keys"].repeat_interleave(self.scan.heads // self.scan.groups, 0)
        k, v = (torch.where(held, x[:, at % ring], 0).float() for x in (keys, slot["ring_values"]))
        since = decay.flip(1).cumsum(1).flip(1)  # the decay of each cell and all after it
        after = torch.nn.functional.pad(since[:, 1:], (0, 1))
        v = v * (step * after.exp())[..., None]
        with torch.autocast(state.device.type, enabled=False):
            added = k.mT @ v if self.scan.key_major else v.mT @ k
        return state * since[:, :1, None].exp() + added

    def _import(self, slot: Cache, length: int, state: Tensor) -> None:
        slot["state"].copy_(state)
        if "position" in slot:
            slot["position"].fill_(length)
