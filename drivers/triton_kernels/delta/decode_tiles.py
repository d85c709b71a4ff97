"""Tile sizes of the delta rule's decode and verify, by architecture and shape."""

from typing import NamedTuple

import torch

from hal import GatedDelta

from ...machine import Machine


class RingTiles(NamedTuple):
    value_block: int
    block: int  # keys at a time
    warps: int
    stages: int
    registers: int | None = None


def delta_decode(machine: Machine, spec: GatedDelta, dtype: torch.dtype, ring: int) -> RingTiles:
    """A program loads its state at once, through an L1 cache that shared memory would shrink."""
    small = spec.key_dim <= 128 and ring == 16 and not spec.per_channel
    if small and dtype == torch.bfloat16 and machine.nvidia:
        return RingTiles(64, 32, 4, 3, 128)
    return RingTiles(32, 16, 4 if ring * spec.key_dim <= 4096 else 8, 1)


def delta_verify(machine: Machine, dtype: torch.dtype, ring: int) -> RingTiles:
    """Several programs to a processor, so that some load while the others solve."""
    if dtype == torch.bfloat16 and machine.nvidia and ring <= 32:
        return RingTiles(128, 16, ring // 4, 5, 168)
    stages = 3 if machine.nvidia else 1
    return RingTiles(64, 16, 4, stages) if ring <= 32 else RingTiles(32, 16, 8, stages)


def delta_probe(ring: int) -> RingTiles:
    return RingTiles(16, 2048 // ring, 4, 1)
