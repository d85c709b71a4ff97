"""The carrier: a warpgroup for each 64 values, holding the state as two halves of [values, keys].

It computes what `prefill_kernel` does, but finds u a block of tokens at a time. In a batch whose β
are all at most 1, rounding S and x once acts as a rounding of v, which later tokens damp, so their
smaller pieces are left out.

Its warpgroups are one partition, so that they share their instructions. Those of the whole pipeline
barely fit a processor's cache, and a copy for each warpgroup costs a tenth of the speed.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...common.hopper import TILE, Shared, accumulator, announce, await_turn, of_batch, reinterpret
from ...common.language import Args
from .buffers import (
    BLOCK,
    HALF,
    beside,
    halves,
    keep_order,
    of_chunk,
    overshoots,
    packed,
    pieces,
    tile_of,
    unpacked,
)
from .channel_solver import TILES, WRITES_TILE
from .slot import admission, close_row, exchange, source_state, store_summary, summary_state


class Chunk(NamedTuple):
    batch: Any  # among all of the program's
    index: Any  # in that batch


@gluon.jit
def _operands(x: gl.tensor, count: gl.constexpr, columns: gl.constexpr) -> Args:
    """Pieces of x, as left operands of a product with this many columns."""
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator(columns, gl.num_warps()), k_width=2)
    return [gl.convert_layout(piece, layout, assert_trivial=True) for piece in pieces(x, count)]


@gluon.jit
def _row(
    vector: Shared, chunk: gl.tensor, first: gl.constexpr, size: gl.constexpr, layout: gl.constexpr
) -> gl.tensor:
    return of_chunk(vector, chunk).slice(first, size).load(gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _tiles(
    buffers: Args, batch: gl.tensor, part: gl.constexpr, rows: gl.constexpr, S: gl.constexpr
) -> Shared:
    """A batch's tokens, in tiles of this many rows. Only a decay per channel has several parts."""
    if S.per_channel:
        tokens = buffers.tokens.index(batch % S.slots * TILES + part)
    else:
        tokens = of_batch(buffers.tokens, batch)
    return reinterpret(tokens, gl.bfloat16, [8 * S.chunk // rows, rows, HALF], TILE)


@gluon.jit
def _solved(
    buffers: Args, at: Args, block: gl.constexpr, piece: gl.constexpr, S: gl.constexpr
) -> Shared:
    """[a block's tokens, 32 for that block and for each one after it]"""
    held = of_batch(buffers.residues if piece == 2 else buffers.solved, at.batch)
    if S.per_channel:
        tile = tile_of(held, piece % 2 * 2 + at.index, BLOCK, 32)
    elif block == 0:
        tile = tile_of(held, piece % 2 * 4 + at.index, 64, BLOCK).permute((1, 0))
    else:  # past the first block's tiles, and past the zeros for the tokens before this block
        tile = tile_of(held, piece % 2 * 8 + 5 + 2 * at.index, 32, BLOCK).permute((1, 0))
    return tile


@gluon.jit
def _start_block(
    x: gl.tensor, buffers: Args, at: Args, block: gl.constexpr, count: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """A block's u and its part of its own y; then its parts of the next block's k·S and y."""
    columns: gl.constexpr = 2 * (S.chunk - block * BLOCK)
    operands = _operands(x, count, columns)
    total = gl.zeros([S.value_block, columns], gl.float32, accumulator(columns, S.warps))
    for i in gl.static_range(count):
        for piece in gl.static_range(count + 1 - i):
            solved = _solved(buffers, at, block, piece, S)
            total = warpgroup_mma(operands[i], solved, total, use_acc=i + piece > 0, is_async=True)
    return total


@gluon.jit
def _updates_and_outputs(
    state: Args, v: gl.tensor, buffers: Args, at: Args, count: gl.constexpr, S: gl.constexpr
) -> Args:
    """d_last·S, u and y of a chunk, from `count` pieces of S and of x."""
    batch, chunk = at
    both: gl.constexpr = accumulator(2 * S.chunk, S.warps)  # k's tokens, and then q's
    total = gl.zeros([S.value_block, 2 * S.chunk], gl.float32, both)
    for half in gl.static_range(2):
        old = _operands(state[half], count, 2 * S.chunk)
        reads = _tiles(buffers, batch, 0, 2 * S.chunk, S).index(2 * half + chunk).permute((1, 0))
        total = warpgroup_mma(old[0], reads, total, use_acc=half > 0, is_async=True)
        if count == 2:
            total = warpgroup_mma(old[1], reads, total, is_async=True)
            if S.per_channel:
                rest = _tiles(buffers, batch, 1, 2 * S.chunk, S).index(2 * half + chunk)
                total = warpgroup_mma(old[0], rest.permute((1, 0)), total, is_async=True)
            total = warpgroup_mma_wait(0, deps=[total])  # four pieces at once would spill
    scales = _row(of_batch(buffers.scales, batch), chunk, 0, 2 * S.chunk, both)
    carries = of_batch(buffers.carries, batch)
    if not S.per_channel:
        carry = _row(carries, chunk, S.chunk - 1, 1, accumulator(HALF, S.warps))
    keep_order()
    known, y = halves(warpgroup_mma_wait(0, deps=[total]) * scales)
    x = v.to(gl.float32) - known

    low, high = state
    if S.per_channel:
        total = _start_block(x, buffers, at, 0, count, S)
        low *= _row(carries, chunk, 0, HALF, accumulator(HALF, S.warps))
        high *= _row(carries, chunk, HALF, HALF, accumulator(HALF, S.warps))
        total, low, high = warpgroup_mma_wait(0, deps=[total, low, high])
        u, mixed = halves(total)
    else:
        early, late = halves(x)
        first = _start_block(early, buffers, at, 0, count, S)
        first, low = warpgroup_mma_wait(0, deps=[first, low * carry])
        own, passed = [halves(block) for block in halves(first)]
        second = _start_block(late - passed[0], buffers, at, 1, count, S)
        second, high = warpgroup_mma_wait(0, deps=[second, high * carry])
        last = halves(second)
        u, mixed = beside(own[0], last[0]), beside(own[1], passed[1] + last[1])
    return low, high, u, y + mixed


@gluon.jit
def _start_adding(
    state: gl.tensor, u: Args, buffers: Args, at: Args, half: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """S + k^T·u, for half of the keys."""
    writes, tile = _tiles(buffers, at.batch, WRITES_TILE, S.chunk, S), 4 * half + 2 * at.index
    total = warpgroup_mma(u[0], writes.index(tile), state, is_async=True)
    if S.per_channel:
        total = warpgroup_mma(u[0], writes.index(tile + 1), total, is_async=True)
    return warpgroup_mma(u[1], writes.index(tile), total, is_async=True)


@gluon.jit
def _through_batch(
    state: Args, tile: Shared, buffers: Args, batch: gl.tensor, chunks: gl.tensor,
    count: gl.constexpr, S: gl.constexpr,
) -> Args:  # fmt: skip
    """The state after a batch's chunks, whose y it leaves in the tile of their v.

    Each `count` has a loop of its own. Where both arms of a branch form the same address for the
    matrix unit, ptxas 12.8 may compute it in only one. `matrix_addresses` looks out for that.
    """
    low, high = state
    tile = tile.permute((1, 0))
    v, later = halves(packed(tile.load(accumulator(2 * S.chunk, S.warps))))
    for index in range(chunks):  # Each y joins the queue that the v leave.
        at = Chunk(batch, index)
        low, high, u, y = _updates_and_outputs((low, high), unpacked(v), buffers, at, count, S)
        updates = _operands(u, 2, HALF)
        first = _start_adding(low, updates, buffers, at, 0, S)
        second = _start_adding(high, updates, buffers, at, 1, S)
        v, later = later, packed(y.to(gl.bfloat16))
        low, high = warpgroup_mma_wait(0, deps=[first, second])
    tile.store(unpacked(beside(gl.where(chunks == 1, later, v), later)))
    return low, high


@gluon.jit
def _through_head(
    state: Args, values: Args, buffers: Args, work: Args, batch: gl.tensor, turn: gl.tensor,
    S: gl.constexpr,
) -> Args:  # fmt: skip
    """`batch` and `turn` are its first."""
    low, high = state
    chunks = gl.cdiv(work.tokens, S.chunk)
    for done in range(0, chunks, 2):
        await_turn(values.arrived, turn)
        await_turn(buffers.filled, batch)
        tile, some = of_batch(values.tiles, turn), gl.minimum(chunks - done, 2)
        if overshoots(buffers, batch):
            low, high = _through_batch((low, high), tile, buffers, batch, some, 2, S)
        else:
            low, high = _through_batch((low, high), tile, buffers, batch, some, 1, S)
        announce(buffers.freed, batch)
        mbarrier.arrive(of_batch(values.finished, turn))  # after the barrier of `announce`
        batch, turn = batch + 1, turn + 1
    return low, high


@gluon.jit
def carry(
    values: Args, buffers: Args, work: Args, parts: Args, segment: Args, rows: Args, checks: Args,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """The loop goes round once more than there are heads, to give the mover the last state. Only a
    whole row has several."""
    low, high = summary_state(segment, S)
    kept, turn = False, 0
    for number in range(work.heads + 1):
        head = work.head + gl.minimum(number, work.heads - 1)
        row = admission(parts, segment, head, rows, checks, S)
        if S.state_turns > 0 and gl.where(number == 0, segment.opens, segment.closes):
            stored: gl.constexpr = parts.state.base.dtype.element_ty
            low, high = halves(exchange(beside(low, high), kept, values, turn, stored, S))
            turn += S.state_turns
        if number < work.heads:
            if segment.opens:
                low, high = source_state((low, high), parts, segment, row, S)
            batch = number * work.batches
            low, high = _through_head((low, high), values, buffers, work, batch, turn, S)
            kept, turn = row.admitted, turn + work.batches
            if segment.closes:
                close_row((low, high), parts, segment, row, rows, checks, S)
    if (segment.closes | segment.resumes) == 0:
        store_summary((low, high), segment, S)
