"""The mover: the warp that brings the carrier its inputs and takes away its results.

They share a ring of tiles. In each turn the carrier takes what the mover has put in a tile, and
leaves its result there. For a batch those are v and y. Before a head's batches come `S.state_turns`
turns that bring its checkpoint and take away the last head's state, so the ring never runs empty.
A segment has those only at the ends of its row.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ...common.hopper import TILE, async_load, async_store, await_turn, barriers, of_batch
from ...common.language import PAST, SLOT, SOURCE, Args
from .buffers import Descriptor, Values, as_block, cell_layout, described, fetch, flags, is_set


class Turn(NamedTuple):
    number: Any  # among all of the program's
    head: Any
    batch: Any  # of that head. The turns of its state count up to 0.


class Checkpoints(NamedTuple):
    cells: Any
    source: Any
    slot: Any
    until: Any  # the heads before this one start from the source's


@gluon.jit
def allocate_values(S: gl.constexpr) -> Args:
    return Values(
        tiles=gl.allocate_shared_memory(gl.bfloat16, [S.tiles, 2 * S.chunk, S.value_block], TILE),
        kept=flags(S.tiles),
        arrived=barriers(S.tiles, 1),
        finished=barriers(S.tiles, 1),
    )


@gluon.jit
def _next(turn: Args, work: Args, S: gl.constexpr) -> Args:
    last = turn.batch == work.batches - 1
    batch = gl.where(last, -S.state_turns, turn.batch + 1)
    return Turn(turn.number + 1, turn.head + last.to(gl.int32), batch)


@gluon.jit
def _checkpoints(state: Args, work: Args, segment: Args, S: gl.constexpr) -> Args:
    """They are [slots, heads, planes, keys, values]. A tile takes all planes of some keys."""
    source, slot = gl.load(segment.entry + SOURCE), gl.load(segment.entry + SLOT)
    continues = segment.opens & (gl.load(segment.entry + PAST) > 0)
    planes: gl.constexpr = 2 if S.plane_stride > 0 else 1
    plane_stride: gl.constexpr = S.plane_stride if planes == 2 else S.keys * S.state_stride
    cells = tma.make_tensor_descriptor(
        state.base,
        shape=[gl.maximum(source, slot) + 1, S.heads, planes, S.keys, S.values],
        strides=[state.slot_stride, state.head_stride, plane_stride, S.state_stride, 1],
        block_shape=[1, 1, planes, S.keys // S.state_turns, S.value_block],
        layout=cell_layout(state.base.dtype.element_ty, 5),
    )
    until = gl.where(continues, work.head + work.heads, 0).to(gl.int32)
    return Checkpoints(cells, source, slot, until)


@gluon.jit
def _first_key(turn: Args, S: gl.constexpr) -> gl.tensor:
    return S.keys + turn.batch * (S.keys // S.state_turns)


@gluon.jit
def _bring_checkpoint(
    turn: Args, values: Args, checkpoints: Args, first: gl.tensor, S: gl.constexpr
) -> None:
    tile, arrived = of_batch(values.tiles, turn.number), of_batch(values.arrived, turn.number)
    if turn.head < checkpoints.until:
        corner = [checkpoints.source, turn.head, 0, _first_key(turn, S), first]
        mbarrier.expect(arrived, 2 * tile.numel)
        async_load(checkpoints.cells, corner, arrived, as_block(tile, checkpoints.cells))
    else:
        mbarrier.arrive(arrived)


@gluon.jit
def _take_state(
    turn: Args, values: Args, checkpoints: Args, first: gl.tensor, S: gl.constexpr
) -> None:
    if is_set(of_batch(values.kept, turn.number)):
        tile = as_block(of_batch(values.tiles, turn.number), checkpoints.cells)
        corner = [checkpoints.slot, turn.head - 1, 0, _first_key(turn, S), first]
        async_store(checkpoints.cells, corner, tile)


@gluon.jit
def _bring_values(
    turn: Args, values: Args, inputs: Descriptor, first: gl.tensor, S: gl.constexpr
) -> None:
    """A program that finds M loads from past the last value, which gives zeros."""
    tile, arrived = of_batch(values.tiles, turn.number), of_batch(values.arrived, turn.number)
    mbarrier.expect(arrived, 2 * tile.numel)
    fetch(inputs, turn.head, turn.batch * 2 * S.chunk, first, tile, arrived)


@gluon.jit
def _take_outputs(
    turn: Args, values: Args, outputs: Descriptor, first: gl.tensor, S: gl.constexpr
) -> None:
    tile = as_block(of_batch(values.tiles, turn.number), outputs)
    async_store(outputs, [turn.head, turn.batch * 2 * S.chunk, first], tile)


@gluon.jit
def move(
    v: Args, out: Args, state: Args, values: Args, work: Args, segment: Args, S: gl.constexpr
) -> None:
    """It keeps a whole ring ahead of the carrier, and fills a tile once its result has left."""
    first = segment.first
    exchanges = work.heads - 1 + segment.opens.to(gl.int32) + segment.closes.to(gl.int32)
    turns = work.heads * work.batches + exchanges * S.state_turns
    opening = gl.where(segment.opens, -S.state_turns, 0)
    leaving = Turn(gl.to_tensor(0), work.head.to(gl.int32), opening)
    coming = leaving
    if S.state_turns > 0:  # These loads run while the other descriptors are built.
        checkpoints = _checkpoints(state, work, segment, S)
        while (coming.batch < 0) & (coming.number < min(S.tiles, S.state_turns)):
            _bring_checkpoint(coming, values, checkpoints, first, S)
            coming = _next(coming, work, S)
    inputs = described(v, work, S.heads, S.values, (2 * S.chunk, S.value_block), TILE)
    outputs = described(out, work, S.heads, S.values, (2 * S.chunk, S.value_block), TILE)
    while leaving.number < turns:
        if coming.number >= S.tiles:
            await_turn(values.finished, leaving.number)
            fence_async_shared()
            if leaving.batch >= 0:
                if segment.emits:
                    _take_outputs(leaving, values, outputs, first, S)
            elif S.state_turns > 0:
                _take_state(leaving, values, checkpoints, first, S)
            leaving = _next(leaving, work, S)
        if coming.number < turns:
            tma.store_wait(0)
            if coming.batch >= 0:
                _bring_values(coming, values, inputs, first, S)
            elif S.state_turns > 0:
                _bring_checkpoint(coming, values, checkpoints, first, S)
        coming = _next(coming, work, S)
    tma.store_wait(0)
