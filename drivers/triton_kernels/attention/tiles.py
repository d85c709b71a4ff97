"""Attention's tile sizes, by architecture and shape."""

from typing import NamedTuple

from ...machine import Machine
from ..common.program import padded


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
