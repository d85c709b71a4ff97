"""The shared memory through which a program's warpgroups work together.

It is all but full: the queries and two blocks of keys take 216 KiB. Each is kept as the two halves
of the 512 channels that are also values, and a tail of 64 where keys have 576.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.hopper import TILE, barriers, plain
from ...common.language import Args
from ..attention_kernel import Constants as PortableConstants

HEADS = KEYS = gl.constexpr(64)  # of a program, and of a block
HALF, TAIL = gl.constexpr(256), gl.constexpr(64)  # channels
STAGES = gl.constexpr(2)


@dataclass(frozen=True)
class Constants(PortableConstants):
    has_tail: bool = False
    record_bytes: int = 0


class Vectors(NamedTuple):
    halves: Any
    tails: Any


class Buffers(NamedTuple):
    queries: Any
    keys: Any  # a ring of blocks, as are the next three
    masks: Any  # 0 for a key that is read, and otherwise -inf
    filled: Any  # barriers: the block is loaded
    freed: Any  # both halves of its values are used
    weights: Any  # of the latest block
    factors: Any  # by head: what scales the results before that block is added, or at the end
    weighed: Any  # a barrier: those two are stored


@gluon.jit
def _vectors(count: gl.constexpr) -> Args:
    return Vectors(
        gl.allocate_shared_memory(gl.bfloat16, [2 * count, KEYS, HALF], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [count, KEYS, TAIL], TILE),
    )


@gluon.jit
def allocate() -> Args:
    return Buffers(
        queries=_vectors(1),
        keys=_vectors(STAGES),
        weights=gl.allocate_shared_memory(gl.bfloat16, [HEADS, KEYS], TILE),
        masks=gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], plain(1)),
        factors=gl.allocate_shared_memory(gl.float32, [HEADS], plain(1)),
        filled=barriers(STAGES, 1),
        freed=barriers(STAGES, 2),
        weighed=barriers(1, 1),
    )


@gluon.constexpr_function
def by_vector(elements: int, lanes: int) -> Any:
    """For [vectors, channels], where so many lanes share a vector, with so many elements each."""
    return gl.BlockedLayout([1, elements], [32 // lanes, lanes], [4, 1], [1, 0])
