"""Tile sizes, by architecture and shape. Nothing is tuned at run time."""

from typing import NamedTuple

import torch

from hal.plugins import ScanShape

from .machine import Machine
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
        held = found.pairs * (key_dim + found.keys) + found.stages * found.keys * (key_dim + value_dim)
        registers = found.pairs * value_dim // (32 * found.warps)
        if held * itemsize + 2048 <= machine.shared and registers <= ACCUMULATOR_REGISTERS:
            return found
    return None


class ConvTiles(NamedTuple):
    block: int  # channels
    runs: int
    run: int
    unroll: int
    warps: int


def conv(machine: Machine, short: bool) -> ConvTiles:
    return ConvTiles(256, 4, 1, 1, 4) if short else ConvTiles(256, 4, 32, 4, 4)


class PrefillTiles(NamedTuple):
    value_block: int
    chunk: int
    warps: int
    stages: int
    registers: int = 0  # a cap, to fit more programs on a processor
    shared: bool = False
    flip: bool = True
    diag: bool = False
    tma: bool = False


def scan_prefill(machine: Machine, shape: ScanShape, dtype: torch.dtype) -> PrefillTiles:
    if dtype == torch.float32:
        return PrefillTiles(32, 32 if shape.key_dim <= 64 else 16, 4, 1)
    if dtype == torch.float16:
        return PrefillTiles(64 if shape.key_dim <= 128 else 32, 32, 4, 2)
    return PrefillTiles(64, 64, 4 if shape.key_dim <= 128 else 8, 2)


class DecodeTiles(NamedTuple):
    value_block: int
    warps: int
    registers: int = 0


def scan_decode(
    machine: Machine, shape: ScanShape, dtype: torch.dtype, single: bool
) -> DecodeTiles:
    return DecodeTiles(64 if shape.key_dim <= 128 and dtype != torch.float32 else 32, 4)
