"""The delta rule's decode where every row has one new token, so that sums beat the matrix unit.

k·S = k·checkpoint + Σ_j (k·k_j)·u_j        over the ring, each term decayed; and so for q
"""

import triton
import triton.language as tl

from ..common.language import (
    INTERPRETED,
    NEW,
    Args,
    at_token,
    entry_of,
    inline,
    load_entry,
    narrow,
    steps,
    when,
)
from ..common.ring_language import (
    conclude,
    inside,
    load_columns,
    load_position,
    load_rounded_state,
    load_rows,
    load_tile_span,
    owner,
)
from ..common.span_language import admits_row
from .language import EPSILON, fading, load_steps, real, ring_cells
from .window import (
    fold,
    folds_now,
    gained,
    load_remainder,
    store_keys,
    store_writes,
    window,
    window_decays,
)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, ...]:
    return a + c, b + d


@inline
def _sums(a: tl.tensor, b: tl.tensor, axis: tl.constexpr) -> tuple[tl.tensor, ...]:
    """In one exchange among the warps. The interpreter would add them an element at a time."""
    if INTERPRETED:
        a, b = tl.sum(a, axis), tl.sum(b, axis)
    else:
        a, b = tl.reduce((a, b), axis, _add_pairs)
    return a, b


@inline
def _reads(state: tl.tensor, probe: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """probe·state as [ring, values] partial sums, which need no exchange among threads."""
    terms = state.to(tl.float32) * probe[:, None]
    if S.key_block < S.ring:
        sums = tl.where(tl.arange(0, S.ring)[:, None] == 0, tl.sum(terms, 0), 0.0)
    else:
        sums = tl.sum(tl.reshape(terms, [S.key_block // S.ring, S.ring, S.value_block]), 0)
    return sums


@triton.jit
def delta_decode(
    q: Args, k: Args, v: Args, out: Args, g: Args, beta: Args, parts: Args, rows: Args,
    checks: Args, S: tl.constexpr,
) -> None:  # fmt: skip
    number, head, first = owner(S)
    entry, group = entry_of(rows, number), head // S.group
    if tl.load(entry + NEW) == 0:
        return
    row = load_entry(entry)
    new, past, drafts, start, slot, source = row
    at, age, token = window(row, S)
    key, value = tl.arange(0, S.key_block), first + tl.arange(0, S.value_block)
    keyed, valued = inside(key, S.keys, S.key_block), inside(value, S.values, S.value_block)
    # Other orders of these loads take up to 13% longer on an H100.
    position = load_position(parts, source, head, first, past, S)
    span = load_tile_span(parts, source, head, first, past, checks)
    admitted = admits_row(span, row, entry, rows, checks)
    own = tl.load(at_token(k, start, group) + key, keyed, 0.0)
    query = tl.load(at_token(q, start, group) + key, keyed, 0.0)
    wanted = tl.load(at_token(v, start, head) + value, valued, 0.0)
    state = tl.trans(load_rounded_state(parts.state, source, head, value, past, S))

    fresh, old = age == 0, (age < 0) & (at >= position)
    old_keys, old_values, old_decays = ring_cells(parts, source, head, at, S)
    keys_at = at_token(k, token, group)
    keys_at = keys_at if S.bare else tl.where(fresh, keys_at, old_keys)
    keys = load_rows(keys_at, fresh | old, key, S.keys)
    u = tl.zeros([S.ring, S.value_block], tl.float32)
    if not S.bare:
        u = load_rows(old_values, old, value, S.values)
    step = load_steps(g, beta, start, head, new > 0)
    decay = window_decays(g, token, head, fresh, old_decays, old, key, S)

    # Widening moves them among the warps, and so waits. All loads must have started by then.
    own, query = real(own, S), real(query, S)
    if S.per_channel:
        carry, left = fading(decay, S)
        known, y = _reads(state, own * carry, S), _reads(state, query * carry, S)
    else:  # the state frees its registers before the ring has arrived
        known, y = _reads(state, own, S), _reads(state, query, S)
        carry, left = fading(decay, S)
        known, y = known * carry, y * carry
    reach = keys.to(tl.float32) * left
    overlap, score = _sums(reach * own[None, :], reach * query[None, :], 1)
    length, query_length = _sums(own * own, query * query, 0)
    direct = tl.sum(own * query, 0)
    known, y = _sums(known + u * overlap[:, None], y + u * score[:, None], 0)
    if S.plane_stride > 0:  # noqa: SIM102 - this condition is a constant, and the next is not
        if step > 1:  # it needs the second plane too: see `window`
            for low in steps(0, S.key_block, 16, num_stages=1):
                some = low + tl.arange(0, 16)
                probe = tl.load(at_token(k, start, group) + some, some < S.keys, 0.0).to(tl.float32)
                decays = window_decays(g, token, head, fresh, old_decays, old, some, S)
                probe *= fading(decays, S)[0]
                rest = load_remainder(parts.state, source, head, some, value, past, S)
                known += tl.sum(tl.trans(rest) * probe[:, None], 0)

    scale = tl.rsqrt(length + EPSILON)
    added = step * scale * (wanted.to(tl.float32) - scale * known)
    gain = tl.where(admitted, S.scale, float("nan"))
    y = (y + direct * added) * (tl.rsqrt(query_length + EPSILON) * gain)
    target = at_token(out, start, head) + value
    tl.store(target, narrow(y, out.base.dtype.element_ty), valued)
    if not S.bare:
        cells = gained(row, position, admitted, S)
        store_keys(parts, row, head, first, cells, keys_at, decay, S)
    if admitted & folds_now(row, position, S):
        written = tl.where(fresh[None, :], added[:, None], 0.0)
        if not S.bare:
            written += load_columns(old_values, old, value, S.values)
            store_writes(parts, slot, head, first, at, cells, written, S)
        fold(g, parts, row, head, first, position, keys_at, written, decay, S)
    elif not S.bare:
        tl.store(ring_cells(parts, slot, head, past, S)[1] + value, added, when(admitted, valued))
    conclude(parts, entry, slot, head, first, past + new, drafts, admitted, rows, checks, S)
