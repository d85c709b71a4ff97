"""The portable prefill's second pass, in the terms of `prefill_prepare`.

A program owns one (segment of a row, head, slice of the values), walks the segment, and keeps its
state in registers:

    x = v - r·d·k·S        y = s·d·q·S + mixes·x        S ← d_last·S + k^T·(updates·x)
"""

import triton
import triton.language as tl

from ..common.language import NEW, PACKED, PAST, SLOT, SOURCE, START, Args, inline, narrow, steps
from ..common.ring_language import (
    admits_tile,
    conclude,
    load_chunk,
    load_position,
    load_rows,
    load_state,
    store_checkpoint,
    store_chunk,
    tokens_of,
)
from .language import decay_cells, fading, fine_product, real, ring_cells
from .prefill_language import (
    MIXES,
    QUERIES,
    READS,
    UPDATES,
    WRITES,
    add_product,
    carries_of,
    load_pieces,
    part_of,
    pieces,
    transposed,
)
from .prefill_segments import own_segment, summary_size


@inline
def _source_state(
    parts: Args, segment: Args, rows: Args, checks: Args, S: tl.constexpr
) -> tl.tensor:
    """The source's checkpoint, with its ring replayed up to `past`. For a refused row, NaN."""
    entry, head, first = segment.entry, segment.head, segment.first
    source, past = tl.load(entry + SOURCE).to(tl.int64), tl.load(entry + PAST)
    key, value = tl.arange(0, S.key_block), first + tl.arange(0, S.value_block)
    position = load_position(parts, source, head, first, past, S)
    admitted = admits_tile(parts, entry, head, first, rows, checks)
    state = load_state(parts.state, source, head, value, past, S)
    state = tl.where(admitted, state, float("nan"))
    if not S.bare:
        for low in steps(tl.where(admitted, position, past), past, 16):
            at = low + tl.arange(0, 16)
            keys, values, decays = ring_cells(parts, source, head, at, S)
            decays, exists = decay_cells(decays, at < past, key, S)
            keys = load_rows(keys, at < past, key, S.keys)
            values = load_rows(values, at < past, value, S.values)
            carry, left = fading(tl.load(decays, exists, 0.0), S)
            added = fine_product(tl.trans(values), keys.to(tl.float32) * left, S)
            state = (state * carry + added).to(tl.float32)
    return state


@inline
def _summary_tile(segment: Args, S: tl.constexpr) -> tl.tensor:
    value, key = tl.arange(0, S.value_block), tl.arange(0, S.key_block)
    return segment.summary + value[:, None] * S.key_block + key[None, :]


@inline
def _initial(parts: Args, segment: Args, rows: Args, checks: Args, S: tl.constexpr) -> tl.tensor:
    if segment.opens:
        state = _source_state(parts, segment, rows, checks, S)
    elif segment.resumes:
        state = tl.load(_summary_tile(segment, S) - summary_size(S))
    else:  # zeros for B, and rows of the identity for M
        row = segment.first - S.slices * S.value_block + tl.arange(0, S.value_block)
        state = (row[:, None] == tl.arange(0, S.key_block)[None, :]).to(tl.float32)
    return real(state, S)


@triton.jit
def delta_prefill(
    q: Args, k: Args, v: Args, out: Args, parts: Args, prepared: Args, cuts: Args, rows: Args,
    checks: Args, S: tl.constexpr,
) -> None:  # fmt: skip
    segment = own_segment(rows, cuts, 1, S)
    entry, head, first = segment.entry, segment.head, segment.first
    new, slot = tl.load(entry + NEW), tl.load(entry + SLOT).to(tl.int64)
    start, packed = tl.load(entry + START).to(tl.int64), tl.load(entry + PACKED).to(tl.int64)
    if segment.idle | (slot < 0):
        return
    if S.per_channel:
        decayed = part_of(
            prepared.decayed, prepared.tokens, packed, head, new, S.decayed_places, S.key_block, S
        )
    else:
        queries = tokens_of(q, start, head // S.group, new, S.keys, S.key_block, S)
        keys = tokens_of(k, start, head // S.group, new, S.keys, S.key_block, S)
    values = tokens_of(v, start, head, new, S.values, S.value_block, S)
    outs = tokens_of(out, start, head, new, S.values, S.value_block, S)
    solved = part_of(
        prepared.solved, prepared.tokens, packed, head, new, S.solved_places, S.chunk, S
    )
    state = _initial(parts, segment, rows, checks, S)
    # Past the row's end, loads give zeros and stores do nothing.
    value_shift, out_shift = tl.where(segment.maps, new, 0), tl.where(segment.emits, 0, new)

    index = tl.arange(0, S.chunk)
    zeros = real(tl.zeros([S.value_block, S.chunk], tl.float32), S)
    for low in steps(segment.low, segment.low + segment.count, S.chunk, num_stages=S.stages):
        own = (packed // S.chunk + segment.row + low // S.chunk) * S.heads + head  # see `find_row`
        if S.per_channel:
            read = load_pieces(decayed, low, READS, S.key_block, S)
            write = load_pieces(decayed, low, WRITES, S.key_block, S)
            query = load_pieces(decayed, low, QUERIES, S.key_block, S)
        else:
            read = pieces(load_chunk(keys, low, 0, S.keys, S.key_block, S), 1, S)
            write = read
            query = pieces(load_chunk(queries, low, 0, S.keys, S.key_block, S), 1, S)
        value = load_chunk(values, low + value_shift, first, S.values, S.value_block, S)
        updates = transposed(load_pieces(solved, low, UPDATES, S.chunk, S))
        mixes = transposed(load_pieces(solved, low, MIXES, S.chunk, S))
        carry = tl.load(carries_of(prepared, own, S))
        scales = prepared.scales + own * (2 * S.chunk) + index
        key_scale, query_scale = tl.load(scales)[None, :], tl.load(scales + S.chunk)[None, :]

        old = pieces(state, 2, S)
        known = add_product(old, transposed(read), zeros, S) * key_scale
        # Where some channels keep what the others forget, the state can be far larger than y.
        seen = old if S.per_channel else (old[0],)
        y = add_product(seen, transposed(query), zeros, S) * query_scale
        x = pieces(real(tl.trans(value), S) - known, 2, S)
        u = pieces(add_product(x, updates, zeros, S), 2, S)
        state = add_product(u, write, state * carry, S)
        y = narrow(tl.trans(add_product(x, mixes, y, S)), out.base.dtype.element_ty)
        store_chunk(outs, low + out_shift, first, y, S.values, S.value_block, S)

    state = state.to(tl.float32)
    if segment.closes:
        admitted = admits_tile(parts, entry, head, first, rows, checks)
        end = tl.load(entry + PAST) + new
        if admitted:
            store_checkpoint(parts, slot, head, first, state, end, S)
        conclude(parts, entry, slot, head, first, end, 0, admitted, rows, checks, S)
    elif not segment.resumes:
        tl.store(_summary_tile(segment, S), state)
