"""What Mamba2 and linear attention share: S ← exp(decay)·S + step·k⊗v, y = q·S.

A slot is a checkpoint and a ring.

| Part          | Shape                     | Holds                                         |
|---------------|---------------------------|-----------------------------------------------|
| `state`       | [H, K, V] or [H, V, K]    | the checkpoint                                |
| `ring_keys`   | [groups, ring, K]         | k                                             |
| `ring_values` | [H, ring, V]              | v                                             |
| `ring_gates`  | [H, 2, ring]              | the log-decay, then the step                  |
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from hal.ops.base import Cache, Call, Part
from hal.ops.ring import RingSpec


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


@dataclass(frozen=True)
class ScanSpec(RingSpec):
    call_type: ClassVar[type[Call]] = ScanCall

    @property
    @abstractmethod
    def scan(self) -> ScanShape:
        """The spec in the terms of the shared recurrence."""

    def output_shape(self) -> tuple[int, ...]:
        return self.scan.heads, self.scan.value_dim

    def checkpoint(self) -> Part:
        heads, _, keys, values, key_major, dtype, *_ = self.scan
        return Part((heads, keys, values) if key_major else (heads, values, keys), dtype)

    def ring(self, cells: int, dtype: torch.dtype) -> dict[str, Part]:
        shape = self.scan
        return {
            "ring_keys": Part((shape.groups, cells, shape.key_dim), dtype),
            "ring_values": Part((shape.heads, cells, shape.value_dim), dtype),
            "ring_gates": Part((shape.heads, 2, cells), torch.float32),
        }

    def replay(self, state: Tensor, slot: Cache, cells: Tensor, held: Tensor) -> Tensor:
        decay, step = torch.where(held, slot["ring_gates"][..., cells].mT, 0).unbind(-1)
        keys = slot["ring_keys"].repeat_interleave(self.scan.heads // self.scan.groups, 0)
        k, v = (torch.where(held, x[:, cells], 0).float() for x in (keys, slot["ring_values"]))
        since = decay.flip(1).cumsum(1).flip(1)  # the decay of each cell and all after it
        after = torch.nn.functional.pad(since[:, 1:], (0, 1))
        v = v * (step * after.exp())[..., None]
        added = k.mT @ v if self.scan.key_major else v.mT @ k
        return state * since[:, :1, None].exp() + added
