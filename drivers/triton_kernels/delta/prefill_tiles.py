"""Tile sizes of the delta rule's portable prefill, by architecture and shape."""

from typing import NamedTuple

import torch

from hal import GatedDelta

from ...machine import Machine
from ..common.tiles import PrefillTiles


def delta_prefill(machine: Machine, spec: GatedDelta, dtype: torch.dtype) -> PrefillTiles:
    keys = spec.key_dim
    if dtype != torch.bfloat16:
        return PrefillTiles(32 if keys <= 128 else 16, 16, 4, 1)
    if keys > 128:
        return PrefillTiles(32, 16, 4, 2 if machine.nvidia else 1)
    copied = machine.architecture == "sm_90" and keys % 8 == 0 and spec.value_dim % 8 == 0
    return PrefillTiles(64, 16 if spec.per_channel else 32, 4, 3 if machine.nvidia else 2, copied)


class PrepareTiles(NamedTuple):
    warps: int
    registers: int | None = None  # a thread's most, so that more programs fit a processor


def delta_prepare(spec: GatedDelta, dtype: torch.dtype) -> PrepareTiles:
    """Chained products give each warp 16 tokens, so more warps would only repeat the work."""
    if dtype != torch.bfloat16 or spec.key_dim > 128:
        return PrepareTiles(4)
    return PrepareTiles(2, None if spec.per_channel else 168)
