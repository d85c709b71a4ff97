"""A carrier: the warpgroup that holds 64 values of the state, as two halves of [values, keys].

It computes what `prefill_kernel` does, but finds u a block of tokens at a time. In a batch whose β
are all at most 1, rounding S and x once acts as a rounding of v, which later tokens damp, so their
smaller pieces are left out. One more warp, its mover, fetches its v and stores its y.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...common.hopper import (
    TILE,
    Shared,
    accumulator,
    announce,
    async_store,
    await_turn,
    barriers,
    of_batch,
    reinterpret,
)
from ...common.language import Args
from .buffers import (
    BLOCK,
    HALF,
    Values,
    as_block,
    beside,
    described,
    fetch,
    halves,
    keep_order,
    of_chunk,
    overshoots,
    pieces,
    tile_of,
)
from .channel_solver import TILES, WRITES_TILE
from .slot import admission, initial_state, leave_state, prefetch_state

HELD_TOKENS = gl.constexpr(128)  # of v and y, which is room for half of a carrier's state too


class Chunk(NamedTuple):
    batch: Any  # among all of the program's
    index: Any  # in that batch
    turn: Any  # at the mover's rings, where each head has a turn for each chunk and one more


@gluon.jit
def allocate_values(S: gl.constexpr) -> Args:
    stages: gl.constexpr = HELD_TOKENS // S.chunk
    tiles = gl.allocate_shared_memory(gl.bfloat16, [stages, S.chunk, HALF], TILE)
    return Values(tiles, arrived=barriers(stages, 1), finished=barriers(stages, 1))


@gluon.jit
def _operands(x: gl.tensor, count: gl.constexpr, columns: gl.constexpr) -> Args:
    """Pieces of x, as left operands of a product with this many columns."""
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator(columns), k_width=2)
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
    total = gl.zeros([64, columns], gl.float32, accumulator(columns))
    for i in gl.static_range(count):
        for piece in gl.static_range(count + 1 - i):
            solved = _solved(buffers, at, block, piece, S)
            total = warpgroup_mma(operands[i], solved, total, use_acc=i + piece > 0, is_async=True)
    return total


@gluon.jit
def _updates_and_outputs(
    state: Args, values: Args, buffers: Args, at: Args, count: gl.constexpr,
    S: gl.constexpr,
) -> Args:  # fmt: skip
    """d_last·S, u and y of a chunk, from `count` pieces of S and of x."""
    batch, chunk, turn = at
    both: gl.constexpr = accumulator(2 * S.chunk)  # k's tokens, and then q's
    total = gl.zeros([64, 2 * S.chunk], gl.float32, both)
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
    await_turn(values.arrived, turn)
    v = of_batch(values.tiles, turn).permute((1, 0)).load(accumulator(S.chunk))
    scales = _row(of_batch(buffers.scales, batch), chunk, 0, 2 * S.chunk, both)
    carries = of_batch(buffers.carries, batch)
    if not S.per_channel:
        carry = _row(carries, chunk, S.chunk - 1, 1, accumulator(HALF))
    keep_order()
    known, y = halves(warpgroup_mma_wait(0, deps=[total]) * scales)
    x = v.to(gl.float32) - known

    low, high = state
    if S.per_channel:
        total = _start_block(x, buffers, at, 0, count, S)
        low *= _row(carries, chunk, 0, HALF, accumulator(HALF))
        high *= _row(carries, chunk, HALF, HALF, accumulator(HALF))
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
    state: Args, values: Args, buffers: Args, batch: gl.tensor, turn: gl.tensor, chunks: gl.tensor,
    count: gl.constexpr, S: gl.constexpr,
) -> Args:  # fmt: skip
    """The state after a batch's chunks, whose y it leaves to the mover.

    Each `count` has a loop of its own. Where both arms of a branch form the same address for the
    matrix unit, ptxas 12.8 may compute it in only one. `matrix_addresses` looks out for that.
    """
    low, high = state
    for index in range(chunks):
        at = Chunk(batch, index, turn + index)
        low, high, u, y = _updates_and_outputs((low, high), values, buffers, at, count, S)
        updates = _operands(u, 2, HALF)
        first = _start_adding(low, updates, buffers, at, 0, S)
        second = _start_adding(high, updates, buffers, at, 1, S)
        of_batch(values.tiles, at.turn).permute((1, 0)).store(y.to(gl.bfloat16))
        low, high = warpgroup_mma_wait(0, deps=[first, second])
        announce(values.finished, at.turn + 1)
    return low, high


@gluon.jit
def carry(
    values: Args, buffers: Args, work: Args, parts: Args, segment: Args, rows: Args, checks: Args,
    own: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """A state passes through the tiles of v. So for each head the mover first hears that they are
    free, and last tells the same."""
    chunks, batch, turn = gl.cdiv(work.tokens, S.chunk), 0, 0
    for head in range(work.head, work.head + work.heads):
        row = admission(parts, segment, head, own, rows, checks)
        low, high = initial_state(parts, segment, row, values.tiles, own, S)
        announce(values.finished, turn)
        if head + 1 < work.head + work.heads:
            prefetch_state(parts, row, segment.first + own * HALF, S)
        for done in range(0, chunks, 2):
            await_turn(buffers.filled, batch)
            some = gl.minimum(chunks - done, 2)
            if overshoots(buffers, batch):
                low, high = _through_batch((low, high), values, buffers, batch, turn, some, 2, S)
            else:
                low, high = _through_batch((low, high), values, buffers, batch, turn, some, 1, S)
            turn += some
            batch += 1
        await_turn(values.arrived, turn)
        turn += 1
        leave_state((low, high), parts, segment, row, values.tiles, rows, checks, own, S)


@gluon.jit
def move(
    v: Args, out: Args, values: Args, buffers: Args, work: Args, segment: Args, own: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """A program that finds M loads from past the last value, which gives zeros."""
    source = described(v, work, S.heads, S.values, (S.chunk, HALF), TILE)
    target = described(out, work, S.heads, S.values, (S.chunk, HALF), TILE)
    first, chunks = segment.first + own * HALF, gl.cdiv(work.tokens, S.chunk)
    ahead: gl.constexpr = values.tiles.shape[0] - 1
    batch, turn = 0, 0
    for head in range(work.head, work.head + work.heads):
        await_turn(values.finished, turn)
        fence_async_shared()
        for number in range(-ahead, chunks):
            if number >= 0:
                await_turn(values.finished, turn + number + 1)
                if (number % 2 == 1) | (number == chunks - 1):
                    mbarrier.arrive(of_batch(buffers.freed, batch + number // 2))
                fence_async_shared()
                if segment.emits:
                    y = as_block(of_batch(values.tiles, turn + number), target)
                    corner = [head.to(gl.int32), number * S.chunk, first]
                    async_store(target, corner, y)
                tma.store_wait(1)
            later = number + ahead
            if later < chunks:
                arrived = of_batch(values.arrived, turn + later)
                mbarrier.expect(arrived, S.chunk * HALF * 2)
                fetch(
                    source,
                    head,
                    later * S.chunk,
                    first,
                    of_batch(values.tiles, turn + later),
                    arrived,
                )
        tma.store_wait(0)
        announce(values.arrived, turn + chunks)
        batch += work.batches
        turn += chunks + 1
