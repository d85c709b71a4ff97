"""How attention's work is shared among programs.

For prefill a program owns one tile. For decode and verify, and for a prefill of too few tiles to
fill the device, the grid is fixed: the rows' blocks of keys are laid end to end and cut into even
shares, and a program owns one share for one key head and tile. So a batch takes the time of its
total length, however that is spread over the rows. Rows that were cut are joined by `combine`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..common.language import INTERPRETED, NEW, PAST, START, Args, entry_of, find_row, inline, steps
from .language import attend, first_seen, store, stored

LEAST_SHARE = tl.constexpr(4)  # units
ALL_KEYS = tl.constexpr(2**31 - 1)
SCANNED = tl.constexpr(256)  # rows at a time
CUT_FIELDS = tl.constexpr(4)  # ints that describe the row which a share leaves unfinished
FEW_PIECES = tl.constexpr(4)  # most cut rows of a full batch have no more, and take a shorter path


class Partial(NamedTuple):
    """What the programs of `attend_shares` leave for `combine`."""

    results: Any
    log_totals: Any
    cuts: Any


@triton.jit
def attend_tiles(
    q: Args, q_tail: Args, k: Args, k_tail: Args, v: Args, out: Args, lse: Args, sinks: Args,
    k_scale: Args, v_scale: Args, rows: Args, S: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = (tl.program_id(0) % S.kv_heads).to(tl.int64)
    work = (tl.num_programs(0) - 1 - tl.program_id(0)) // S.kv_heads  # the longest tiles first
    entry, tile = find_row(rows, work, S.group, S.pairs)
    if tile.to(tl.int64) * S.pairs // S.group >= tl.load(entry + NEW):
        return
    token, head, live, result, log_total = attend(
        q, q_tail, k, k_tail, v, sinks, k_scale, v_scale, rows, entry, kv_head, tile,
        0, ALL_KEYS, True, S,
    )  # fmt: skip
    store(out, lse, token, head, live, result, log_total, S)


@inline
def _units(rows: Args, row: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's first block, and its work: one unit to get going, then one for each block."""
    entry, listed = entry_of(rows, row), row < rows.length
    new, past = tl.load(entry + NEW, listed, 0), tl.load(entry + PAST, listed, 0)
    first, live = stored(first_seen(past, S), past, S) // S.keys, new > 0
    units = 1 + tl.cdiv(stored(past + new, past, S), S.keys) - first
    return first, tl.where(live, units, 0).to(tl.int64)


@inline
def _share(
    rows: Args, number: tl.tensor, shares: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A share's units, the range of rows that it meets, and its first row's units before it."""
    total = tl.zeros([], tl.int64)
    for low in steps(0, rows.length, SCANNED):
        total += tl.sum(_units(rows, low + tl.arange(0, SCANNED), S)[1], 0)
    size = tl.maximum(tl.cdiv(total, shares), LEAST_SHARE)
    begin = number * size
    first, stop = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    skipped, reached = begin, tl.zeros([], tl.int64)
    for low in steps(0, rows.length, SCANNED):
        units = _units(rows, low + tl.arange(0, SCANNED), S)[1]
        ends = reached + tl.cumsum(units, 0)
        first += tl.sum((ends <= begin).to(tl.int32), 0)
        stop += tl.sum((ends - units < tl.minimum(begin + size, total)).to(tl.int32), 0)
        skipped -= tl.sum(tl.where(ends <= begin, units, 0), 0)
        reached += tl.sum(units, 0)
    return size, first, stop, skipped


@triton.jit
def attend_shares(
    q: Args, q_tail: Args, k: Args, k_tail: Args, v: Args, out: Args, lse: Args, sinks: Args,
    k_scale: Args, v_scale: Args, rows: Args, partial: Args, tiles: tl.tensor, shares: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """A program has two cells in `partial`: for a row begun before it, and one that it begins."""
    if S.chained and not INTERPRETED:
        gdc_launch_dependents()
    program = tl.program_id(0)
    kv_head, tile = (program % S.kv_heads).to(tl.int64), program // S.kv_heads % tiles
    size, first_row, stop, skipped = _share(rows, program // S.kv_heads // tiles, shares, S)
    start = -skipped  # of the row, in units from the share's beginning
    cut_row, pieces = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for row in steps(first_row, stop):
        first, units = _units(rows, row + tl.zeros([], tl.int32), S)
        begins, ends = start >= 0, start + units <= size
        low = (first + tl.maximum(-start - 1, 0)).to(tl.int32) * S.keys
        high = (first + tl.minimum(size - start, units) - 1).to(tl.int32) * S.keys
        token, head, live, result, log_total = attend(
            q, q_tail, k, k_tail, v, sinks, k_scale, v_scale, rows, entry_of(rows, row), kv_head,
            tile, low, high, begins, S,
        )  # fmt: skip
        if begins & ends:
            store(out, lse, token, head, live, result, log_total, S)
        else:
            cell = (2 * program + begins.to(tl.int32)) * S.pairs + tl.arange(0, S.pairs)
            column = tl.arange(0, S.values.block)[None, :]
            tl.store(
                partial.results + cell[:, None] * S.values.block + column, result, live[:, None]
            )
            tl.store(partial.log_totals + cell, log_total, live)
            if begins:
                cut_row, pieces = cut_row + row, tl.cdiv(start + units, size).to(tl.int32)
        start += units
    if shares > 1:
        entry, cut = entry_of(rows, cut_row), partial.cuts + program * CUT_FIELDS
        tl.store(cut, pieces)
        tl.store(cut + 1, tl.load(entry + START))
        tl.store(cut + 2, tl.where(pieces > 0, tl.load(entry + NEW), 0))


@inline
def _join(
    partial: Args, owner: tl.tensor, place: tl.tensor, tiles: tl.tensor, pieces: tl.tensor,
    block: tl.constexpr, S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A pair's result and base-2 LSE, from `block` of its pieces at a time."""
    top, total = tl.full([1], float("-inf"), tl.float32), tl.zeros([1], tl.float32)
    result = tl.zeros([1, S.values.block], tl.float32)
    for low in steps(0, pieces, block):
        piece = low + tl.arange(0, block)
        cell = (2 * (owner + piece * tiles * S.kv_heads) + (piece == 0)) * S.pairs + place
        own = tl.load(partial.log_totals + cell, piece < pieces, float("-inf"))
        column = tl.arange(0, S.values.block)[None, :]
        x = tl.load(
            partial.results + cell[:, None] * S.values.block + column,
            (piece < pieces)[:, None],
            0.0,
        )
        new_top = tl.maximum(top, tl.max(own, 0))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weight, shrink = tl.exp2(own - shift), tl.exp2(top - shift)
        top, total = new_top, total * shrink + tl.sum(weight, 0)
        result = result * shrink[:, None] + tl.sum(x * weight[:, None], 0)[None, :]
    total = tl.where(total == 0, 1.0, total)
    return result / total[:, None], top + tl.log2(total)


@triton.jit
def combine(
    out: Args, lse: Args, partial: Args, tiles: tl.tensor, pairs: tl.tensor, S: tl.constexpr
) -> None:
    """A program owns one pair of the row that a program of `attend_shares` left unfinished."""
    owner, place = tl.program_id(0) // pairs, tl.program_id(0) % pairs
    kv_head, pair = owner % S.kv_heads, owner // S.kv_heads % tiles * S.pairs + place
    cut = partial.cuts + owner * CUT_FIELDS
    if S.follows and not INTERPRETED:
        gdc_wait()
    pieces, start, new = tl.load(cut), tl.load(cut + 1), tl.load(cut + 2)
    if pair // S.group >= new:
        return
    if pieces <= FEW_PIECES:
        result, log_total = _join(partial, owner, place, tiles, pieces, FEW_PIECES, S)
    else:
        block: tl.constexpr = min(32, max(FEW_PIECES, 8192 // S.values.block))
        result, log_total = _join(partial, owner, place, tiles, pieces, block, S)
    one = tl.zeros([1], tl.int64)
    token, head = one + start + pair // S.group, one + kv_head * S.group + pair % S.group
    store(out, lse, token, head, one == 0, result, log_total, S)
