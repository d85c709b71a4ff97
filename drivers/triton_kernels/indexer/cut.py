"""Device functions that search a program's scores, in registers, for the cut that enough reach.

Scores are compared and counted as floats, for which a GPU has twice the units that it has for
integers. The search itself runs on ranks, so that it can halve a range exactly.
"""

import triton.language as tl

from ..common.language import Args, inline

GUESSES = tl.constexpr(16)
MAGNITUDE, INFINITY = tl.constexpr(0x7FFFFFFF), tl.constexpr(float("inf"))
TOP_RANK = tl.constexpr(0x7F800000)  # infinity's
NAN_RANK, NO_RANK = tl.constexpr(0x7F800001), tl.constexpr(-0x7FFFFFFF)


@inline
def rank_of(scores: tl.tensor) -> tl.tensor:
    """Integers in the spec's order, in which -0.0 is 0.0, and NaN is above infinity."""
    bits = scores.to(tl.int32, bitcast=True)
    size = bits & MAGNITUDE
    return tl.where(size >= NAN_RANK, NAN_RANK, tl.where(bits < 0, -size, size))


@inline
def score_of(rank: tl.tensor) -> tl.tensor:
    size = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@inline
def searchable(scores: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The search takes NaN for infinity. That leaves NaN, which reaches no cut, for padding."""
    return tl.where(live, tl.where(scores < INFINITY, scores, INFINITY), float("nan"))


@inline
def _logarithm(count: tl.tensor) -> tl.tensor:
    """A float's bits are a rough one."""
    return tl.maximum(count.to(tl.float32), 0.5).to(tl.int32, bitcast=True)


@inline
def _distance(count: tl.tensor, aim: tl.tensor) -> tl.tensor:
    """Of its logarithm from that one. It is never 0."""
    return (tl.abs(_logarithm(count) - aim) + 1).to(tl.float32)


@inline
def _reaching(blocks: Args, count: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """How many do, by row. The assembler would flatten branches that were not nested."""
    found = tl.sum(tl.where(blocks[0] >= cut, 1.0, 0.0), 1)
    if len(blocks) > 1:  # noqa: SIM102 (only this is known when compiling)
        if blocks[0].numel < count:
            found += _reaching(blocks[1:], count - blocks[0].numel, cut)
    return found


@inline
def _range(
    blocks: Args, count: tl.tensor, bottom: tl.tensor, top: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The least range of ranks that has all scores from `bottom` to `top`. There must be some."""
    least = tl.full([blocks[0].shape[0]], INFINITY, tl.float32)
    most = -least
    for i in tl.static_range(len(blocks)):
        if i * blocks[0].numel < count:
            least = tl.minimum(least, tl.min(tl.where(blocks[i] >= bottom, blocks[i], INFINITY), 1))
            most = tl.maximum(most, tl.max(tl.where(blocks[i] <= top, blocks[i], -INFINITY), 1))
    return tl.min(rank_of(least), 0), tl.max(rank_of(most), 0) + 1


@inline
def find_cut(blocks: Args, count: tl.tensor, wanted: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """A rank that at least `wanted` of the `count` reach. Either at most `spare` more reach it, or
    fewer than `wanted` pass it. `blocks` are `searchable`, of two axes, and filled in their order.

    High scores thin out about exponentially, so the first steps are regula falsi on the logarithm
    of how many reach each end. The end that stays has its weight cut, as in the Pegasus method, or
    it would hold the other back. Later steps halve the range, which bounds their number.
    """
    low, high = _range(blocks, count, -INFINITY, INFINITY)
    step, at_low, at_high = tl.zeros([], tl.int32), tl.cast(count, tl.int32), tl.zeros([], tl.int32)
    aim = _logarithm(wanted + spare // 2)
    over, under = _distance(at_low, aim), _distance(at_high, aim)
    while low + 1 < high:
        guess = rank_of(score_of(low) + (score_of(high) - score_of(low)) * (over / (over + under)))
        halfway = (low >> 1) + (high >> 1) + (low & high & 1)
        middle = tl.where((step < GUESSES) & (low < guess) & (guess < high), guess, halfway)
        reached = tl.sum(_reaching(blocks, count, score_of(middle)).to(tl.int32), 0)
        enough, miss = reached >= wanted, _distance(reached, aim)
        low, high = tl.where(enough, middle, low), tl.where(reached > wanted + spare, high, middle)
        if ((reached == at_low) | (reached == at_high)) & (low < high):  # as among ties
            low, high = _range(blocks, count, score_of(low), score_of(high - 1))
        at_low, at_high = tl.where(enough, reached, at_low), tl.where(enough, at_high, reached)
        rest = over * under / (tl.where(enough, over, under) + miss)
        over, under = tl.where(enough, miss, rest), tl.where(enough, rest, miss)
        step += 1
    return low
