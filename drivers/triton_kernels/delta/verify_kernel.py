"""The delta rule's verify, and the decode of rows that share a step with it.

A program keeps a column of values for each new k and q, in the order k₀, q₀, k₁, q₁, ... All read
the checkpoint in one pass over its keys, and then the ring. Last the new tokens write in turn, each
correcting the columns after its own. So nothing in a draft, not even a NaN, reaches a token before
it.

With a decay per channel, q·k is no longer one product and a scale. `delta_probe` then runs first.
"""

import triton
import triton.language as tl

from ..common.language import (
    NEW,
    PACKED,
    Args,
    at_token,
    dot,
    entry_of,
    inline,
    load_entry,
    narrow,
    steps,
    when,
)
from ..common.ring_language import (
    conclude,
    in_base2,
    inside,
    load_columns,
    load_position,
    load_rows,
    load_tile_span,
    owner,
    summed,
)
from ..common.span_language import admits_row
from .language import EPSILON, halves, load_steps, picked, precise, real, ring_cells
from .window import (
    fold,
    folds_now,
    gained,
    load_block,
    load_remainder,
    store_keys,
    store_writes,
    window,
    window_decays,
)


@inline
def _read(x: tl.tensor, probes: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """total + x·probes. A bfloat16 model takes 16 bits of an operand that has more."""
    if S.wide:
        total = precise(x, probes, total, S)
    else:
        x_high, x_low = halves(x.to(tl.float32))
        high, low = halves(probes.to(tl.float32))
        if x.dtype == tl.bfloat16:
            x_high = x
        if probes.dtype == tl.bfloat16:
            high = probes
        else:
            total = dot(x_high, low, total, "ieee")
        if x.dtype != tl.bfloat16:
            total = dot(x_low, high, total, "ieee")
        total = dot(x_high, high, total, "ieee")
    return total


@inline
def _probes(
    scratch: tl.tensor, entry: tl.tensor, age: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each new k and q: itself decayed from the checkpoint, then its pairs with the window."""
    token = (tl.load(entry + PACKED) + age).to(tl.int64)
    of_keys = scratch + (token * S.heads + head) * (2 * (S.key_block + S.ring))
    return of_keys, of_keys + (S.key_block + S.ring)


@triton.jit
def delta_probe(
    q: Args, k: Args, g: Args, parts: Args, scratch: tl.tensor, rows: Args, S: tl.constexpr
) -> None:
    """With a decay per channel, all that needs no values. A program owns one (row, head)."""
    entry = entry_of(rows, tl.program_id(0) // S.heads)
    head = (tl.program_id(0) % S.heads).to(tl.int64)
    row = load_entry(entry)
    new, past, _, start, _, source = row
    at, age, token = window(row, S)
    if new == 0:
        return
    fresh = age >= 0
    old = ~fresh & (at >= load_position(parts, source, head, 0, past, S))
    queries_at = at_token(q, token, head // S.group)
    keys_at = at_token(k, token, head // S.group)
    old_keys, _, old_decays = ring_cells(parts, source, head, at, S)
    window_at = keys_at if S.bare else tl.where(fresh, keys_at, old_keys)
    of_keys, of_queries = _probes(scratch, entry, age, head, S)
    block: tl.constexpr = min(S.block, S.key_block)
    zeros = real(tl.zeros([S.ring, S.ring], tl.float32), S)
    overlaps, scores = zeros, zeros
    for low in steps(0, S.key_block, block):
        key = low + tl.arange(0, block)
        keys = load_rows(window_at, fresh | old, key, S.keys).to(tl.float32)
        queries = load_rows(queries_at, fresh, key, S.keys).to(tl.float32)
        since = summed(in_base2(window_decays(g, token, head, fresh, old_decays, old, key, S)), S)
        tl.store(of_keys[:, None] + key, keys * tl.exp2(since), fresh[:, None])
        tl.store(of_queries[:, None] + key, queries * tl.exp2(since), fresh[:, None])
        for turn in steps(0, new):
            own, its = age[:, None] == turn, start + turn
            own_key = tl.load(
                at_token(k, its, head // S.group) + key,
                key < S.keys,
                0.0,
            )
            query = tl.load(
                at_token(q, its, head // S.group) + key,
                key < S.keys,
                0.0,
            )
            reach = tl.exp2(tl.where(age[:, None] <= turn, picked(since, own) - since, 0.0)) * keys
            overlaps += tl.where(own, tl.sum(reach * own_key.to(tl.float32), 1), 0.0)
            scores += tl.where(own, tl.sum(reach * query.to(tl.float32), 1), 0.0)
    cell = S.key_block + tl.arange(0, S.ring)
    tl.store(of_keys[:, None] + cell, overlaps, fresh[:, None])
    tl.store(of_queries[:, None] + cell, scores, fresh[:, None])


@triton.jit
def delta_verify(
    q: Args, k: Args, v: Args, out: Args, g: Args, beta: Args, parts: Args, scratch: tl.tensor,
    rows: Args, checks: Args, S: tl.constexpr,
) -> None:  # fmt: skip
    number, head, first = owner(S)
    entry, group = entry_of(rows, number), head // S.group
    if tl.load(entry + NEW) == 0:
        return
    row = load_entry(entry)
    new, past, drafts, start, slot, source = row
    position = load_position(parts, source, head, first, past, S)
    span = load_tile_span(parts, source, head, first, past, checks)
    key, value = tl.arange(0, S.key_block), first + tl.arange(0, S.value_block)
    column = tl.arange(0, S.columns)
    turn, asks = column // 2, column % 2 == 1
    live = turn < new
    writes = live & ~asks
    own_at = tl.where(asks, at_token(q, start + turn, group), at_token(k, start + turn, group))
    probes_at = own_at
    if S.per_channel:
        of_keys, of_queries = _probes(scratch, entry, turn, head, S)
        probes_at = tl.where(asks, of_queries, of_keys)
    step = load_steps(g, beta, start + turn, head, writes)
    at, age, token = window(row, S)
    fresh, old = age >= 0, (age < 0) & (at >= position)
    old_keys, old_writes, old_decays = ring_cells(parts, source, head, at, S)
    keys_at = at_token(k, token, group)
    keys_at = keys_at if S.bare else tl.where(fresh, keys_at, old_keys)
    given = load_columns(at_token(v, start + turn, head), writes, value, S.values)
    decay = window_decays(g, token, head, fresh, old_decays, ~fresh, key, S)

    x = real(tl.zeros([S.value_block, S.columns], tl.float32), S)  # what each k and each q reads
    block: tl.constexpr = min(S.block, S.key_block)
    # Of the window's keys with the columns. Stale cells are left out later, so that the loop need
    # not wait for the position.
    pairs = real(tl.zeros([S.ring, S.columns], tl.float32), S)
    squares = real(tl.zeros([block, S.columns], tl.float32), S)
    for low in steps(0, S.key_block, block, num_stages=S.stages):
        some = low + tl.arange(0, block)
        state = load_block(parts.state, source, head, some, value, past, S)
        own = load_columns(own_at, live, some, S.keys)
        squares += real(own, S) * real(own, S)
        if S.per_channel:
            x = _read(state, load_columns(probes_at, live, some, S.keys), x, S)
        else:
            x = _read(state, own, x, S)
            keys = load_rows(keys_at, fresh | (not S.bare), some, S.keys)
            pairs = precise(keys, own, pairs, S) if S.exact else dot(keys, own, pairs, "ieee")
    admitted = admits_row(span, row, entry, rows, checks)
    folds = admitted & folds_now(row, position, S)
    if S.plane_stride > 0:  # noqa: SIM102 - this condition is a constant, and the next is not
        if tl.max((step > 1).to(tl.int32), 0) > 0:  # they need the second plane too: see `window`
            missed = tl.zeros([S.value_block, S.columns], tl.float32)
            for low in steps(0, S.key_block, 16, num_stages=1):
                some = low + tl.arange(0, 16)
                rest = load_remainder(parts.state, source, head, some, value, past, S)
                probes = load_columns(probes_at, live, some, S.keys)
                missed = _read(narrow(rest, tl.bfloat16), probes, missed, S)
            x = tl.where(step[None, :] > 1, x + missed, x)

    if not S.bare:
        earlier = load_columns(old_writes, old, value, S.values)
    squared = tl.sum(squares, 0)
    decay = tl.where((fresh | old)[:, None] if S.per_channel else fresh | old, decay, 0.0)
    if S.per_channel:
        pairs = load_columns(probes_at + S.key_block, live, tl.arange(0, S.ring), S.ring)
    else:
        # The matrix unit rounds its sums down. Against a length that was summed elsewhere, every
        # token would make the same error, and at β = 2 the state would keep them all.
        squared = tl.where(asks, squared, picked(pairs, age[:, None] == turn))
        since = summed(in_base2(decay), S)
        until = tl.gather(since, tl.minimum(S.ring - new + turn, S.ring - 1), 0)
        x *= tl.exp2(until)[None, :]
        pairs *= tl.exp2(tl.where(age[:, None] <= turn, until - since[:, None], 0.0))
    if not S.bare:
        x = _read(earlier, tl.where(old[:, None], pairs, 0.0), x, S)

    # A key's column becomes what its token writes, and a query's its output.
    scale = tl.rsqrt(squared + EPSILON)
    gain = tl.where(asks, tl.where(admitted, S.scale, float("nan")), -step * scale) * scale
    x = x * gain[None, :] + given.to(tl.float32) * (step * scale)[None, :]
    pairs *= gain[None, :]
    for writer in steps(0, new):
        added = tl.sum(tl.where(column[None, :] == 2 * writer, x, 0.0), 1)
        overlap = picked(pairs, age[:, None] == writer)
        x = tl.where(column[None, :] > 2 * writer, x + added[:, None] * overlap[None, :], x)
    target = at_token(out, start + turn, head)[None, :] + value[:, None]
    mask = (live & asks)[None, :] & inside(value[:, None], S.values, S.value_block)
    tl.store(target, narrow(x, out.base.dtype.element_ty), mask)

    if not S.bare:
        cells = gained(row, position, admitted, S)
        store_keys(parts, row, head, first, cells, keys_at, decay, S)
    if folds:
        columns = tl.broadcast_to(2 * tl.maximum(age, 0)[None, :], [S.value_block, S.ring])
        u = tl.gather(x.to(tl.float32), columns, 1)
        if not S.bare:
            u = tl.where(fresh[None, :], u, load_columns(old_writes, old, value, S.values))
            store_writes(parts, slot, head, first, at, cells, u, S)
        fold(g, parts, row, head, first, position, keys_at, u, decay, S)
    elif not S.bare:
        store_writes(parts, slot, head, first, past + turn, when(admitted, writes), x, S)
    conclude(parts, entry, slot, head, first, past + new, drafts, admitted, rows, checks, S)
