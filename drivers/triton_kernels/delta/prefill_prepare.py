"""The portable prefill's first pass: all that needs no state, for every chunk at once.

Keys are used as they were given, since rounding a normalised one would turn it. With r_i the
inverse of the length of k_i, d_ij the decay after token j through token i, and d_i the decay from
the chunk's start, token i adds k_i⊗u_i to the state, where

    u = T·x    x_i = v_i - r_i·d_i·k_i·S    T = (I + A)^-1·diag(β·r)
    A_ij = β_i·r_i²·d_ij·k_i·k_j for j < i

A program owns a chunk of one head. With s_i = K^-½ over the length of q_i, it leaves

    updates_ij = d_last,i·T_ij        mixes_ij = s_i·Σ_t d_it·(q_i·k_t)·T_tj

With a decay per channel the updates are T, and the decays go into three copies of the tokens: the
reads d_i·k_i, the writes d_last,i·k_i, and the queries d_i·q_i.
"""

import triton
import triton.language as tl

from ..common.language import NEW, PACKED, START, Args, find_row, inline, steps
from ..common.ring_language import in_base2, load_chunk, tokens_of
from .language import EPSILON, fine_product, last_of, load_decays, load_steps, picked, real
from .prefill_language import (
    MIXES,
    QUERIES,
    READS,
    UPDATES,
    WRITES,
    add_product,
    carries_of,
    part_of,
    pieces,
    store_pieces,
    transposed,
)

MOST_EXPONENT = tl.constexpr(60.0)  # of 2, which leaves float32 room for the keys themselves


@inline
def _products(
    query: tl.tensor, key: tl.tensor, earlier: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of each key, and of each query, with each earlier key."""
    zeros, right = real(tl.zeros([S.chunk, S.chunk], tl.float32), S), pieces(earlier, 2, S)
    overlaps = add_product(pieces(key, 2, S), transposed(right), zeros, S)
    return overlaps, add_product(pieces(query, 2, S), transposed(right), zeros, S)


@inline
def _pairs_by_channel(
    query: tl.tensor, key: tl.tensor, decay: tl.tensor, since: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """d_ij·k_i·k_j and d_ij·q_i·k_j, for j ≤ i."""
    i, j = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    middle = real(since - picked(since, i == S.chunk // 2 - 1)[None, :], S)
    if tl.max(tl.abs(middle)) < MOST_EXPONENT:  # then d_ij is a factor of i's times one of j's
        weight = tl.exp2(middle)
        overlaps, scores = _products(query * weight, key * weight, key * tl.exp2(-middle), S)
    else:
        # In blocks of 2, 4, 8... tokens, each pair straddles the middle of one block. Both decay to
        # that middle, so no exponent is positive.
        overlaps, scores = _products(query, key, key, S)
        for level in steps(0, S.levels):
            late = (i >> level) & 1 == 1
            between = ((i ^ j) >> level == 0) & (late == (j <= i))
            weight = tl.exp2(fine_product(between.to(tl.float32), decay, S))
            found = _products(query * weight, key * weight, key * weight, S)
            straddles = late & ((i ^ j) >> level == 1)
            overlaps = tl.where(straddles, found[0], overlaps)
            scores = tl.where(straddles, found[1], scores)
    return overlaps, scores


@inline
def _inverse(lower: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of I + lower, from those of its diagonal blocks. A series of powers would overflow."""
    i, j = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ 1 == j, -lower, 0.0))
    for level in tl.static_range(1, S.levels):
        # It is block diagonal so far, so each block of this product needs no mask on `lower`.
        joined = fine_product(fine_product(inverse, -lower, S), inverse, S)
        inverse = tl.where((i >> level) ^ 1 == j >> level, joined, inverse)
    return inverse


@triton.jit
def delta_prepare(
    q: Args, k: Args, g: Args, beta: Args, prepared: Args, rows: Args, S: tl.constexpr
) -> None:
    head = (tl.program_id(0) % S.heads).to(tl.int64)
    entry, tile = find_row(rows, tl.program_id(0) // S.heads, 1, S.chunk)
    left = tl.load(entry + NEW) - tile * S.chunk
    start = (tl.load(entry + START) + tile * S.chunk).to(tl.int64)
    packed = (tl.load(entry + PACKED) + tile * S.chunk).to(tl.int64)
    if left <= 0:
        return
    index, own = tl.arange(0, S.chunk), tl.program_id(0).to(tl.int64)
    i, j, live = index[:, None], index[None, :], index < left
    queries = tokens_of(q, start, head // S.group, left, S.keys, S.key_block, S)
    keys = tokens_of(k, start, head // S.group, left, S.keys, S.key_block, S)
    query = load_chunk(queries, 0, 0, S.keys, S.key_block, S)
    key = load_chunk(keys, 0, 0, S.keys, S.key_block, S)
    step = real(load_steps(g, beta, start + index, head, live), S)
    decay = in_base2(load_decays(g, start + index, head, live, tl.arange(0, S.key_block), S))
    since = tl.cumsum(decay.to(tl.float64 if S.wide else tl.float32), 0)
    total, carried = last_of(since, S), tl.exp2(real(since, S))
    query_scale = S.scale / tl.sqrt(tl.sum(real(query, S) * real(query, S), 1) + EPSILON)

    if S.per_channel:
        decayed = part_of(
            prepared.decayed, prepared.tokens, packed, head, left, S.decayed_places, S.key_block, S
        )
        store_pieces(decayed, QUERIES, query * carried, S)
        store_pieces(decayed, READS, key * carried, S)
        store_pieces(decayed, WRITES, key * tl.exp2(real(total[None, :] - since, S)), S)
        overlaps, scores = _pairs_by_channel(real(query, S), real(key, S), decay, since, S)
    else:  # the decays of a head factor out of the system
        overlaps = fine_product(key, tl.trans(key), S)
        scores = fine_product(query, tl.trans(key), S)

    # Lengths from the same sums, and an exact quotient: at β = 2 an error here grows by the token.
    squares = tl.sum(tl.where(i == j, overlaps, 0.0), 1) + EPSILON
    gain = real(step.to(tl.float64) / squares.to(tl.float64), S)
    key_scale = 1 / tl.sqrt(squares)
    inverse = _inverse(tl.where(j < i, overlaps * gain[:, None], 0.0), S)
    updates = inverse * (step * key_scale)[None, :]
    mixes = fine_product(tl.where(j <= i, scores, 0.0), updates, S) * query_scale[:, None]
    if not S.per_channel:
        updates *= tl.exp2(real(total - since, S))[None, :]
        mixes *= tl.exp2(real(tl.where(j <= i, since[:, None] - since[None, :], 0.0), S))
        key_scale *= carried
        query_scale *= carried

    # Stores come last, because the fence before each matrix instruction would wait for them.
    solved = part_of(
        prepared.solved, prepared.tokens, packed, head, left, S.solved_places, S.chunk, S
    )
    store_pieces(solved, UPDATES, updates, S)
    store_pieces(solved, MIXES, mixes, S)
    tl.store(carries_of(prepared, own, S), tl.exp2(real(total, S)))
    scales = prepared.scales + own * (2 * S.chunk) + index
    tl.store(scales, key_scale)
    tl.store(scales + S.chunk, query_scale)
