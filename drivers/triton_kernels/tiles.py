"""Tile sizes, by architecture and shape. Nothing is tuned at run time."""

from typing import NamedTuple

import torch

from hal.plugins import ScanShape

from ..machine import Machine
from .program import padded


class AttentionTiles(NamedTuple):
    pairs: int  # of (token, query head)
    keys: int
    warps: int
    stages: int


# Best first; the first that fits is taken.
ATTENTION_PREFILL = [(128, 64, 8, 3), (128, 64, 8, 2), (64, 64, 4, 2), (64, 32, 8, 2)]
ATTENTION_DECODE = [(64, 64, 4, 3), (64, 64, 8, 2), (64, 32, 8, 2)]
ATTENTION_SMALL = [(32, 32, 4, 2), (16, 32, 4, 1), (16, 16, 4, 1)]  # float32 has no matrix unit
ACCUMULATOR_REGISTERS = 128


def attention(
    machine: Machine, key_dim: int, value_dim: int, itemsize: int, pairs: int | None
) -> AttentionTiles | None:
    """`pairs` is the most that a short row has for one key head, and None for long rows."""
    table = ATTENTION_PREFILL if pairs is None else ATTENTION_DECODE
    for entry in (table if itemsize < 4 else []) + ATTENTION_SMALL:
        found = AttentionTiles(*entry)
        found = found._replace(pairs=min(found.pairs, padded(pairs or found.pairs)))
        if not machine.nvidia:  # a wavefront is two warps wide, and loads are staged in registers
            found = found._replace(warps=4, stages=min(found.stages, 2))
        held = found.pairs * (key_dim + found.keys) + found.stages * found.keys * (
            key_dim + value_dim
        )
        registers = found.pairs * value_dim // (found.warps * (32 if machine.nvidia else 64))
        if held * itemsize + 2048 <= machine.shared and registers <= ACCUMULATOR_REGISTERS:
            return found
    return None


class ConvTiles(NamedTuple):
    block: int  # channels
    runs: int
    run: int  # tokens that are loaded before any is used
    warps: int


def conv(short: bool) -> ConvTiles:
    return ConvTiles(256, 8, 1, 4) if short else ConvTiles(1024, 1, 16, 4)


class PrefillTiles(NamedTuple):
    value_block: int
    chunk: int
    warps: int
    stages: int
    descriptors: bool = False


def _has_matrix_unit(machine: Machine, dtype: torch.dtype) -> bool:
    """For the scans, whose operands in a float16 model are TF32."""
    return dtype == torch.bfloat16 or (dtype == torch.float16 and machine.nvidia)


def scan_prefill(machine: Machine, shape: ScanShape, dtype: torch.dtype, few: bool) -> PrefillTiles:
    """With `few` programs each has a processor to itself, and hides latency by deep loads alone."""
    keys = shape.key_dim
    if not _has_matrix_unit(machine, dtype):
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


def scan_decode(
    machine: Machine, shape: ScanShape, dtype: torch.dtype, ring: int, single: bool
) -> DecodeTiles:
    """Many small programs keep memory busiest. A key-major state needs 32 values to fill a line."""
    if not _has_matrix_unit(machine, dtype):
        found = DecodeTiles(64, 16, 4 if shape.key_dim <= 128 else 8)
    elif shape.key_dim > 128:
        found = DecodeTiles(64, 16, 2)
    elif shape.key_major and single:
        found = DecodeTiles(32, 32, 4)
    elif shape.key_major or shape.key_dim <= 64:
        found = DecodeTiles(128, 32, 2)
    else:
        found = DecodeTiles(64, 16, 2 if single else 1)
    return found._replace(warps=max(found.warps, ring // 16))  # the window lies in registers
