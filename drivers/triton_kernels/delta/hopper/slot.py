"""Where a carrier's state comes from, and where it goes: a slot, or a segment's summary."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.checkpoint_language import load_cells, store_cells
from ...common.hopper import Shared, accumulator, barrier, reinterpret
from ...common.language import NEW, PAST, SLOT, SOURCE, Args, prefetch
from ...common.ring_language import POSITION_TILE, admits_tile, at_head, load_position
from ...common.span_language import report, store_span
from ..language import ring_cells
from ..prefill_segments import summary_size
from .buffers import HALF

# A half of the state, [values, keys], as a slot stores it, and on its way between that layout and
# an accumulator's.
STORED = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
STAGED = gl.constexpr(gl.SwizzledSharedLayout(8, 2, 4, [0, 1]))


class Row(NamedTuple):
    head: Any
    source: Any
    slot: Any
    past: Any
    end: Any
    admitted: Any


@gluon.jit
def admission(
    parts: Args, segment: Args, head: gl.tensor, own: gl.constexpr, rows: Args, checks: Args
) -> Args:
    """The row's entry, and whether it continues its source."""
    entry, first = segment.entry, gl.where(segment.maps, 0, segment.first + own * HALF)
    past = gl.load(entry + PAST)
    return Row(
        head=head,
        source=gl.load(entry + SOURCE).to(gl.int64),
        slot=gl.load(entry + SLOT).to(gl.int64),
        past=past,
        end=past + gl.load(entry + NEW),
        admitted=admits_tile(parts, entry, head, first, rows, checks),
    )


@gluon.jit
def _rearranged(x: gl.tensor, staging: Shared, layout: gl.constexpr) -> gl.tensor:
    staging = reinterpret(staging, gl.float32, [HALF, HALF], STAGED)
    barrier()
    staging.store(x)
    barrier()
    return staging.load(layout)


@gluon.jit
def _indices(half: gl.constexpr) -> Args:
    """A half's values, from the carrier's first, as a column, and its keys as a row."""
    value = gl.arange(0, HALF, gl.SliceLayout(1, accumulator(HALF)))[:, None]
    return value, half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, accumulator(HALF)))[None, :]


@gluon.jit
def _summary_tile(
    segment: Args, own: gl.constexpr, half: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    value, key = _indices(half)
    return segment.summary + ((own * HALF + value) * S.key_block + key)


@gluon.jit
def _checkpoint_tile(
    parts: Args, slot: gl.tensor, head: gl.tensor, first: gl.tensor, half: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    value = gl.arange(0, HALF, gl.SliceLayout(1, STORED))[:, None]
    key = half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, STORED))[None, :]
    return at_head(parts.state, slot, head) + first + (value + key.to(gl.int64) * S.state_stride)


@gluon.jit
def prefetch_state(parts: Args, row: Args, first: gl.tensor, S: gl.constexpr) -> None:
    """Bring the next head's checkpoint into the L2 cache."""
    key = gl.arange(0, 2 * HALF, gl.BlockedLayout([1], [32], [4], [0])).to(gl.int64)
    cells = at_head(parts.state, row.source, row.head + 1) + first + key * S.state_stride
    if row.past > 0:
        for line in gl.static_range(2):  # of each plane, or of each half of the values
            prefetch(cells + line * (S.plane_stride if S.plane_stride > 0 else HALF // 2))


@gluon.jit
def _replayed(
    state: gl.tensor, cells: Args, first: gl.tensor, half: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """After one token of the ring."""
    keys, values, decays = cells
    value, key = _indices(half)
    if S.per_channel:
        decays += key
    added = gl.load(values + first + value) * gl.load(keys + key).to(gl.float32)
    return state * gl.exp(gl.load(decays)) + added


@gluon.jit
def _source_state(
    parts: Args, row: Args, first: gl.tensor, staging: Shared, S: gl.constexpr
) -> Args:
    """The source's checkpoint, with its ring replayed up to `past`. For a refused row, NaN."""
    stored = ()
    for half in gl.static_range(2):
        cells = _checkpoint_tile(parts, row.source, row.head, first, half, S)
        stored += (load_cells(cells, row.past > 0, S),)
    position = load_position(parts, row.source, row.head, first, row.past, S)
    stored = [gl.where(row.admitted, half, float("nan")) for half in stored]
    low, high = [_rearranged(half, staging, accumulator(HALF)) for half in stored]
    if not S.bare:
        for at in range(gl.where(row.admitted, position, row.past), row.past):
            ring = ring_cells(parts, row.source, row.head, at, S)
            low, high = _replayed(low, ring, first, 0, S), _replayed(high, ring, first, 1, S)
    return low, high


@gluon.jit
def _identity(row: gl.tensor, half: gl.constexpr) -> gl.tensor:
    value, key = _indices(half)
    return (row + value == key).to(gl.float32)


@gluon.jit
def initial_state(
    parts: Args, segment: Args, row: Args, staging: Shared, own: gl.constexpr, S: gl.constexpr
) -> Args:
    first = segment.first + own * HALF
    if segment.opens:
        low, high = _source_state(parts, row, first, staging, S)
    elif segment.resumes:
        low = gl.load(_summary_tile(segment, own, 0, S) - summary_size(S))
        high = gl.load(_summary_tile(segment, own, 1, S) - summary_size(S))
    else:  # zeros for B, and rows of the identity for M
        low, high = _identity(first - S.values, 0), _identity(first - S.values, 1)
    return low, high


@gluon.jit
def _store_checkpoint(
    state: Args, parts: Args, row: Args, first: gl.tensor, staging: Shared,
    checks: Args, S: gl.constexpr,
) -> None:  # fmt: skip
    """With its position and its span."""
    for half in gl.static_range(2):
        cells = _checkpoint_tile(parts, row.slot, row.head, first, half, S)
        store_cells(cells, _rearranged(state[half], staging, STORED), row.admitted, S)
    cell = gl.arange(0, HALF // POSITION_TILE, gl.BlockedLayout([1], [32], [4], [0]))
    cell += first // POSITION_TILE
    if not S.bare:
        gl.store(at_head(parts.position, row.slot, row.head) + cell, row.end)
    store_span(at_head(parts.span, row.slot, row.head) + cell, row.end, 0, cell >= 0, checks)


@gluon.jit
def leave_state(
    state: Args, parts: Args, segment: Args, row: Args, staging: Shared, rows: Args, checks: Args,
    own: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    first = segment.first + own * HALF
    if segment.closes:
        if row.admitted:
            _store_checkpoint(state, parts, row, first, staging, checks, S)
        else:
            report(segment.entry, row.admitted == 0, rows, checks)
    elif not segment.resumes:
        for half in gl.static_range(2):
            gl.store(_summary_tile(segment, own, half, S), state[half])
