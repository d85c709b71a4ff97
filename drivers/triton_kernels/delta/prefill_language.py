"""What the two passes of the portable prefill share: their scratch, and their arithmetic.

Where keys repeat, the terms of a chunk cancel, and with β near 2 and no decay the state never
forgets an error. So nothing that feeds the state is rounded to the model's type. A bfloat16 model
keeps such an operand as the sum of two or three bfloat16 pieces, and multiplies them piece by
piece. A float16 model computes in float32, and a float32 model in float64.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.arguments import Tokens
from ..common.language import Args, dot, inline, narrow
from ..common.ring_language import load_chunk, store_chunk, tokens_of
from .language import Shape, fine_product, real

# The operands in a part of the scratch, each as the places of its pieces. A float16 or float32
# model has only the first places.
UPDATES, MIXES = tl.constexpr((0, 2, 4)), tl.constexpr((1, 3))
READS, WRITES, QUERIES = tl.constexpr((0, 3)), tl.constexpr((1, 4)), tl.constexpr((2, 5))


@dataclass(frozen=True)
class PrefillShape(Shape):
    chunk: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Constants(PrefillShape):
    levels: int  # log2(chunk)
    solved_places: int
    decayed_places: int
    descriptors: bool  # tokens move by Hopper's copy engine
    registers: int | None = None


class Prepared(NamedTuple):
    """What the first pass leaves for the second."""

    solved: Any  # [H, tokens, places · chunk]: updates and mixes
    decayed: Any  # [H, tokens, places · keys]: reads, writes and queries, with a decay per channel
    scales: Any  # [chunks, H, 2 · chunk]: what makes k·S and q·S whole
    carries: Any  # [chunks, H, 1 or keys]: d_last
    tokens: Any


@triton.constexpr_function
def _count(places: tuple[int, ...]) -> int:
    return len(places)


@inline
def pieces(x: tl.tensor, count: tl.constexpr, S: tl.constexpr) -> Args:
    """Operands that add up to x, largest first."""
    if S.wide:
        found = (real(x, S),)
    else:
        found = (narrow(x, tl.bfloat16),)
        for _ in tl.static_range(1, count):
            x -= found[len(found) - 1].to(tl.float32)
            found += (narrow(x, tl.bfloat16),)  # type: ignore[assignment]
    return found


@inline
def add_product(a: Args, b: Args, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """total + a·b, without the products of pieces that are smaller than any one piece."""
    if S.wide:
        total += fine_product(a[0], b[0], S)
    else:
        for i in tl.static_range(len(a)):
            for j in tl.static_range(len(b)):
                if i + j < len(a) or i + j < len(b):
                    total = dot(a[i], b[j], total, "ieee")
    return total


@inline
def part_of(
    base: tl.tensor, tokens: tl.tensor, start: tl.tensor, head: tl.tensor, count: tl.tensor,
    places: tl.constexpr, block: tl.constexpr, S: tl.constexpr,
) -> Args:  # fmt: skip
    """One head of `count` tokens of `solved` or `decayed`."""
    width: tl.constexpr = places * block
    part = Tokens(base, tl.full([], width, tl.int64), tokens * width)
    return tokens_of(part, start, head, count, width, block, S)


@inline
def store_pieces(part: Args, places: tl.constexpr, x: tl.tensor, S: tl.constexpr) -> None:
    found = pieces(x, _count(places), S)
    for i in tl.static_range(len(found)):
        store_chunk(part, 0, places[i] * x.shape[1], found[i], x.shape[1], x.shape[1], S)


@inline
def load_pieces(
    part: Args, low: tl.tensor, places: tl.constexpr, block: tl.constexpr, S: tl.constexpr
) -> Args:
    found = ()
    for i in tl.static_range(1 if S.wide else _count(places)):
        piece = load_chunk(part, low, places[i] * block, block, block, S)
        found += (piece,)  # type: ignore[assignment]
    return found


@inline
def transposed(operand: Args) -> Args:
    return [tl.trans(piece) for piece in operand]


@inline
def carries_of(prepared: Args, own: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where one chunk of one head keeps d_last."""
    if S.per_channel:
        own = own * S.key_block + tl.arange(0, S.key_block)
    return prepared.carries + own
