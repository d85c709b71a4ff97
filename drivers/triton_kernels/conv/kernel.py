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
    blocks: int  # of channels
    block: int
    runs: int
    run: int  # tokens that are loaded before any is used; in prefill, all, and at least width - 1
    warps: int
    registers: int | None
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
def _cell(state: Args, slot: tl.tensor, position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    cell = (tl.maximum(position, 0) % S.cells).to(tl.int64)
    return state.base + slot * state.slot_stride + cell * state.cell_stride


@inline
def _input(
    x: tl.tensor, stride: tl.tensor, state: Args, source: tl.tensor, index: tl.tensor,
    past: tl.tensor, channel: tl.tensor, mask: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each run's token `index` of this step; a negative one is in the ring, or is zero."""
    base = tl.where(index >= 0, x + index * stride, _cell(state, source, past + index, S))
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
def _emit(
    window: Args,
    taps: Args,
    admitted: tl.tensor,
    target: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> None:
    y = taps[S.width]
    for tap in tl.static_range(S.width):
        y += window[tap].to(tl.float32) * taps[tap]
    if S.activation:
        y = silu(y, S.nvidia)
    tl.store(target, narrow(tl.where(admitted, y, float("nan")), target.dtype.element_ty), mask)


@inline
def _save(
    x: tl.tensor, stride: tl.tensor, state: Args, row: Args, saves: tl.tensor, channel: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """A fork copies every cell of the ring; a row in its own slot writes only its new tokens."""
    new, past, _, _, slot, source = row
    count = tl.where(saves, tl.where(slot == source, tl.minimum(new, S.cells), S.cells), 0)
    for age in steps(0, tl.max(count)):
        last = count * 0 + new - 1 - age
        mask = (channel < S.channels) & (age < count) & (past + last >= 0)
        kept = _input(x, stride, state, source, last, past, channel, mask, S)
        tl.store(_cell(state, slot, past + last, S) + channel, kept, mask)


@inline
def _span_cells(
    spans: Args, slot: tl.tensor, saves: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those of the program's channels, and which of them to store."""
    cell = tl.program_id(0) % S.blocks * S.block // CHANNEL_TILE
    cell += tl.arange(0, (S.block + CHANNEL_TILE - 1) // CHANNEL_TILE)[None, :]
    return spans.base + slot * spans.slot_stride + cell, saves & (cell * CHANNEL_TILE < S.channels)


@triton.jit
def conv_prefill(
    x: Args, out: Args, table: tl.tensor, state: Args, spans: Args, rows: Args, checks: Args,
    S: tl.constexpr,
) -> None:  # fmt: skip
    entry, tile = find_row(rows, tl.program_id(0) // S.blocks, 1, S.runs * S.run)
    row = load_entry(entry)
    new, past, _, start, slot, source = row
    first = (tile * S.runs + tl.arange(0, S.runs)[:, None]) * S.run
    channel = tl.program_id(0) % S.blocks * S.block + tl.arange(0, S.block)[None, :]
    exists, count = channel < S.channels, new - first
    inputs, stride = x.base + start * x.token_stride, x.token_stride.to(tl.int64)
    reads = inputs + first * stride + channel
    writes = out.base + (start + first) * out.token_stride + channel

    line: Args = ()
    taps: Args = ()
    for i in tl.static_range(1 - S.width, 0):
        mask = exists & (count > 0)
        line += (_input(inputs, stride, state, source, first + i, past, channel, mask, S),)
    for i in tl.static_range(S.run):
        line += (tl.load(reads + stride * i, exists & (count > i), 0.0),)
    for tap in tl.static_range(S.width + 1):
        taps += (tl.load(table + tap * S.blocks * S.block + channel),)
    admitted = unmarked(entry, past != 0, rows, checks)
    for i in tl.static_range(S.run):
        target = writes + out.token_stride.to(tl.int64) * i
        _emit(line, taps, True, target, exists & (count > i), S)
        line = line[1:]

    if admitted == 0:
        tl.debug_barrier()
        nan = narrow(tl.full(writes.shape, float("nan"), tl.float32), out.base.dtype.element_ty)
        for j in steps(0, tl.minimum(tl.max(count), S.run)):
            tl.store(writes + out.token_stride.to(tl.int64) * j, nan, exists & (count > j))
    if tile == 0:
        saves = when(admitted & (slot >= 0), first == 0)
        tl.debug_barrier()
        cells, stored = _span_cells(spans, slot, saves, S)
        store_span(cells, past + new, 0, stored, checks)
        _save(inputs, stride, state, row, saves, channel, S)


@triton.jit
def conv_decode(
    x: Args, out: Args, weight: Args, bias: Args, state: Args, spans: Args, rows: Args,
    checks: Args, S: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0) // S.blocks * S.runs + tl.arange(0, S.runs)[:, None]
    entry = entry_of(rows, tl.minimum(number, rows.length - 1))
    new, past, drafts, start, slot, source = load_entry(entry)
    new = tl.where(number < rows.length, new, 0)
    first_channel = tl.program_id(0) % S.blocks * S.block
    own_span = spans.base + source * spans.slot_stride + first_channel // CHANNEL_TILE
    channel = first_channel + tl.arange(0, S.block)[None, :]
    live = (channel < S.channels) & (new > 0)
    inputs, stride = x.base + start * x.token_stride, x.token_stride.to(tl.int64)
    writes = out.base + start * out.token_stride + channel

    line: Args = ()
    taps: Args = ()
    for i in tl.static_range(1 - S.width, 0):
        line += (tl.load(_cell(state, source, past + i, S) + channel, live & (past + i >= 0), 0.0),)
    line += (tl.load(inputs + channel, live, 0.0),)
    span = load_span(own_span, past != 0, checks)
    for tap in tl.static_range(S.width + 1):
        taps += (_tap(weight, bias, channel, tap, S),)
    admitted = continues(span, past, new, drafts, checks) & unmarked(entry, past != 0, rows, checks)
    _emit(line, taps, admitted, writes, live, S)

    saves = admitted & (new > 0)
    plain = saves & (new == 1) & (slot == source)
    tl.debug_barrier()  # every warp has read the ring and the span
    tl.store(_cell(state, slot, past, S) + channel, line[S.width - 1], live & plain)
    cells, stored = _span_cells(spans, slot, saves, S)
    store_span(cells, past + new, drafts, stored, checks)
    if tl.max(((new > 0) & ~plain).to(tl.int32)) > 0:  # drafts, forks and refusals
        for j in steps(1, tl.max(new)):
            line = line[1:] + (tl.load(inputs + stride * j + channel, live & (new > j), 0.0),)  # noqa: RUF005
            target = writes + out.token_stride.to(tl.int64) * j
            _emit(line, taps, admitted, target, live & (new > j), S)
        _save(inputs, stride, state, load_entry(entry), saves & ~plain, channel, S)
        report(entry, (new > 0) & ~admitted, rows, checks)
