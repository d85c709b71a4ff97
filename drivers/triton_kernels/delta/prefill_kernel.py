"""Prefill in two passes: all that needs no state is done first, for every chunk at once.

With q and k normalised, d_ij the decay after token j through token i, and d_i the decay from the
chunk's start, token i adds k_i⊗u_i to the state, where

    u = T·x    x_i = v_i - d_i·k_i·S    T = (I + A)^-1·diag(β)    A_ij = β_i·d_ij·k_i·k_j, j < i

`delta_prepare` owns a chunk of one head. It solves for T, and leaves what each x_j adds to the
outputs and to the state, so that u, whose terms cancel where keys repeat, is never rounded:

    mixes_ij = K^-½·Σ_t d_it·(q_i·k_t)·T_tj        writes_j = Σ_t T_tj·d_last,t·k_t

`delta_prefill` owns one (row, head, slice of the values), walks the row, and keeps its state in
registers from the slot to the slot:

    y = K^-½·d·q·S + mixes·x        S ← d_last·S + writes^T·x
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..common.language import (
    NEW,
    PACKED,
    PAST,
    SLOT,
    SOURCE,
    START,
    Args,
    dot,
    entry_of,
    find_row,
    inline,
    narrow,
    steps,
)
from ..common.ring_language import (
    admits_tile,
    conclude,
    in_base2,
    load_chunk,
    load_position,
    load_rows,
    load_state,
    operand,
    owner,
    product,
    store_checkpoint,
    store_chunk,
    tokens_of,
)
from .language import (
    Shape,
    decay_cells,
    faded,
    fading,
    inverse_length,
    last_of,
    load_decays,
    load_steps,
    precise,
    ring_cells,
    summed,
)

# The parts of `scratch`. The first four are [H, tokens, width], and the others [chunks, H, width].
# With a decay per head, d·q and d·k are not stored, only the scales that make them of q and k.
MIXES, WRITES, QUERIES, KEYS, SCALES, CARRIES, TOKENS = map(tl.constexpr, range(7))


@dataclass(frozen=True)
class Constants(Shape):
    chunk: int
    levels: int  # log2(chunk)
    warps: int
    stages: int
    descriptors: bool  # tokens move by Hopper's copy engine
    registers: int | None = None


@inline
def _unit(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """An operand whose entries are near 1 at most: float16 holds it better than bfloat16."""
    return x.to(tl.float32 if S.wide else tl.float16)


@inline
def _times(a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    zeros = tl.zeros([a.shape[0], b.shape[1]], tl.float32)
    split: tl.constexpr = S.precision == "tf32" and S.key_block <= 128  # or its halves would spill
    return dot(_unit(a, S), _unit(b, S), zeros, "tf32x3" if split else "ieee")


@inline
def _scratch(
    scratch: Args, part: tl.constexpr, start: tl.tensor, head: tl.tensor, count: tl.tensor,
    width: tl.constexpr, S: tl.constexpr,
) -> Args:  # fmt: skip
    view = scratch[part], tl.full([], width, tl.int64), scratch[TOKENS] * width
    return tokens_of(view, start, head, count, width, width, S)


@inline
def _leave(
    scratch: Args, part: tl.constexpr, start: tl.tensor, head: tl.tensor, count: tl.tensor,
    x: tl.tensor, width: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    tokens = _scratch(scratch, part, start, head, count, width, S)
    store_chunk(tokens, 0, 0, operand(x, S), width, width, S)


@inline
def _carries(scratch: Args, own: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where one chunk of one head keeps d_last."""
    return scratch[CARRIES] + (
        own * S.key_block + tl.arange(0, S.key_block) if S.per_channel else own
    )


@inline
def _pairs_by_channel(
    q: tl.tensor, k: tl.tensor, decay: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """d_ij·q_i·k_j for j ≤ i, and d_ij·k_i·k_j for j < i.

    In blocks of 2, 4, 8... tokens, each pair straddles the middle of one block. Both decay to that
    middle, so no exponent is positive.
    """
    i, j = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    scores = tl.where(i == j, _times(q, tl.trans(k), S), 0.0)
    overlaps = tl.zeros([S.chunk, S.chunk], tl.float32)
    for level in steps(0, S.levels):
        late = (i >> level) & 1 == 1
        between = ((i ^ j) >> level == 0) & (late == (j <= i))
        weight = _unit(tl.exp2(_times(between, decay, S)), S)
        keys, straddles = k * weight, late & ((i ^ j) >> level == 1)
        scores = tl.where(straddles, _times(q * weight, tl.trans(keys), S), scores)
        overlaps = tl.where(straddles, _times(keys, tl.trans(keys), S), overlaps)
    return scores, overlaps


@inline
def _inverse(lower: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of I + lower, from those of its diagonal blocks. A series of powers would overflow."""
    i, j = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ 1 == j, -lower, 0.0))
    negated = _unit(-lower, S)
    for level in tl.static_range(1, S.levels):
        # It is block diagonal so far, so each block of this product needs no mask on `lower`.
        joined = _times(_times(inverse, negated, S), inverse, S)
        inverse = tl.where((i >> level) ^ 1 == j >> level, joined, inverse)
    return inverse


@triton.jit
def delta_prepare(
    q: Args, k: Args, g: Args, beta: Args, scratch: Args, rows: Args, S: tl.constexpr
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
    step = load_steps(g, beta, start + index, head, live)
    decay = in_base2(load_decays(g, start + index, head, live, tl.arange(0, S.key_block), S))
    query_scale, key_scale = inverse_length(query), inverse_length(key)
    query = _unit(query.to(tl.float32) * query_scale[:, None], S)
    key = _unit(key.to(tl.float32) * key_scale[:, None], S)

    if S.per_channel:
        carried = tl.exp2(_times(j <= i, decay, S))
        _leave(scratch, QUERIES, packed, head, left, query * carried * S.scale, S.key_block, S)
        _leave(scratch, KEYS, packed, head, left, key * carried, S.key_block, S)
        total = tl.sum(decay, 0)
        scores, overlaps = _pairs_by_channel(query, key, decay, S)
        key *= _unit(tl.exp2(_times(j > i, decay, S)), S)
    else:
        since = summed(decay, S)
        total = last_of(since, S)
        between = faded(tl.where(j <= i, since[:, None] - since, float("-inf")))
        scores = _times(query, tl.trans(key), S) * between
        overlaps = tl.where(j < i, _times(key, tl.trans(key), S) * between, 0.0)

    inverse = _inverse(overlaps * step[:, None], S)
    mix = _times(scores, inverse, S) * (step * S.scale)[None, :]
    if not S.per_channel:
        inverse *= faded(total - since)[:, None]
    write = _times(tl.trans(inverse), key, S) * step[:, None]

    # Stores come last, because the fence before each matrix instruction would wait for them.
    _leave(scratch, MIXES, packed, head, left, mix, S.chunk, S)
    _leave(scratch, WRITES, packed, head, left, write, S.key_block, S)
    tl.store(_carries(scratch, own, S), faded(total))
    if not S.per_channel:
        scales = scratch[SCALES] + own * (2 * S.chunk) + index
        tl.store(scales, faded(since) * query_scale * S.scale)
        tl.store(scales + S.chunk, faded(since) * key_scale)


@inline
def _initial(
    parts: Args, entry: tl.tensor, head: tl.tensor, first: tl.tensor, rows: Args, checks: Args,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The source's checkpoint, with its ring replayed up to `past`. For a refused row, NaN."""
    source, past = tl.load(entry + SOURCE).to(tl.int64), tl.load(entry + PAST)
    key, value = tl.arange(0, S.key_block), first + tl.arange(0, S.value_block)
    position = load_position(parts, source, head, first, past, S)
    admitted = admits_tile(parts, entry, head, first, rows, checks)
    state = tl.where(admitted, load_state(parts[0], source, head, value, past, S), float("nan"))
    if not S.bare:
        for low in steps(tl.where(admitted, position, past), past, 16):
            at = low + tl.arange(0, 16)
            keys, values, decays = ring_cells(parts, source, head, at, S)
            decays, exists = decay_cells(decays, at < past, key, S)
            keys = load_rows(keys, at < past, key, S.keys)
            values = load_rows(values, at < past, value, S.values)
            carry, left = fading(tl.load(decays, exists, 0.0), S)
            state = precise(tl.trans(values), keys.to(tl.float32) * left, state * carry, S)
    return state


@triton.jit
def delta_prefill(
    q: Args, k: Args, v: Args, out: Args, parts: Args, scratch: Args, rows: Args, checks: Args,
    S: tl.constexpr,
) -> None:  # fmt: skip
    row, head, first = owner(S)
    entry = entry_of(rows, row)
    new, slot = tl.load(entry + NEW), tl.load(entry + SLOT).to(tl.int64)
    start, packed = tl.load(entry + START).to(tl.int64), tl.load(entry + PACKED).to(tl.int64)
    if slot < 0:
        return
    if S.per_channel:
        queries = _scratch(scratch, QUERIES, packed, head, new, S.key_block, S)
        keys = _scratch(scratch, KEYS, packed, head, new, S.key_block, S)
    else:
        queries = tokens_of(q, start, head // S.group, new, S.keys, S.key_block, S)
        keys = tokens_of(k, start, head // S.group, new, S.keys, S.key_block, S)
    values = tokens_of(v, start, head, new, S.values, S.value_block, S)
    outs = tokens_of(out, start, head, new, S.values, S.value_block, S)
    mixes = _scratch(scratch, MIXES, packed, head, new, S.chunk, S)
    writes = _scratch(scratch, WRITES, packed, head, new, S.key_block, S)
    state = _initial(parts, entry, head, first, rows, checks, S)

    index, zeros = tl.arange(0, S.chunk), tl.zeros([S.value_block, S.chunk], tl.float32)
    for low in steps(0, new, S.chunk, num_stages=S.stages):
        own = (packed // S.chunk + row + low // S.chunk) * S.heads + head  # as in `find_row`
        key = load_chunk(keys, low, 0, S.keys, S.key_block, S)
        query = load_chunk(queries, low, 0, S.keys, S.key_block, S)
        value = load_chunk(values, low, first, S.values, S.value_block, S)
        write = load_chunk(writes, low, 0, S.key_block, S.key_block, S)
        mix = load_chunk(mixes, low, 0, S.chunk, S.chunk, S)
        carry = tl.load(_carries(scratch, own, S))
        if not S.per_channel:
            scales = scratch[SCALES] + own * (2 * S.chunk) + index
            query_scale, key_scale = tl.load(scales), tl.load(scales + S.chunk)
        known = product(state, tl.trans(key), zeros, S)
        y = product(state, tl.trans(query), zeros, S)
        if not S.per_channel:
            known *= key_scale[None, :]
            y *= query_scale[None, :]
        x = tl.trans(value).to(tl.float32) - known
        state = product(x, write, state * carry, S)
        y = tl.trans(product(x, tl.trans(mix), y, S))
        store_chunk(
            outs, low, first, narrow(y, out[0].dtype.element_ty), S.values, S.value_block, S
        )
    admitted = admits_tile(parts, entry, head, first, rows, checks)
    end = tl.load(entry + PAST) + new
    if admitted:
        store_checkpoint(parts, slot, head, first, state, end, S)
    conclude(parts, entry, slot, head, first, end, 0, admitted, rows, checks, S)
