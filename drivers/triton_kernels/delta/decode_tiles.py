"""Tile sizes of the delta rule's decode and verify, by architecture and shape."""

from typing import NamedTuple

import torch

from hal import GatedDelta

from ...machine import Machine


class RingTiles(NamedTuple):
    value_block: int
    warps: int
    registers: int | None = None
    block: int = 32  # keys at a time, in verify
    stages: int = 1
    fold_block: int = 32  # keys at a time, in a fold


def delta_decode(
    machine: Machine, spec: GatedDelta, dtype: torch.dtype, ring: int, bytes_read: int
) -> RingTiles:
    """A program loads its state at once, in whole lines of 128 bytes."""
    small = spec.key_dim <= 128 and ring == 16 and not spec.per_channel
    if small and dtype == torch.bfloat16 and machine.nvidia:
        return RingTiles(64, warps=bytes_read, registers=168, fold_block=16)
    return RingTiles(128 // bytes_read, 4 if ring * spec.key_dim <= 4096 else 8, fold_block=16)


def delta_verify(machine: Machine, dtype: torch.dtype, ring: int, bytes_read: int) -> RingTiles:
    """Several programs to a processor, so that some load while the others solve."""
    stages = 3 if machine.nvidia else 1
    if dtype == torch.bfloat16 and machine.nvidia and ring <= 32:
        return RingTiles(128, 4, 128 if (ring, bytes_read) == (16, 2) else 168, stages=stages)
    values, warps = (64, 4) if ring <= 32 else (32, 8)
    return RingTiles(values, warps, block=16, stages=stages, fold_block=16)


def delta_probe(ring: int) -> RingTiles:
    return RingTiles(16, 4, block=2048 // ring)
