"""The indexer's tile sizes, by architecture and shape."""

from typing import NamedTuple

from ...machine import Machine
from ..common.program import cdiv, padded

MOST_PAIRS = 256  # of a token and a head, in one product
MOST_TOKENS = 16  # of a tile, for each of its products; the scores of more spill
MOST_TOP_K = 8192  # twice as many candidates lie in registers
THREE_PROGRAMS = 168  # registers, so that one multiplies while the others add up


class ScoreTiles(NamedTuple):
    entries: int
    tokens: int
    products: int
    run: int
    warps: int
    stages: int
    registers: int = 0  # of a thread, at most; 0 leaves them to the compiler


class BestTiles(NamedTuple):
    few: int
    room: int
    sample: int
    marked: int
    listed: int
    dense: int
    threads: int
    warps: int
    registers: int


# Entries, the most pairs of a product, products, and blocks of keys that are loaded ahead. The
# first that fits is taken.
SCORES = [(64, 128, 2, 2), (64, 128, 1, 2), (64, 64, 1, 1)]
SCORES_SMALL = [(32, 32, 1, 1), (16, 16, 1, 0)]  # float32 has no matrix unit


def scores(
    machine: Machine, head_block: int, channel_block: int, itemsize: int, most_tokens: int
) -> ScoreTiles | None:
    """`itemsize` is that of the products' operands, and `most_tokens` bounds a row's."""
    for entries, pairs, products, ahead in (SCORES if itemsize < 4 else []) + SCORES_SMALL:
        pairs = max(min(pairs, padded(min(most_tokens, MOST_TOKENS) * head_block)), head_block)
        tokens = pairs // head_block
        products = min(products, cdiv(most_tokens, tokens), head_block)
        if machine.nvidia:  # a page's number is loaded as far ahead of its keys as those are
            stages, buffers = 1 + 2 * ahead, 1 + ahead
        else:  # loads are staged in registers
            stages = buffers = min(1 + ahead, 2)
        held = (products * pairs + buffers * entries) * channel_block * itemsize + 8192
        if pairs <= MOST_PAIRS and held <= machine.shared // (2 if products > 1 else 1):
            registers = THREE_PROGRAMS if products > 1 and machine.architecture == "sm_90" else 0
            run = min(2, head_block // products)
            return ScoreTiles(entries, tokens * products, products, run, 4, stages, registers)
    return None


def _best(machine: Machine, room: int, threads: int, few: int, sample: int) -> BestTiles:
    warps, registers = threads // (32 if machine.nvidia else 64), min(128, 2**16 // threads)
    return BestTiles(few, room, sample, 4, 4, threads // 2, threads, warps, registers)


def best(machine: Machine, top_k: int, few_tokens: bool) -> BestTiles:
    """Where tokens are too few to fill the device, each gets more threads."""
    room = 2 * padded(top_k, 128)
    threads = min(max(room // (8 if few_tokens else 16), 256), 1024)
    few = min(4 * room, 64 * threads, 2**15)  # in half of the registers
    return _best(machine, room, threads, few, sample=min(room, 4096))


def best_of_few(machine: Machine, top_k: int) -> BestTiles:
    """For many tokens, each with few scores. With half the threads, more programs are resident, and
    fill one another's waits."""
    wide = best(machine, top_k, few_tokens=False)
    threads = wide.threads // 2
    few = cdiv(3 * wide.room, 8 * threads) * 8 * threads  # in whole bytes of marks
    return _best(machine, wide.room, threads, few, sample=0)
