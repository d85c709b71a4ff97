"""softmax(q·kᵀ)·v, online, for paged keys, ragged keys and MLA's latent.

A tile is one key head and some of a row's (token, query head) pairs, so the heads that share a
key head read it once. Keys have a main part and a tail: 192 is 128 + 64, and MLA's tail is its
rotary key. Under a shard the masks are found in the sequence's positions, and `stored` turns their
bounds into the rank's own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from ..common.language import (
    KEYS,
    LN2,
    LOG2E,
    NEW,
    PACKED,
    PAST,
    START,
    Args,
    at_token,
    dot,
    inline,
    load_floats,
    load_scale,
    narrow,
    steps,
    when,
)


class RowsAhead(NamedTuple):
    """A `RowTable` for a bidirectional layer."""

    base: Any
    offset: Any
    length: Any
    ahead: Any  # by packed token: how many later tokens it sees


@dataclass(frozen=True)
class Columns:
    first: int
    count: int
    block: int  # `count`, padded


@dataclass(frozen=True)
class Constants:
    kv_heads: int
    group: int  # query heads to a key head
    main: Columns
    tail: Columns
    values: Columns
    latent: bool  # the values are the keys' main part, and the tail is not quantised
    page_size: int  # 0 for ragged keys
    causal: bool
    window: int  # 0 for none
    chunk: int  # 0 for none
    bidirectional: bool  # the rows are `RowsAhead`
    sharded: bool
    rank: int  # these three are the shard's
    ranks: int
    interleave: int
    soft_cap: float  # 0 for none
    scale: float
    sinks: bool
    quantised: bool
    pairs: int
    keys: int
    warps: int
    stages: int
    resident: int
    descriptors: bool  # ragged keys move by Hopper's copy engine
    chained: bool  # `combine` is launched while `attend_shares` still runs
    follows: bool = False  # this is that `combine`


class LogTotals(NamedTuple):
    """A call's dense LSE [tokens, heads]."""

    base: Any
    wanted: Any


@inline
def _load(base: tl.tensor, live: tl.tensor, dtype: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, C.block)[None, :]
    x = tl.load(base[:, None] + C.first + column, live[:, None] & (column < C.count), 0.0)
    return narrow(x, dtype)


@inline
def _places(
    rows: Args, first_key: tl.tensor, begin: tl.tensor, held: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pages and offsets of a block of keys, leaving the loop as little arithmetic as may be."""
    key, table = tl.arange(0, S.keys), rows.base + first_key
    if S.page_size == 0:
        page, offset = tl.zeros([], tl.int32) + begin, key
    elif S.page_size % S.keys == 0:
        page, offset = tl.load(table + begin // S.page_size), begin % S.page_size + key
    elif S.keys % S.page_size == 0:
        page = tl.load(table + begin // S.page_size + key // S.page_size, held, 0)
        offset = key % S.page_size
    else:
        page = tl.load(table + (begin + key) // S.page_size, held, 0)
        offset = (begin + key) % S.page_size
    return page.to(tl.int64), offset.to(tl.int64)


@inline
def _source(
    keys: Args, head: tl.tensor, first_key: tl.tensor, high: tl.tensor, C: tl.constexpr,
    S: tl.constexpr,
) -> Args:  # fmt: skip
    """For `_load_keys`: one head's columns, with the strides of a page and of a key."""
    if S.page_size > 0:
        source = keys.base + head * keys.head_stride + C.first, keys.page_stride, keys.token_stride
    else:  # a key is a page
        base = (
            keys.base
            + head * keys.head_stride
            + first_key.to(tl.int64) * keys.token_stride
            + C.first
        )
        if S.descriptors:
            shape = [tl.maximum(high, 1), C.count]
            base = tl.make_tensor_descriptor(base, shape, [keys.token_stride, 1], [S.keys, C.block])
        source = base, keys.token_stride, keys.token_stride
    return source


@inline
def _load_keys(
    source: Args, page: tl.tensor, offset: tl.tensor, held: tl.tensor, dtype: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    base, page_stride, token_stride = source
    if S.descriptors:
        x = base.load([page.to(tl.int32), 0])
    else:
        column = tl.arange(0, C.block)[None, :]
        within = base + (offset * token_stride)[:, None] + column
        moved = page * page_stride if S.page_size % S.keys == 0 else (page * page_stride)[:, None]
        x = tl.load(within + moved, held[:, None] & (column < C.count), 0.0)
    return narrow(x, dtype)


@inline
def store(
    out: Args, lse: Args, token: tl.tensor, head: tl.tensor, live: tl.tensor, result: tl.tensor,
    log_total: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, S.values.block)[None, :]
    target = out.base + (token * out.token_stride + head * out.head_stride)[:, None] + column
    mask = live[:, None] & (column < S.values.count)
    tl.store(target, narrow(result, out.base.dtype.element_ty), mask)
    tl.store(
        lse.base + token * (S.kv_heads * S.group) + head,
        log_total * LN2,
        when(lse.wanted != 0, live),
    )


@inline
def first_seen(position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.chunk > 0:
        first = position // S.chunk * S.chunk
    else:
        first = tl.maximum(0, position - (S.window - 1)) if S.window > 0 else position * 0
    return first


@inline
def _held(tokens: tl.tensor, S: tl.constexpr) -> tl.tensor:
    turn: tl.constexpr = S.interleave * S.ranks
    begun = tl.minimum(tl.maximum(tokens % turn - S.rank * S.interleave, 0), S.interleave)
    return tokens // turn * S.interleave + begun


@inline
def stored(position: tl.tensor, past: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """How many of the row's keys lie before this position of its sequence."""
    if S.sharded:
        position = _held(position, S)
        if S.page_size == 0:  # a shard's ragged keys start at the new tokens
            position -= _held(past, S)
    return position


@inline
def attend(
    q: Args, q_tail: Args, k: Args, k_tail: Args, v: Args, sinks: Args, k_scale: Args,
    v_scale: Args, rows: Args, entry: tl.tensor, kv_head: tl.tensor, tile: tl.tensor,
    low: tl.tensor, high: tl.tensor, with_sink: tl.tensor, S: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One tile, on those keys in [low, high) that it may see.

    Returns its pairs' tokens and heads, which of them exist, their results and base-2 LSE.
    """
    new, past, first_key = tl.load(entry + NEW), tl.load(entry + PAST), tl.load(entry + KEYS)
    first_pair = tile.to(tl.int64) * S.pairs
    first = (first_pair // S.group).to(tl.int32)
    last = tl.minimum(new - 1, ((first_pair + S.pairs - 1) // S.group).to(tl.int32))
    pair = (first_pair % S.group).to(tl.int32) + tl.arange(0, S.pairs)
    index = first + pair // S.group
    live, position = index < new, past + index
    token, head = (tl.load(entry + START) + index).to(tl.int64), kv_head * S.group + pair % S.group

    low = tl.maximum(low, stored(first_seen(past + first, S), past, S))
    last_seen = position
    if S.bidirectional:
        last_seen += tl.load(rows.ahead + tl.load(entry + PACKED) + index, live, 0)
        high = tl.minimum(high, stored(tl.max(tl.where(live, last_seen, 0), 0) + 1, past, S))
    else:
        high = tl.minimum(high, stored(past + last + 1 if S.causal else past + new, past, S))
    high = tl.where((first < new) & (low < high), high, 0)
    clear_low = stored(first_seen(past + last, S), past, S)  # every pair sees the keys between
    clear_high = tl.minimum(high, stored(past + first + 1, past, S)) if S.causal else high
    if S.sharded:
        last_seen = stored(last_seen + 1, past, S) - 1
        first_stored = stored(first_seen(position, S), past, S)

    dtype: tl.constexpr = q.base.dtype.element_ty
    query = _load(at_token(q, token, head), live, dtype, S.main)
    if S.tail.count > 0:
        query_tail = _load(
            at_token(q_tail, token, head),
            live,
            dtype,
            S.tail,
        )
        tails = _source(k_tail, kv_head, first_key, high, S.tail, S)
    keys = _source(k, kv_head, first_key, high, S.main, S)
    values = _source(v, kv_head, first_key, high, S.values, S)
    top = tl.full([S.pairs], float("-inf"), tl.float32)  # in base 2
    total = tl.zeros([S.pairs], tl.float32)
    if S.sinks:
        top = tl.where(with_sink, load_floats(sinks, head * sinks.stride, live) * LOG2E, top)
        total = tl.where(top == float("-inf"), 0.0, 1.0)
    if S.quantised:
        key_scale = load_scale(k_scale)
    result = tl.zeros([S.pairs, S.values.block], tl.float32)
    # A score times this is a base-2 logit. The product joins the subtraction, as one instruction.
    unit: tl.constexpr = LOG2E * (S.soft_cap if S.soft_cap > 0 else S.scale)

    for begin in steps(low // S.keys * S.keys, high, S.keys):
        at = begin + tl.arange(0, S.keys)
        held = tl.arange(0, S.keys) < high - begin
        if S.window > 0 or S.chunk > 0:
            held &= at >= low
        page, offset = _places(rows, first_key, begin, held, S)
        key = _load_keys(keys, page, offset, held, dtype, S.main, S)
        score = dot(query, tl.trans(key), tl.zeros([S.pairs, S.keys], tl.float32), "ieee")
        if S.quantised and S.latent:
            score *= key_scale
        if S.tail.count > 0:
            key_tail = _load_keys(tails, page, offset, held, dtype, S.tail, S)
            score = dot(query_tail, tl.trans(key_tail), score, "ieee")
        if S.quantised and not S.latent:
            score *= key_scale
        if S.soft_cap > 0:
            score = _tanh(score * (S.scale / S.soft_cap))
        if (begin + S.keys > clear_high) | (begin < clear_low):
            seen = at[None, :] < high
            if S.causal:
                seen &= at[None, :] <= last_seen[:, None]
            if S.sharded and (S.window > 0 or S.chunk > 0):
                seen &= at[None, :] >= first_stored[:, None]
            elif S.window > 0:
                seen &= position[:, None] - at[None, :] < S.window
            elif S.chunk > 0:
                seen &= at[None, :] >= first_seen(position, S)[:, None]
            score = tl.where(seen, score, float("-inf"))

        new_top = tl.maximum(top, tl.max(score, 1) * unit)
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weight, shrink = tl.exp2(score * unit - shift[:, None]), tl.exp2(top - shift)
        top, total = new_top, total * shrink + tl.sum(weight, 1)
        value = key if S.latent else _load_keys(values, page, offset, held, dtype, S.values, S)
        result = dot(narrow(weight, dtype), value, result * shrink[:, None], "ieee")

    total = tl.where(total == 0, 1.0, total)  # no keys: the output is 0, and `top` is -inf
    result *= (1 / total)[:, None]
    if S.quantised:
        result *= load_scale(v_scale)
    return token, head, live, result, top + tl.log2(total)


@inline
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 by its series: the quotient cancels there, and a large cap magnifies the loss."""
    square, decayed = x * x, tl.exp2(tl.abs(x) * (LOG2E * -2))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    quotient = (1 - decayed) / (1 + decayed)
    return tl.where(square < 0.04, series, tl.where(x < 0, -quotient, quotient))
