"""The solver for a decay per head: it computes what `prefill_prepare` does, a batch ahead.

A chunk is two blocks of tokens, and A has only the overlaps within a block. The updates and the
mixes are the rows of [I; q·k^T]·(I + A)^-1, with the overlaps between the blocks in place of I's
zeros below the diagonal. From those, the carrier corrects the second block's x by the first's.
That costs it one more product, and halves the work here.

Each thread finds one row, by substitution in float32. The decays of a head factor out of the
system, and are applied after it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...common.hopper import (
    TILE,
    Shared,
    accumulator,
    announce,
    await_earlier,
    await_turn,
    barrier,
    barriers,
    of_batch,
    plain,
    reinterpret,
)
from ...common.language import Args
from ...common.ring_language import in_base2
from ..language import EPSILON, load_decays, load_steps
from .buffers import (
    BLOCK,
    HALF,
    NARROW_TILE,
    Buffers,
    broadcast,
    broadcast_four,
    described,
    fetch,
    flags,
    halves,
    hand_over,
    keep_order,
    logarithm,
    note_overshoot,
    of_chunk,
    overshoots,
    quotient,
    stack,
    threads,
    unstack,
    vectors,
)

CHUNK = gl.constexpr(32)
THREADS = gl.constexpr(threads(4))
# [chunk, kind, token], where the kinds are the updates and the mixes.
KINDS = gl.constexpr(gl.BlockedLayout([1, 1, 1], [1, 1, 32], [2, 2, 1], [2, 1, 0]))
GATES = gl.constexpr(gl.BlockedLayout([2, 1], [1, 32], [1, 1], [1, 0]))  # [chunk, token]
SWIZZLE = gl.constexpr(8)  # of the products: group g of four floats in row i lies at g ^ i % 8


class Inputs(NamedTuple):
    """What the loaders hand to the solvers, beside k and q."""

    steps: Any  # β
    sinces: Any  # the logarithm of d_i
    loaded: Any  # barriers


@gluon.jit
def allocate(S: gl.constexpr) -> Args:
    stages: gl.constexpr = S.slots + 1  # one more batch is being loaded
    buffers = Buffers(
        tokens=gl.allocate_shared_memory(gl.bfloat16, [stages, 8 * CHUNK, HALF], TILE),
        solved=gl.allocate_shared_memory(gl.bfloat16, [S.slots, 256, 32], NARROW_TILE),
        residues=gl.allocate_shared_memory(gl.bfloat16, [S.slots, 128, 32], NARROW_TILE),
        scales=vectors(S.slots, 2 * CHUNK),
        carries=vectors(stages, CHUNK),
        overshoots=flags(stages),
        filled=barriers(S.slots, 1),
        freed=barriers(stages, 1),
    )
    return buffers, Inputs(vectors(stages, CHUNK), vectors(stages, CHUNK), barriers(stages, 4))


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def load(
    x: Args, g: Args, beta: Args, buffers: Args, inputs: Args, work: Args, kind: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """One warp fetches k and β, and a second, of kind 1, fetches q and the decays."""
    source = described(x, work, S.heads // S.group, 2 * HALF, (CHUNK, HALF), TILE)
    token = gl.arange(0, 2, gl.SliceLayout(1, GATES))[:, None] * CHUNK
    token += gl.arange(0, CHUNK, gl.SliceLayout(0, GATES))[None, :]
    batch = 0
    for head in range(work.head, work.head + work.heads):
        for low in range(0, work.tokens, 2 * CHUNK):
            at, live = work.start + low + token, token < work.tokens - low
            if kind == 0:
                step = load_steps(g, beta, at, head, live)
            else:
                since = gl.associative_scan(in_base2(load_decays(g, at, head, live, 0, S)), 1, _add)
            await_earlier(buffers.freed, batch, S.slots + 1)
            arrived, tiles = of_batch(inputs.loaded, batch), of_batch(buffers.tokens, batch)
            tiles = reinterpret(tiles, gl.bfloat16, [8, CHUNK, HALF], TILE)
            mbarrier.expect(arrived, 4 * CHUNK * HALF * 2)
            for tile in gl.static_range(4):
                first, target = low + tile % 2 * CHUNK, tiles.index(2 * tile + kind)
                fetch(source, head // S.group, first, tile // 2 * HALF, target, arrived)

            if kind == 0:
                of_batch(inputs.steps, batch).store(step)
                note_overshoot(of_batch(buffers.overshoots, batch), step)
            else:
                of_batch(inputs.sinces, batch).store(since)
                of_batch(buffers.carries, batch).store(gl.exp2(since))
            announce(inputs.loaded, batch)
            batch += 1


@gluon.jit
def _start_products(tiles: Shared, chunk: gl.constexpr) -> gl.tensor:
    """[k; q]·[k; q]^T, whose diagonal holds the squared lengths."""
    total = gl.zeros([64, 64], gl.float32, accumulator(64))
    for half in gl.static_range(2):
        tile = tiles.index(2 * half + chunk)
        total = warpgroup_mma(tile, tile.permute((1, 0)), total, use_acc=half > 0, is_async=True)
    return total


@gluon.jit
def _store_products(total: gl.tensor, products: Shared, squares: Shared) -> None:
    with_keys, with_queries = halves(total)
    products.store(with_keys)
    near = gl.where(_rows(CHUNK) < CHUNK, with_keys, with_queries)  # the diagonal's blocks
    left, right = halves(near)
    near = gl.where(_rows(16) % CHUNK < 16, left, right)
    column = gl.arange(0, 16, gl.SliceLayout(0, accumulator(16)))[None, :]
    squares.store(gl.sum(gl.where(_rows(16) % 16 == column, near, 0.0), 1))


@gluon.jit
def _rows(columns: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, accumulator(columns)))[:, None]


@gluon.jit
def _by_thread(vector: Shared) -> gl.tensor:
    """Each token's entry, in the threads of both its rows."""
    x = reinterpret(vector, gl.float32, [2, 1, CHUNK], plain(3)).load(KINDS)
    x, _ = gl.broadcast(x, gl.zeros([2, 2, CHUNK], gl.float32, KINDS))
    return gl.convert_layout(x.reshape([2, 64]), THREADS, assert_trivial=True)


@gluon.jit
def _given(products: Args, thread: gl.tensor) -> Args:
    """A row of the updates starts as a unit vector, and one of the mixes as its scores so far.
    A key of the second block keeps its overlaps with the first, as the last query does its scores.

    In assembly, since the compiler would keep all the comparisons in registers.
    """
    found, own = (), thread.to(gl.float32)
    corrects = gl.where((thread >= BLOCK) & (thread < CHUNK), 2.0 * CHUNK, own)
    for j in gl.static_range(CHUNK):
        entry = gl.inline_asm_elementwise(
            """{
                .reg .f32 unit, kept;
                set.eq.f32.f32 unit, $2, $3;
                sub.sat.f32 kept, $2, $4;
                fma.rn.f32 $0, kept, $1, unit;
            }""",
            "=r,r,r,r,r", [products[j], corrects if j < BLOCK else own, j * 1.0, CHUNK + j - 1.0],
            gl.float32, is_pure=False, pack=1,
        )  # fmt: skip
        found += (entry,)
    return found


@gluon.jit
def _overlaps(products: Shared, t: gl.constexpr) -> Args:
    """k_t·k_j for the j < t of its own block."""
    found = ()
    for group in gl.static_range(t // BLOCK * BLOCK // 4, (t + 3) // 4):
        found += broadcast_four(products, t * CHUNK + 4 * (group ^ t % SWIZZLE))
    return found


@gluon.constexpr_function
def _loaded_by(t: int) -> int:
    """Steps whose overlaps are loaded when step t begins. Short steps need a longer lead."""
    steps = int(BLOCK.value)
    return min(steps, steps - t + steps // max(t, 1))


@gluon.jit
def _eliminated(row: Args, gain: gl.tensor, overlaps: Args) -> Args:
    """One step, which settles the last of a row's open entries."""
    pivot, rest = row[len(row) - 1] * gain, ()
    for j in gl.static_range(len(row) - 1):
        rest += (row[j] - pivot * overlaps[j],)
    return rest, pivot


@gluon.jit
def _substituted(row: Args, products: Shared, gains: Shared) -> Args:
    """row·(I + A)^-1·diag(gains), where A_tj = gain_t·k_t·k_j for j < t in the same block."""
    left, right, found_left, found_right, overlaps = row[:BLOCK], row[BLOCK:], (), (), ()
    upcoming = broadcast_four(gains, BLOCK - 4) + broadcast_four(gains, CHUNK - 4)
    for t in gl.static_range(BLOCK - 1, -1, -1):
        if t % 4 == 3:
            gain = upcoming
            if t > 3:
                upcoming = broadcast_four(gains, t - 7) + broadcast_four(gains, BLOCK + t - 7)
        for later in gl.static_range(BLOCK - 1 - len(overlaps), BLOCK - 1 - _loaded_by(t), -1):
            overlaps += ((_overlaps(products, later), _overlaps(products, BLOCK + later)),)
        left, pivot = _eliminated(left, gain[t % 4], overlaps[BLOCK - 1 - t][0])
        found_left = (pivot,) + found_left  # noqa: RUF005 (Triton has no starred items)
        right, pivot = _eliminated(right, gain[4 + t % 4], overlaps[BLOCK - 1 - t][1])
        found_right = (pivot,) + found_right  # noqa: RUF005
        keep_order()
    return found_left + found_right


@gluon.jit
def _by_block(columns: Args) -> gl.tensor:
    """With rows in the order [the columns' block, chunk, the row's block, kind, token]."""
    rows = stack(columns).reshape([2, 2, 2, BLOCK, 2, BLOCK]).permute(4, 0, 2, 1, 3, 5)
    return rows.reshape([256, BLOCK])


@gluon.jit
def solve(buffers: Args, inputs: Args, work: Args, own: gl.constexpr, S: gl.constexpr) -> None:
    squares, gains = vectors(1, 64).index(0), vectors(1, 64).index(0)
    origins = vectors(1, 64).index(0)
    thread = gl.arange(0, 64, gl.SliceLayout(0, THREADS))[None, :]
    mixes = thread >= CHUNK
    for batch in range(own, work.heads * work.batches, S.solvers):
        await_turn(inputs.loaded, batch)
        tiles = reinterpret(of_batch(buffers.tokens, batch), gl.bfloat16, [4, 64, HALF], TILE)
        first, second = _start_products(tiles, 0), _start_products(tiles, 1)
        await_earlier(buffers.freed, batch, S.slots)
        sinces, overshoot = of_batch(inputs.sinces, batch), overshoots(buffers, batch)
        step, since = _by_thread(of_batch(inputs.steps, batch)), _by_thread(sinces)
        total = broadcast_four(sinces, CHUNK - 4)[3]
        first, second = warpgroup_mma_wait(0, deps=[first, second])

        # The products borrow the memory of the first two pieces of their own result.
        borrowed = of_batch(buffers.solved, batch)
        swizzled: gl.constexpr = gl.SwizzledSharedLayout(4, 1, SWIZZLE, [1, 0])
        by_chunk = reinterpret(borrowed, gl.float32, [2, 64, CHUNK], swizzled)
        _store_products(first, by_chunk.index(0), of_chunk(squares, 0))
        _store_products(second, by_chunk.index(1), of_chunk(squares, 1))
        barrier()
        square = squares.load(THREADS) + EPSILON
        products = reinterpret(borrowed, gl.float32, [128, CHUNK], swizzled)
        row = products.load(gl.BlockedLayout([1, CHUNK], [32, 1], [4, 1], [1, 0]))
        row = _given(unstack(row.reshape([2, 64, CHUNK])), thread)
        scale = gl.rsqrt(square)
        gains.store(quotient(step, square))
        # Column j is yet to be multiplied by the length of k_j, and divided by d_j.
        origins.store(since - logarithm(square) / 2)
        scale = gl.where(mixes, scale * S.scale, scale)
        of_batch(buffers.scales, batch).store(scale * gl.exp2(since))
        barrier()

        row = _substituted(row, products, gains)
        origin = broadcast(origins, 0, CHUNK)
        barrier()  # every warp has read the products
        # A row that writes decays to the chunk's end, and one that reads to its own token.
        reading, decayed = since + logarithm(scale), ()
        until = gl.where(thread >= BLOCK, reading, total), gl.where(mixes, reading, total)
        for j in gl.static_range(CHUNK):  # where the row is 0, the factor must stay finite
            decayed += (row[j] * gl.exp2(gl.minimum(until[j // BLOCK] - origin[j], 127.0)),)
        hand_over(_by_block(decayed), buffers, batch, overshoot)
