"""Where the carrier's state comes from, and where it goes: a slot, or a segment's summary."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.checkpoint_language import bits_of, first_plane, joined, load_cells, store_cells
from ...common.hopper import (
    Shared,
    accumulator,
    announce,
    await_turn,
    barrier,
    of_batch,
    reinterpret,
)
from ...common.language import NEW, PAST, SLOT, SOURCE, Args
from ...common.ring_language import POSITION_TILE, admits_tile, at_head, load_position
from ...common.span_language import report, store_span
from ..language import ring_cells
from ..prefill_segments import summary_size
from .buffers import HALF, beside, cell_layout, halves, set_flag


class Row(NamedTuple):
    head: Any
    source: Any
    slot: Any
    past: Any
    end: Any
    position: Any  # the tokens in the source's checkpoint
    admitted: Any


@gluon.jit
def admission(
    parts: Args, segment: Args, head: gl.tensor, rows: Args, checks: Args, S: gl.constexpr
) -> Args:
    """The row's entry, and whether it continues its source."""
    entry, first = segment.entry, gl.where(segment.maps, 0, segment.first)
    past, source = gl.load(entry + PAST), gl.load(entry + SOURCE).to(gl.int64)
    return Row(
        head=head,
        source=source,
        slot=gl.load(entry + SLOT).to(gl.int64),
        past=past,
        end=past + gl.load(entry + NEW),
        position=load_position(parts, source, head, first, past, S),
        admitted=admits_tile(parts, entry, head, first, rows, checks),
    )


@gluon.jit
def _swapped(state: gl.tensor, tile: Shared, dtype: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """The keys of a checkpoint that a tile held. It now holds these."""
    keys: gl.constexpr = state.shape[1]
    if S.plane_stride > 0:
        cells = tile.permute((1, 0))
        planes = halves(cells.load(accumulator(2 * keys, S.warps)).to(gl.int16, bitcast=True))
        bits = bits_of(state)
        cells.store(beside(first_plane(bits), bits.to(gl.int16)).to(gl.bfloat16, bitcast=True))
        brought = joined(planes[0], planes[1])
    else:
        cells = reinterpret(tile, dtype, [keys, S.value_block], cell_layout(dtype, 2))
        brought = cells.permute((1, 0)).load(accumulator(keys, S.warps)).to(gl.float32)
        cells.permute((1, 0)).store(state.to(dtype))
    return brought


@gluon.jit
def exchange(
    state: gl.tensor, kept: gl.tensor, values: Args, turn: gl.tensor, dtype: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Give the mover some keys of a state, to store if `kept`, for those that it has brought."""
    turns: gl.constexpr = state.shape[1] * S.state_turns // S.keys
    if turns > 1:
        left, right = halves(state)
        left = exchange(left, kept, values, turn, dtype, S)
        brought = beside(left, exchange(right, kept, values, turn + turns // 2, dtype, S))
    else:
        await_turn(values.arrived, turn)
        brought = _swapped(state, of_batch(values.tiles, turn), dtype, S)
        set_flag(of_batch(values.kept, turn), kept)
        announce(values.finished, turn)
    return brought


@gluon.jit
def _indices(half: gl.constexpr, S: gl.constexpr) -> Args:
    """A half's values, from the carrier's first, as a column, and its keys as a row."""
    layout: gl.constexpr = accumulator(HALF, S.warps)
    value = gl.arange(0, S.value_block, gl.SliceLayout(1, layout))[:, None]
    return value, half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _summary_tile(segment: Args, half: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    value, key = _indices(half, S)
    return segment.summary + (value * S.key_block + key)


@gluon.jit
def _checkpoint_tile(
    parts: Args, slot: gl.tensor, head: gl.tensor, first: gl.tensor, half: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    value, key = _indices(half, S)
    return at_head(parts.state, slot, head) + first + (value + key.to(gl.int64) * S.state_stride)


@gluon.jit
def _replayed(
    state: gl.tensor, cells: Args, first: gl.tensor, half: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """After one token of the ring."""
    keys, values, decays = cells
    value, key = _indices(half, S)
    if S.per_channel:
        decays += key
    added = gl.load(values + first + value) * gl.load(keys + key).to(gl.float32)
    return state * gl.exp(gl.load(decays)) + added


@gluon.jit
def source_state(brought: Args, parts: Args, segment: Args, row: Args, S: gl.constexpr) -> Args:
    """The source's checkpoint, with its ring replayed up to `past`. For a refused row, NaN."""
    first = segment.first
    stored, otherwise = (), gl.where(row.admitted, 0.0, float("nan"))
    for half in gl.static_range(2):
        found = brought[half]
        if S.state_turns == 0:
            cells = _checkpoint_tile(parts, row.source, row.head, first, half, S)
            found = load_cells(cells, row.past > 0, S)
        stored += (gl.where(row.admitted & (row.past > 0), found, otherwise),)
    low, high = stored
    if not S.bare:
        for at in range(gl.where(row.admitted, row.position, row.past), row.past):
            ring = ring_cells(parts, row.source, row.head, at, S)
            low, high = _replayed(low, ring, first, 0, S), _replayed(high, ring, first, 1, S)
    return low, high


@gluon.jit
def _identity(row: gl.tensor, half: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    value, key = _indices(half, S)
    return (row + value == key).to(gl.float32)


@gluon.jit
def summary_state(segment: Args, S: gl.constexpr) -> Args:
    """What a segment starts from, unless it is a row's first."""
    if segment.resumes:
        low = gl.load(_summary_tile(segment, 0, S) - summary_size(S))
        high = gl.load(_summary_tile(segment, 1, S) - summary_size(S))
    else:  # zeros for B, and rows of the identity for M
        row = segment.first - S.values
        low, high = _identity(row, 0, S), _identity(row, 1, S)
    return low, high


@gluon.jit
def store_summary(state: Args, segment: Args, S: gl.constexpr) -> None:
    for half in gl.static_range(2):
        gl.store(_summary_tile(segment, half, S), state[half])


@gluon.jit
def _store_checkpoint(
    state: Args, parts: Args, row: Args, first: gl.tensor, checks: Args, S: gl.constexpr
) -> None:
    """Its position and its span; and the state too, unless that goes to the mover."""
    if S.state_turns == 0:
        for half in gl.static_range(2):
            cells = _checkpoint_tile(parts, row.slot, row.head, first, half, S)
            store_cells(cells, state[half], row.admitted, S)
    barrier()  # every warp has read the old ones
    cell = gl.arange(0, S.value_block // POSITION_TILE, gl.BlockedLayout([1], [32], [S.warps], [0]))
    cell += first // POSITION_TILE
    if not S.bare:
        gl.store(at_head(parts.position, row.slot, row.head) + cell, row.end)
    store_span(at_head(parts.span, row.slot, row.head) + cell, row.end, 0, cell >= 0, checks)


@gluon.jit
def close_row(
    state: Args, parts: Args, segment: Args, row: Args, rows: Args, checks: Args, S: gl.constexpr
) -> None:
    if row.admitted:
        _store_checkpoint(state, parts, row, segment.first, checks, S)
    else:
        report(segment.entry, row.admitted == 0, rows, checks)
