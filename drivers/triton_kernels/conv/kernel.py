"""y[t] = Σ weight[:, i]·x[t - width + 1 + i]

A program owns some channels of several runs of tokens, and slides along them with the last inputs
in registers. In prefill the runs follow each other in one row; in decode each is a row. Only a
row's first run reads its ring, and the same run writes it and the span. So in prefill the spans are
checked beforehand, by `prepare_conv`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from hal import plugins

from ..common.language import (
    DRAFTS,
    NEW,
    PAST,
    SLOT,
    SOURCE,
    START,
    Args,
    entry_of,
    find_row,
    inline,
    load_entry,
    load_floats,
    narrow,
    silu,
    steps,
    when,
)
from ..common.span_language import continues, load_span, report, store_span, unmarked

CHANNEL_TILE = tl.constexpr(plugins.CHANNEL_TILE)


@dataclass(frozen=True)
class Constants:
    channels: int
    width: int
    cells: int
    activation: bool
    nvidia: bool
    short: bool
    blocks: int  # of channels
    block: int
    runs: int
    run: int  # tokens that are loaded before any is used; in prefill, all, and at least width - 1
    warps: int
    stages: int = 1


class Channels(NamedTuple):
    """An activation [tokens, channels]."""

    base: Any
    token_stride: Any


class Weight(NamedTuple):
    base: Any
    code: Any
    channel_stride: Any
    tap_stride: Any


class Ring(NamedTuple):
    base: Any
    slot_stride: Any
    cell_stride: Any


class Spans(NamedTuple):
    base: Any
    slot_stride: Any


@inline
def _input(
    x: tl.tensor, stride: tl.tensor, ring: tl.tensor, cell_stride: tl.tensor, index: tl.tensor,
    past: tl.tensor, channel: tl.tensor, mask: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each run's token `index` of this step; a negative one is in the ring, or is zero."""
    cell = (tl.maximum(past + index, 0) % S.cells).to(tl.int64)
    base = tl.where(index >= 0, x + index.to(tl.int64) * stride, ring + cell * cell_stride)
    return tl.load(base + channel, mask & (past + index >= 0), 0.0)


@inline
def _tap(
    weight: Args, bias: Args, channel: tl.tensor, tap: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """A column of the weight in float32. The bias comes after the last."""
    at, exists = channel.to(tl.int64), channel < S.channels
    if tap < S.width:
        found = load_floats(
            weight, at * weight.channel_stride + weight.tap_stride.to(tl.int64) * tap, exists
        )
    else:
        found = load_floats(bias, at * bias.stride, exists)
    return found


@triton.jit
def prepare_conv(
    weight: Args, bias: Args, table: tl.tensor, spans: Args, rows: Args, checks: Args,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """Prefill has thousands of programs, and each then reads its taps as whole vectors. One more
    program marks the rows to refuse."""
    if tl.program_id(0) < S.blocks:
        channel = tl.program_id(0) * S.block + tl.arange(0, S.block)
        for tap in tl.static_range(S.width + 1):
            found = _tap(weight, bias, channel, tap, S)
            tl.store(table + tap * S.blocks * S.block + channel, found)
    else:
        for low in steps(0, rows.length, 128):
            entry = entry_of(rows, tl.minimum(low + tl.arange(0, 128), rows.length - 1))
            new, past, drafts, _, _, source = load_entry(entry)
            span = load_span(spans.base + source * spans.slot_stride, past != 0, checks)
            report(entry, ~continues(span, past, new, drafts, checks), rows, checks)


@inline
def _emit(window: Args, taps: Args, target: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> None:
    y = taps[S.width]
    for tap in tl.static_range(S.width):
        y += window[tap].to(tl.float32) * taps[tap]
    if S.activation:
        y = silu(y, S.nvidia)
    tl.store(target, narrow(y, target.dtype.element_ty), mask)


@triton.jit
def conv(
    x: Args, out: Args, weight: Args, bias: Args, table: tl.tensor, state: Args, spans: Args,
    rows: Args, checks: Args, S: tl.constexpr,
) -> None:  # fmt: skip
    work, run = tl.program_id(0) // S.blocks, tl.arange(0, S.runs)[:, None]
    if S.short:
        entry = entry_of(rows, tl.minimum(work * S.runs + run, rows.length - 1))
        new = tl.where(work * S.runs + run < rows.length, tl.load(entry + NEW), 0)
        tile, first, saves = 0, run * 0, new > 0
    else:
        entry, tile = find_row(rows, work, 1, S.runs * S.run)
        new, first = tl.load(entry + NEW), (tile * S.runs + run) * S.run
        saves = when(tl.load(entry + SLOT) >= 0, first == 0)
    start, past = tl.load(entry + START).to(tl.int64), tl.load(entry + PAST)
    slot, source = tl.load(entry + SLOT).to(tl.int64), tl.load(entry + SOURCE).to(tl.int64)
    channel = tl.program_id(0) % S.blocks * S.block + tl.arange(0, S.block)[None, :]
    exists, count = channel < S.channels, new - first
    inputs, ring = x.base + start * x.token_stride, state.base + source * state.slot_stride
    reads = inputs + first.to(tl.int64) * x.token_stride + channel
    writes = out.base + (start + first) * out.token_stride + channel

    line: Args = ()
    taps: Args = ()
    for i in tl.static_range(1 - S.width, 0):
        line += (
            _input(
                inputs,
                x.token_stride,
                ring,
                state.cell_stride,
                first + i,
                past,
                channel,
                exists & (count > 0),
                S,
            ),
        )
    for i in tl.static_range(S.run):
        line += (tl.load(reads + x.token_stride.to(tl.int64) * i, exists & (count > i), 0.0),)
    for tap in tl.static_range(S.width + 1):
        if S.short:
            taps += (_tap(weight, bias, channel, tap, S),)
        else:
            taps += (tl.load(table + tap * S.blocks * S.block + channel),)

    own_cell = tl.program_id(0) % S.blocks * S.block // CHANNEL_TILE
    admitted = unmarked(entry, past != 0, rows, checks)
    if S.short:
        span = load_span(spans.base + source * spans.slot_stride + own_cell, past != 0, checks)
        drafts = tl.load(entry + DRAFTS)
        admitted &= continues(span, past, new, drafts, checks)
    else:
        drafts = 0

    for i in tl.static_range(S.run):
        _emit(line, taps, writes + out.token_stride.to(tl.int64) * i, exists & (count > i), S)
        line = line[1:]
    if S.short:
        for j in steps(S.run, tl.max(count)):
            window = line
            window += (tl.load(reads + x.token_stride.to(tl.int64) * j, exists & (count > j), 0.0),)
            _emit(window, taps, writes + out.token_stride.to(tl.int64) * j, exists & (count > j), S)
            line = window[1:]

    spoilt = tl.where(admitted, 0, count if S.short else tl.minimum(count, S.run))  # tokens
    if tl.max(spoilt) > 0:
        tl.debug_barrier()
        nan = narrow(tl.full(writes.shape, float("nan"), tl.float32), out.base.dtype.element_ty)
        for j in steps(0, tl.max(spoilt)):
            tl.store(writes + out.token_stride.to(tl.int64) * j, nan, exists & (spoilt > j))
        if S.short:
            report(entry, spoilt > 0, rows, checks)

    if tile == 0:
        saves = when(admitted, saves)
        # A fork copies every cell; a row in its own slot writes only its new tokens.
        saved = tl.where(saves, tl.where(slot == source, tl.minimum(new, S.cells), S.cells), 0)
        tl.debug_barrier()
        cells = own_cell + tl.arange(0, (S.block + CHANNEL_TILE - 1) // CHANNEL_TILE)[None, :]
        stored = saves & (cells * CHANNEL_TILE < S.channels)
        store_span(
            spans.base + slot * spans.slot_stride + cells, past + new, drafts, stored, checks
        )
        for age in steps(0, tl.max(saved)):
            last = first * 0 + new - 1 - age
            mask = exists & (age < saved) & (past + last >= 0)
            kept = _input(
                inputs, x.token_stride, ring, state.cell_stride, last, past, channel, mask, S
            )
            cell = (tl.maximum(past + last, 0) % S.cells).to(tl.int64)
            tl.store(
                state.base + slot * state.slot_stride + cell * state.cell_stride + channel,
                kept,
                mask,
            )
