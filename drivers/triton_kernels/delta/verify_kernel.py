"""The delta rule's verify, and the decode of rows that share a step with it.

Every new k and q reads the checkpoint in one pass over its keys, and then the ring. Last the new
tokens write in turn, each correcting those after it. So nothing in a draft, not even a NaN, reaches
a token before it.

With a decay per channel, q·k is no longer one product and a scale. `delta_probe` then runs first.
"""

import triton
import triton.language as tl

from ..common.language import (
    PACKED,
    Args,
    at_token,
    dot,
    entry_of,
    inline,
    load_entry,
    narrow,
    steps,
)
from ..common.ring_language import (
    admits_tile,
    conclude,
    in_base2,
    inside,
    load_position,
    load_rows,
    owner,
)
from .language import faded, inverse_length, load_steps, picked, precise, ring_cells, summed
from .window import load_block, settle, window, window_decays


@inline
def _read(probes: tl.tensor, x: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """As `precise`, but a bfloat16 model does not notice what TF32 cuts off, and skips rounding."""
    if S.nvidia and not S.wide:
        total = dot(probes.to(tl.float32), x.to(tl.float32), total, "tf32")
    else:
        total = precise(probes, x, total, S)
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
    zeros = tl.zeros([S.ring, S.ring], tl.float32)
    overlaps, scores = zeros, zeros
    for low in steps(0, S.key_block, block):
        key = low + tl.arange(0, block)
        keys = load_rows(window_at, fresh | old, key, S.keys).to(tl.float32)
        queries = load_rows(queries_at, fresh, key, S.keys).to(tl.float32)
        since = summed(in_base2(window_decays(g, token, head, fresh, old_decays, old, key, S)), S)
        tl.store(of_keys[:, None] + key, keys * faded(since), fresh[:, None])
        tl.store(of_queries[:, None] + key, queries * faded(since), fresh[:, None])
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
            reach = faded(tl.where(age[:, None] <= turn, picked(since, own) - since, 0.0)) * keys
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
    entry = entry_of(rows, number)
    row = load_entry(entry)
    new, past, drafts, _, slot, source = row
    at, age, token = window(row, S)
    if new == 0:
        return
    position, fresh = load_position(parts, source, head, first, past, S), age >= 0
    admitted = admits_tile(parts, entry, head, first, rows, checks)
    block: tl.constexpr = min(S.block, S.key_block)
    key, value = tl.arange(0, S.key_block), first + tl.arange(0, S.value_block)
    queries_at = at_token(q, token, head // S.group)
    keys_at = at_token(k, token, head // S.group)
    of_keys, of_queries = keys_at, queries_at
    if S.per_channel:
        of_keys, of_queries = _probes(scratch, entry, age, head, S)
    zeros = tl.zeros([S.ring, S.value_block], tl.float32)
    old = ~fresh & (at >= position)  # before the loop, which hides these loads
    old_keys, old_values, old_decays = ring_cells(parts, source, head, at, S)
    window_at = keys_at if S.bare else tl.where(fresh, keys_at, old_keys)
    decay = window_decays(g, token, head, fresh, old_decays, old, key, S)
    queries = load_rows(queries_at, fresh, key, S.keys)
    given = load_rows(at_token(v, token, head), fresh, value, S.values)
    step = load_steps(g, beta, token, head, fresh)
    keys = load_rows(window_at, fresh | old, key, S.keys)
    u = zeros if S.bare else load_rows(old_values, old, value, S.values)

    known, y = zeros, zeros  # what each k and each q reads
    for low in steps(0, S.key_block, block, num_stages=S.stages):
        some = low + tl.arange(0, block)
        state = load_block(parts.state, source, head, some, value, past, S)
        known = _read(load_rows(of_keys, fresh, some, S.keys), state, known, S)
        y = _read(load_rows(of_queries, fresh, some, S.keys), state, y, S)

    if S.per_channel:
        overlaps = load_rows(of_keys + S.key_block, fresh, tl.arange(0, S.ring), S.ring)
        scores = load_rows(of_queries + S.key_block, fresh, tl.arange(0, S.ring), S.ring)
    else:
        since = summed(in_base2(decay), S)
        known, y = known * faded(since)[:, None], y * faded(since)[:, None]
        between = faded(tl.where(age[:, None] >= age, since[:, None] - since, 0.0))
        square = tl.zeros([S.ring, S.ring], tl.float32)
        overlaps, scores = square, square
        if S.exact:  # without a matrix unit, whole keys would spill registers by the thousand
            for low in steps(0, S.key_block, 16):
                piece = load_rows(window_at, fresh | old, low + tl.arange(0, 16), S.keys)
                asked = load_rows(queries_at, fresh, low + tl.arange(0, 16), S.keys)
                overlaps = dot(piece, tl.trans(piece), overlaps, "ieee")
                scores = dot(asked, tl.trans(piece), scores, "ieee")
        else:
            overlaps = dot(keys, tl.trans(keys), overlaps, "ieee")
            scores = dot(queries, tl.trans(keys), scores, "ieee")
        overlaps, scores = overlaps * between, scores * between
    known = _read(tl.where(old, overlaps, 0.0), u, known, S)
    y = _read(tl.where(old, scores, 0.0), u, y, S)

    scale = inverse_length(keys)[:, None]
    gain = step[:, None] * scale
    u = tl.where(fresh[:, None], gain * (given.to(tl.float32) - scale * known), u)
    for turn in steps(0, new):
        overlap = tl.sum(tl.where(age == turn, overlaps, 0.0), 1)[:, None]
        score = tl.sum(tl.where(age == turn, scores, 0.0), 1)[:, None]
        added = picked(u, age[:, None] == turn)
        u = tl.where(age[:, None] > turn, u - gain * scale * overlap * added, u)
        y = tl.where(age[:, None] >= turn, y + score * added, y)
    y *= inverse_length(queries)[:, None] * tl.where(admitted, S.scale, float("nan"))
    written = inside(value, S.values, S.value_block)[None, :]
    target = at_token(out, token[:, None], head) + value
    tl.store(target, narrow(y, out.base.dtype.element_ty), fresh[:, None] & written)
    settle(g, parts, row, head, first, position, window_at, keys, u, decay, admitted, S)
    conclude(parts, entry, slot, head, first, past + new, drafts, admitted, rows, checks, S)
