"""The scans' tile sizes, by architecture and shape."""

from typing import NamedTuple

import torch

from hal.plugins import ScanShape

from ...machine import Machine
from ..common.tiles import PrefillTiles, has_matrix_unit


def scan_prefill(machine: Machine, shape: ScanShape, dtype: torch.dtype, few: bool) -> PrefillTiles:
    """With `few` programs each has a processor to itself, and hides latency by deep loads alone."""
    keys = shape.key_dim
    if not has_matrix_unit(machine, dtype):
        return PrefillTiles(32, 32 if keys <= 64 else 16, 4, 1)
    if dtype == torch.float16:
        return PrefillTiles(64 if keys <= 128 else 32, 32 if keys <= 128 else 16, 4, 2)
    stages = 3 if machine.nvidia else 2
    if keys > 128:
        return PrefillTiles(64, 16, 4, stages)
    if few and machine.architecture == "sm_90" and keys % 8 == 0 and shape.value_dim % 8 == 0:
        return PrefillTiles(64, 64, 4, 3, descriptors=True)
    return PrefillTiles(64, 32, 4, stages)


class DecodeTiles(NamedTuple):
    value_block: int
    block: int  # of those values, at a time
    warps: int
    registers: int | None = None
    stages: int = 1
    fold_block: int = 16


class DecodeStep(NamedTuple):
    dtype: torch.dtype
    ring: int
    single: bool  # every row has one new token
    planes: bool


def scan_decode(machine: Machine, shape: ScanShape, step: DecodeStep) -> DecodeTiles:
    """Many small programs keep memory busiest. A key-major state needs 32 values to fill a line,
    and 64 in planes."""
    dtype, ring, single, planes = step
    capped = dtype == torch.bfloat16 and ring == 16  # a few more registers would cost a program
    stages = 3 if machine.nvidia else 1
    if not has_matrix_unit(machine, dtype):
        found = DecodeTiles(64, 16, 4 if shape.key_dim <= 128 else 8)
    elif shape.key_dim > 128:
        found = DecodeTiles(64, 16, 2)
    elif planes and single and shape.key_major:
        found = DecodeTiles(64, 64, 2, 168 if capped else None, fold_block=32)
    elif planes and single:
        found = DecodeTiles(64, 16, 2, 128 if capped else None, stages, fold_block=32)
    elif planes and shape.key_major:
        found = DecodeTiles(128, 64, 4, 96 if capped else None, stages, fold_block=32)
    elif planes:
        found = DecodeTiles(64, 16, 1, 168 if capped else None, stages)
    elif shape.key_major and single:
        found = DecodeTiles(32, 32, 4, 96 if capped else None)
    elif shape.key_major or shape.key_dim <= 64:
        found = DecodeTiles(128, 32, 2)
    elif single:
        found = DecodeTiles(64, 16, 2, 128 if capped else None)
    else:
        found = DecodeTiles(64, 16, 1)
    return found._replace(warps=max(found.warps, ring // 16))  # the window lies in registers
