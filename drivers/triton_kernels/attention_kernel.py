"""softmax(q·kᵀ)·v, online, for paged keys, ragged keys and MLA's latent.

A program owns one key head and a tile of a row's (token, query head) pairs, so the heads that
share a key head read it once. For decode it may own only a split of the keys, and `combine` joins
the splits. Keys have a main part and a tail: 192 is 128 + 64, and MLA's tail is its rotary key.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .language import (
    KEYS,
    LN2,
    LOG2E,
    NEW,
    PAST,
    START,
    Args,
    dot,
    entry_of,
    find_row,
    inline,
    load_floats,
    load_scale,
    narrow,
    steps,
    when,
)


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
    soft_cap: float  # 0 for none
    scale: float
    sinks: bool
    quantised: bool
    short: bool  # rows have equal numbers of tiles, and their keys may be split
    pairs: int
    keys: int
    warps: int
    stages: int


@inline
def _load(base: tl.tensor, live: tl.tensor, dtype: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, C.block)[None, :]
    x = tl.load(base[:, None] + C.first + column, live[:, None] & (column < C.count), 0.0)
    return narrow(x, dtype)


@inline
def _key_base(
    keys: Args, page: tl.tensor, offset: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if S.page_size > 0:
        base = keys[0] + head * keys[3] + (page * keys[1] + offset * keys[2])
    else:
        base = keys[0] + head * keys[2] + offset * keys[1]
    return base


@inline
def _store(
    out: Args, lse: Args, token: tl.tensor, head: tl.tensor, live: tl.tensor, result: tl.tensor,
    log_total: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, S.values.block)[None, :]
    target = out[0] + (token * out[1] + head * out[2])[:, None] + column
    mask = live[:, None] & (column < S.values.count)
    tl.store(target, narrow(result, out[0].dtype.element_ty), mask)
    tl.store(
        lse[0] + token * (S.kv_heads * S.group) + head, log_total * LN2, when(lse[1] != 0, live)
    )


@triton.jit
def attend(
    q: Args, q_tail: Args, k: Args, k_tail: Args, v: Args, out: Args, lse: Args, sinks: Args,
    k_scale: Args, v_scale: Args, partial: Args, rows: Args, row_tiles: tl.tensor,
    splits: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = (tl.program_id(0) % S.kv_heads).to(tl.int64)
    if S.short:
        work = tl.program_id(0) // S.kv_heads
        split, tile = work // row_tiles % splits, work % row_tiles
        entry = entry_of(rows, work // row_tiles // splits)
    else:  # a row's last tiles see the most keys, so they start first
        split = 0
        work = (tl.num_programs(0) - 1 - tl.program_id(0)) // S.kv_heads
        entry, tile = find_row(rows, work, S.group, S.pairs)
    new, past, first_key = tl.load(entry + NEW), tl.load(entry + PAST), tl.load(entry + KEYS)
    first_pair = tile.to(tl.int64) * S.pairs
    first_index = (first_pair // S.group).to(tl.int32)
    if first_index >= new:
        return
    pair = (first_pair % S.group).to(tl.int32) + tl.arange(0, S.pairs)
    index = first_index + pair // S.group
    live, position = index < new, past + index
    token, head = (tl.load(entry + START) + index).to(tl.int64), kv_head * S.group + pair % S.group

    low, high = tl.zeros([], tl.int32), past + new
    if S.causal:
        high = tl.minimum(high, past + ((first_pair + S.pairs - 1) // S.group).to(tl.int32) + 1)
    if S.window > 0:
        low = tl.maximum(0, past + first_index - (S.window - 1))
    if S.short:
        share = tl.cdiv(tl.cdiv(high - low, splits), S.keys) * S.keys
        low += split * share
        high = tl.minimum(high, low + share)

    dtype: tl.constexpr = q[0].dtype.element_ty
    query = _load(q[0] + token * q[1] + head * q[2], live, dtype, S.main)
    if S.tail.count > 0:
        query_tail = _load(q_tail[0] + token * q_tail[1] + head * q_tail[2], live, dtype, S.tail)
    top = tl.full([S.pairs], float("-inf"), tl.float32)  # in base 2, as all scores are
    total = tl.zeros([S.pairs], tl.float32)
    if S.sinks:
        top = tl.where(split == 0, load_floats(sinks, head * sinks[2], live) * LOG2E, top)
        total = tl.where(top == float("-inf"), 0.0, 1.0)
    if S.quantised:
        key_scale = load_scale(k_scale)
    result = tl.zeros([S.pairs, S.values.block], tl.float32)

    for begin in steps(low, high, S.keys):
        at = begin + tl.arange(0, S.keys)
        held = at < high
        if S.page_size > 0:
            page = tl.load(rows[0] + first_key + at // S.page_size, held, 0).to(tl.int64)
            offset = (at % S.page_size).to(tl.int64)
        else:
            page, offset = 0, (first_key + at).to(tl.int64)
        key = _load(_key_base(k, page, offset, kv_head, S), held, dtype, S.main)
        score = dot(query, tl.trans(key), tl.zeros([S.pairs, S.keys], tl.float32), "ieee")
        if S.quantised and S.latent:
            score *= key_scale
        if S.tail.count > 0:
            key_tail = _load(_key_base(k_tail, page, offset, kv_head, S), held, dtype, S.tail)
            score = dot(query_tail, tl.trans(key_tail), score, "ieee")
        if S.quantised and not S.latent:
            score *= key_scale
        if S.soft_cap > 0:
            score = _tanh(score * (S.scale / S.soft_cap)) * (LOG2E * S.soft_cap)
        else:
            score *= S.scale * LOG2E
        seen = held[None, :]
        if S.causal:
            seen &= at[None, :] <= position[:, None]
        if S.window > 0:
            seen &= position[:, None] - at[None, :] < S.window
        score = tl.where(seen, score, float("-inf"))

        new_top = tl.maximum(top, tl.max(score, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weight, shrink = tl.exp2(score - shift[:, None]), tl.exp2(top - shift)
        top, total = new_top, total * shrink + tl.sum(weight, 1)
        if S.latent:
            value = key
        else:
            value = _load(_key_base(v, page, offset, kv_head, S), held, dtype, S.values)
        result = dot(narrow(weight, dtype), value, result * shrink[:, None], "ieee")

    total = tl.where(total == 0, 1.0, total)  # no keys: the output is 0, and `top` is -inf
    result *= (1 / total)[:, None]
    if S.quantised:
        result *= load_scale(v_scale)
    if S.short and splits > 1:
        cell = tl.program_id(0) * S.pairs + tl.arange(0, S.pairs)
        column = tl.arange(0, S.values.block)[None, :]
        tl.store(partial[0] + cell[:, None] * S.values.block + column, result, live[:, None])
        tl.store(partial[1] + cell, top + tl.log2(total), live)
    else:
        _store(out, lse, token, head, live, result, top + tl.log2(total), S)


@inline
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 by its series: the quotient cancels there, and a large cap magnifies the loss."""
    square, decayed = x * x, tl.exp2(tl.abs(x) * (LOG2E * -2))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    quotient = (1 - decayed) / (1 + decayed)
    return tl.where(square < 0.04, series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def combine(
    out: Args, lse: Args, partial: Args, rows: Args, row_tiles: tl.tensor, splits: tl.tensor,
    row_pairs: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one (token, query head) pair."""
    kv_head, work = tl.program_id(0) % S.kv_heads, tl.program_id(0) // S.kv_heads
    row, pair = work // row_pairs, work % row_pairs
    entry = entry_of(rows, row)
    if pair // S.group >= tl.load(entry + NEW):
        return
    top, total = tl.full([1], float("-inf"), tl.float32), tl.zeros([1], tl.float32)
    result = tl.zeros([1, S.values.block], tl.float32)
    for low in steps(0, splits, 16):
        split = low + tl.arange(0, 16)
        owner = ((row * splits + split) * row_tiles + pair // S.pairs) * S.kv_heads + kv_head
        cell = owner * S.pairs + pair % S.pairs
        own = tl.load(partial[1] + cell, split < splits, float("-inf"))
        column = tl.arange(0, S.values.block)[None, :]
        x = tl.load(
            partial[0] + cell[:, None] * S.values.block + column, (split < splits)[:, None], 0.0
        )
        new_top = tl.maximum(top, tl.max(own, 0))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weight, shrink = tl.exp2(own - shift), tl.exp2(top - shift)
        top, total = new_top, total * shrink + tl.sum(weight, 0)
        result = result * shrink[:, None] + tl.sum(x * weight[:, None], 0)[None, :]
    total = tl.where(total == 0, 1.0, total)
    one = tl.zeros([1], tl.int64)
    token = one + tl.load(entry + START) + pair // S.group
    head = one + kv_head * S.group + pair % S.group
    _store(out, lse, token, head, one == 0, result / total[:, None], top + tl.log2(total), S)
