"""Sparse attention's tile sizes, by architecture and shape, and how far its entries are split."""

from functools import lru_cache
from typing import NamedTuple

from ...machine import KIB, Machine
from ..common.program import cdiv, padded


class Shape(NamedTuple):
    group: int  # query heads to a key head
    key_dim: int  # padded, as the next is
    value_dim: int
    shared_kv: bool
    quantised: bool
    itemsize: int  # of the activations
    lookups: int  # loads on which a key's address depends: its page's number, and its index


class Tiles(NamedTuple):
    pairs: int  # heads
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # ptxas would else stop far lower, and spill


# Heads, keys, warps, and blocks of keys that are loaded ahead. The first that fits is taken.
LARGE = [(64, 64, 4, 2), (64, 64, 8, 1), (32, 64, 8, 1), (32, 32, 8, 1)]
SMALL = [(32, 32, 4, 1), (16, 32, 4, 0), (16, 16, 8, 0)]
ACCUMULATOR_REGISTERS = 128
SMALL_RESULT = 8192  # values; with more, a program has a processor to itself
LOADED_BY_A_THREAD = 160  # elements of a block; beyond that their addresses spill
MOST_UNROLLED = 1024  # a thread's multiplications for a block's scores, which take long to compile

MOST_WAVES = 3  # of programs over the device, where entries are split
MOST_SPLITS = 32
START_COST, JOIN_COST = 3, 2  # in the time of one block of keys
JOINED_AT_THAT_COST = 16  # splits


def tiles_for(machine: Machine, shape: Shape) -> Tiles | None:
    has_matrix_unit = shape.itemsize < 4
    loaded = shape.key_dim + shape.value_dim * (not shape.shared_kv)
    for entry in LARGE + SMALL if has_matrix_unit and shape.group > 16 else SMALL:
        pairs, keys, warps, ahead = entry
        pairs = min(pairs, padded(shape.group))
        if machine.nvidia:
            stages, threads = 1 + ahead * (1 + shape.lookups), warps * 32
            buffers = max(1, ahead + (pairs >= 64))  # from 64 heads, products run asynchronously
        else:  # a wavefront is two warps wide, and loads are staged in registers
            warps, threads = 4, 256
            stages = buffers = min(1 + ahead, 2)
        block, other = buffers * loaded * shape.itemsize, 2 * KIB
        if shape.quantised:  # records are loaded ahead, and one block is widened and laid out anew
            block, other = ahead * loaded * 5 // 4 + loaded * shape.itemsize, 20 * KIB
        held = pairs * (shape.key_dim + keys) * shape.itemsize + keys * block + other
        unrolled = 0 if has_matrix_unit else pairs * keys * shape.key_dim // threads
        if (
            held <= machine.shared
            and pairs * shape.value_dim <= ACCUMULATOR_REGISTERS * threads
            and (keys * loaded <= LOADED_BY_A_THREAD * threads or entry in SMALL)
            and (unrolled <= MOST_UNROLLED or entry == SMALL[-1])
        ):
            large = pairs * shape.value_dim > SMALL_RESULT or not has_matrix_unit
            return Tiles(pairs, keys, warps, stages, 255 if large else None)
    return None


@lru_cache(1024)
def splits_for(programs: int, blocks: int, at_once: int) -> int:
    """Into how many splits to cut each of so many programs, of which `at_once` run at a time."""

    def duration(splits: int) -> int:
        waves = cdiv(programs * splits, at_once)
        joining = JOIN_COST * cdiv(splits, JOINED_AT_THAT_COST) if splits > 1 else 0
        return waves * (cdiv(blocks, splits) + START_COST) + joining

    most = min(MOST_SPLITS, blocks, MOST_WAVES * at_once // max(programs, 1))
    return min(range(1, max(most, 1) + 1), key=duration)
