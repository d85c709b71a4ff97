"""Tile sizes, by architecture and shape. Nothing is tuned at run time."""

from typing import NamedTuple

import torch

from hal import GatedDelta
from hal.plugins import ScanShape

from ...machine import Machine
from .program import padded


class AttentionShape(NamedTuple):
    key_dim: int  # padded, as the next is
    value_dim: int
    latent: bool  # the values are a part of the keys
    paged: bool
    itemsize: int
    aligned: bool  # every key and value starts on a multiple of 16 bytes


class AttentionTiles(NamedTuple):
    pairs: int  # of (token, query head)
    keys: int
    warps: int
    stages: int
    resident: int  # the most programs to a processor, where they share the keys
    descriptors: bool
    chained: bool


# Pairs, keys, warps, and blocks of keys that are loaded ahead. The first that fits is taken.
ATTENTION_PREFILL = [(128, 64, 8, 2), (128, 64, 8, 1), (64, 64, 4, 1), (64, 32, 8, 1)]
ATTENTION_DECODE = [(64, 64, 4, 2), (32, 64, 8, 2), (32, 32, 8, 2), (32, 32, 8, 1)]
ATTENTION_SMALL = [(32, 32, 4, 1), (16, 32, 4, 0), (16, 16, 4, 0)]  # float32 has no matrix unit
ACCUMULATOR_REGISTERS = 128
LOADED_BY_A_THREAD = 160  # elements of a block; beyond that their addresses spill


def attention_prefill(machine: Machine, shape: AttentionShape) -> AttentionTiles | None:
    if _takes_long_blocks(machine, shape):
        return AttentionTiles(128, 128, 8, 3, 1, descriptors=False, chained=True)
    return _attention(machine, shape, ATTENTION_PREFILL, None)


def attention_decode(machine: Machine, shape: AttentionShape, pairs: int) -> AttentionTiles | None:
    """`pairs` is the most that a row has for one key head."""
    if _takes_long_blocks(machine, shape) and pairs <= 16:
        return AttentionTiles(16, 128, 4, 3, 2, descriptors=False, chained=True)
    return _attention(machine, shape, ATTENTION_DECODE, pairs)


def combine_warps(value_dim: int) -> int:
    """No more than the columns fill: others would split the pieces, and then have to add up."""
    return min(4, max(1, value_dim // 128))


def _takes_long_blocks(machine: Machine, shape: AttentionShape) -> bool:
    """Blocks of 128 keys win here, and were measured nowhere else."""
    commonest = AttentionShape(128, 128, latent=False, paged=True, itemsize=2, aligned=True)
    return machine.architecture == "sm_90" and shape == commonest


def _attention(
    machine: Machine,
    shape: AttentionShape,
    table: list[tuple[int, int, int, int]],
    most: int | None,
) -> AttentionTiles | None:
    loaded = shape.key_dim + shape.value_dim * (not shape.latent)
    for entry in (table if shape.itemsize < 4 else []) + ATTENTION_SMALL:
        pairs, keys, warps, ahead = entry
        pairs = min(pairs, padded(most or pairs))
        if machine.nvidia:  # a page's number is loaded as far ahead of its keys as those are
            stages, threads = 1 + ahead * (1 + shape.paged), warps * 32
            buffers = max(1, ahead + (pairs >= 64))  # from 64 pairs, products run asynchronously
        else:  # a wavefront is two warps wide, and loads are staged in registers
            warps, threads = 4, 256
            stages = buffers = min(1 + ahead, 2)
        held = (pairs * (shape.key_dim + keys) + buffers * keys * loaded) * shape.itemsize + 2048
        if (
            held <= machine.shared
            and pairs * shape.value_dim <= ACCUMULATOR_REGISTERS * threads
            and (keys * loaded <= LOADED_BY_A_THREAD * threads or entry in ATTENTION_SMALL)
        ):
            copied = machine.architecture == "sm_90" and shape.itemsize < 4 and shape.aligned
            copied = copied and not shape.paged and max(shape.key_dim, shape.value_dim) <= 256
            resident = min(machine.shared // held, 4)
            chained = machine.architecture == "sm_90"
            return AttentionTiles(pairs, keys, warps, stages, resident, copied, chained)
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
    registers: int | None = None


def scan_decode(
    machine: Machine, shape: ScanShape, dtype: torch.dtype, ring: int, single: bool
) -> DecodeTiles:
    """Many small programs keep memory busiest. A key-major state needs 32 values to fill a line."""
    capped = dtype == torch.bfloat16 and ring == 16  # a few more registers would cost a program
    if not _has_matrix_unit(machine, dtype):
        found = DecodeTiles(64, 16, 4 if shape.key_dim <= 128 else 8)
    elif shape.key_dim > 128:
        found = DecodeTiles(64, 16, 2)
    elif shape.key_major and single:
        found = DecodeTiles(32, 32, 4, 96 if capped else None)
    elif shape.key_major or shape.key_dim <= 64:
        found = DecodeTiles(128, 32, 2)
    elif single:
        found = DecodeTiles(64, 16, 2, 128 if capped else None)
    else:
        found = DecodeTiles(64, 16, 1)
    return found._replace(warps=max(found.warps, ring // 16))  # the window lies in registers


def delta_prefill(machine: Machine, spec: GatedDelta, dtype: torch.dtype) -> PrefillTiles:
    keys = spec.key_dim
    if not _has_matrix_unit(machine, dtype):
        return PrefillTiles(32, 16, 4, 1)
    if dtype == torch.float16:
        return PrefillTiles(64 if keys <= 128 else 32, 16, 4, 2)
    stages = 3 if machine.nvidia else 2
    if keys > 128:
        return PrefillTiles(64, 16, 4, stages)
    copied = machine.architecture == "sm_90" and keys % 8 == 0 and spec.value_dim % 8 == 0
    return PrefillTiles(64, 32, 4, stages, copied)


class PrepareTiles(NamedTuple):
    warps: int
    registers: int | None = None  # a thread's most, so that more programs fit a processor


def delta_prepare(spec: GatedDelta, dtype: torch.dtype) -> PrepareTiles:
    """Chained products give each warp 16 tokens, so more warps would only repeat the work."""
    if dtype != torch.bfloat16 or spec.key_dim > 128:
        return PrepareTiles(4)
    return PrepareTiles(2, None if spec.per_channel else 168)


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
