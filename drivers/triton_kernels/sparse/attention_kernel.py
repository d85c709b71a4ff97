"""softmax(q·kᵀ)·v, online, over the entries that each token reads.

No two tokens need read the same entries, so a program owns one token, and some of the heads that
share a key head. Where those are too few to fill the device, a token's entries are cut into even
splits, which `join_splits` merges. Keys have a main part and a tail: 576 is 512 + 64, and a
record's tail is what it keeps in the activations' dtype.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..attention.language import Columns
from ..common.language import (
    INTERPRETED,
    LN2,
    LOG2E,
    Args,
    at_token,
    dot,
    inline,
    load_floats,
    narrow,
    steps,
    when,
)
from ..common.token_language import find_token
from .language import Reader, cells_of, entries_at, reads_of
from .records import Packing, load_bytes, load_narrow

JOINED = tl.constexpr(4)  # splits at a time


@dataclass(frozen=True)
class Constants(Reader):
    heads: int
    group: int  # query heads to a key head
    main: Columns
    tail: Columns
    values: Columns
    shared_kv: bool
    quantised: bool
    record: Packing | None
    scale: float
    sinks: bool
    pairs: int  # heads of a program
    tiles: int  # programs for the heads of one group
    keys: int
    warps: int
    stages: int
    registers: int | None
    chained: bool  # `join_splits` is launched while the kernel before it still runs
    follows: bool = False  # this is that `join_splits`


class Partial(NamedTuple):
    """By token, split and head."""

    results: Any
    log_totals: Any  # in base 2


class Targets(NamedTuple):
    """Where a program's results go: to the call's tensors, unless its token has several splits."""

    out: Any
    lse: Any
    partial: Any
    splits: Any
    token: Any  # in the call
    cell: Any  # of its first head in `partial`


@inline
def own_share(
    count: tl.tensor, split: tl.tensor, splits: tl.tensor, keys: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The range of a token's places that a split takes, which is cut between blocks."""
    size = ((count + keys - 1) // keys + splits - 1) // splits * keys
    return split * size, tl.minimum(count, (split + 1) * size)


@inline
def store_results(
    to: Args, head: tl.tensor, column: tl.tensor, mask: tl.tensor, x: tl.tensor, S: tl.constexpr
) -> None:
    """[heads, columns], given a column of heads and a row of columns."""
    mask &= column < S.values.count
    if to.splits == 1:
        target = at_token(to.out, to.token, head.to(tl.int64)) + column
        tl.store(target, narrow(x, to.out.base.dtype.element_ty), mask)
    else:
        tl.store(to.partial.results + (to.cell + head) * S.values.count + column, x, mask)


@inline
def store_log_totals(
    to: Args, head: tl.tensor, live: tl.tensor, log_total: tl.tensor, S: tl.constexpr
) -> None:
    if to.splits == 1:
        wanted = when(to.lse.wanted != 0, live)
        tl.store(to.lse.base + to.token * S.heads + head, log_total * LN2, wanted)
    else:
        tl.store(to.partial.log_totals + to.cell + head, log_total, live)


@inline
def _load(vectors: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, C.block)[None, :]
    return tl.load(vectors[:, None] + C.first + column, live[:, None] & (column < C.count), 0.0)


@inline
def _cells(part: Args, page: tl.tensor, row: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    return (
        part.base + kv_head * part.head_stride + (page * part.page_stride + row * part.token_stride)
    )


@inline
def load_main(cells: tl.tensor, held: tl.tensor, dtype: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return load_narrow(cells, held, dtype, S.record) if S.quantised else _load(cells, held, S.main)


@inline
def load_tail(cells: tl.tensor, held: tl.tensor, dtype: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.quantised:
        column = tl.arange(0, S.tail.block)[None, :]
        mask = held[:, None] & (column < S.tail.count)
        x = load_bytes(cells[:, None] + S.record.plain_at, column, mask, dtype, S.record.aligned)
    else:
        x = _load(cells, held, S.tail)
    return x


@triton.jit
def attend_entries(
    q: Args, k: Args, v: Args, indices: Args, sinks: Args, out: Args, lse: Args, partial: Args,
    rows: Args, splits: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    if S.chained and not INTERPRETED:
        gdc_launch_dependents()
    by_split: tl.constexpr = S.heads // S.group * S.tiles
    piece, tile = tl.program_id(0) // by_split, tl.program_id(0) % by_split
    token = find_token(rows, piece // splits)
    if not token.exists:
        return
    reads = reads_of(token, indices, tl.arange(0, S.scanned), S)
    low, high = own_share(reads.count, piece % splits, splits, S.keys)
    kv_head, member = tile // S.tiles, tile % S.tiles * S.pairs + tl.arange(0, S.pairs)
    head, live = kv_head * S.group + member, member < S.group

    dtype: tl.constexpr = q.base.dtype.element_ty
    queries = at_token(q, token.at, head.to(tl.int64))
    query = _load(queries, live, S.main)
    if S.tail.count > 0:
        query_tail = _load(queries, live, S.tail)
    top = tl.full([S.pairs], float("-inf"), tl.float32)  # in base 2
    total = tl.zeros([S.pairs], tl.float32)
    if S.sinks:
        sink = load_floats(sinks, head * sinks.stride, live) * LOG2E
        top = tl.where(piece % splits == 0, sink, top)
        total = tl.where(top == float("-inf"), 0.0, 1.0)
    result = tl.zeros([S.pairs, S.main.block if S.shared_kv else S.values.block], tl.float32)
    tail_is_value: tl.constexpr = S.shared_kv and S.values.count > S.main.count
    if tail_is_value:
        result_tail = tl.zeros([S.pairs, S.tail.block], tl.float32)
    unit: tl.constexpr = LOG2E * S.scale  # a score times this is a base-2 logit

    for begin in steps(low, high, S.keys):
        entry, held = entries_at(
            reads, tl.multiple_of(begin, S.keys) + tl.arange(0, S.keys), high, S
        )
        page, row = cells_of(token, entry, held, S)
        cells = _cells(k, page, row, kv_head.to(tl.int64))
        key = load_main(cells, held, dtype, S)
        score = dot(query, tl.trans(key), tl.zeros([S.pairs, S.keys], tl.float32), "ieee")
        if S.tail.count > 0:
            key_tail = load_tail(cells, held, dtype, S)
            score = dot(query_tail, tl.trans(key_tail), score, "ieee")
        score = tl.where(held[None, :], score, float("-inf"))

        new_top = tl.maximum(top, tl.max(score, 1) * unit)
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weight, shrink = tl.exp2(score * unit - shift[:, None]), tl.exp2(top - shift)
        top, total = new_top, total * shrink + tl.sum(weight, 1)
        weight = narrow(weight, dtype)
        if S.shared_kv:
            value = key
        else:
            value = _load(_cells(v, page, row, kv_head.to(tl.int64)), held, S.values)
        result = dot(weight, value, result * shrink[:, None], "ieee")
        if tail_is_value:
            result_tail = dot(weight, key_tail, result_tail * shrink[:, None], "ieee")

    total = tl.where(total == 0, 1.0, total)  # no entries: the output is 0, and `top` is -inf
    total = tl.where(reads.unseen, float("nan"), total)
    to = Targets(out, lse, partial, splits, token.at, piece * S.heads)
    column, inverse = tl.arange(0, result.shape[1])[None, :], (1 / total)[:, None]
    own = live[:, None] & (column < (S.main.count if S.shared_kv else S.values.count))
    store_results(to, head[:, None], column, own, result * inverse, S)
    if tail_is_value:
        column = S.tail.first + tl.arange(0, S.tail.block)[None, :]
        own = live[:, None] & (column < S.values.count)
        store_results(to, head[:, None], column, own, result_tail * inverse, S)
    store_log_totals(to, head, live, top + tl.log2(total), S)


@triton.jit
def join_splits(
    out: Args, lse: Args, partial: Args, rows: Args, splits: tl.tensor, S: tl.constexpr
) -> None:
    """A program owns `pairs` heads of one token."""
    by_token: tl.constexpr = (S.heads + S.pairs - 1) // S.pairs
    number = tl.program_id(0) // by_token
    token = find_token(rows, number)
    if S.follows and not INTERPRETED:
        gdc_wait()
    if not token.exists:
        return
    head = tl.program_id(0) % by_token * S.pairs + tl.arange(0, S.pairs)[:, None]
    column, live = tl.arange(0, S.values.block)[None, :], head < S.heads
    top = tl.full([S.pairs, 1], float("-inf"), tl.float32)
    total = tl.zeros([S.pairs, 1], tl.float32)
    result = tl.zeros([S.pairs, S.values.block], tl.float32)
    for low in steps(0, splits, JOINED):
        for i in tl.static_range(JOINED):
            cell, held = (number * splits + low + i) * S.heads + head, when(low + i < splits, live)
            own = tl.load(partial.log_totals + cell, held, float("-inf"))
            source = partial.results + cell * S.values.count + column
            x = tl.load(source, held & (column < S.values.count), 0.0)
            new_top = tl.maximum(top, own)
            shift = tl.where(new_top == float("-inf"), 0.0, new_top)
            weight, shrink = tl.exp2(own - shift), tl.exp2(top - shift)
            top, total, result = new_top, total * shrink + weight, result * shrink + x * weight
    total = tl.where(total == 0, 1.0, total)
    to = Targets(out, lse, partial, tl.full([], 1, tl.int32), token.at, number)
    store_results(to, head, column, live & (column < S.values.count), result * (1 / total), S)
    store_log_totals(to, head, live, top + tl.log2(total), S)
