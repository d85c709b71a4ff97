"""The solver for a decay per channel: it computes what `prefill_prepare` does, a batch ahead.

A thread owns two channels of a chunk. Where decays are moderate and no β is above 1, the matrix
unit finds the product of each pair of tokens. Otherwise a thread decays the keys so far token by
token, so gates of any strength stay in range, and takes its share of each product in float32. One
more warp finishes the batch: each of its threads finds one column of the updates and the mixes by
substitution.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...common.arguments import Tokens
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
from ...common.language import LOG2E, Args
from ..language import EPSILON, load_steps
from .buffers import (
    HALF,
    NARROW_TILE,
    Buffers,
    broadcast,
    described,
    fetch,
    flags,
    halves,
    hand_over,
    is_set,
    keep_order,
    note_overshoot,
    overshoots,
    pieces,
    quotient,
    set_flag,
    stack,
    threads,
    unstack,
    vectors,
    widened,
)

CHUNK = gl.constexpr(16)
THREADS, COLUMNS = gl.constexpr(threads(4)), gl.constexpr(threads(1))
# A slot's tiles: two pieces of the reads above the queries, then two pieces of the writes.
WRITES_TILE, TILES = gl.constexpr(2), gl.constexpr(3)
CHANNELS = gl.constexpr(gl.BlockedLayout([1, 16, 2], [1, 1, 32], [2, 1, 2], [2, 1, 0]))
HALVES = gl.constexpr(gl.BlockedLayout([1, 1, 16, 2], [1, 1, 1, 32], [2, 2, 1, 1], [3, 2, 1, 0]))
ROUND = gl.constexpr(32)  # sums that the threads of a chunk add up at a time
# Within these bounds on d_last and on the square of a key's entry, k/d fits a float32.
LEAST_CARRY, LARGEST_SQUARE = gl.constexpr(2.0**-100), gl.constexpr(2.0**40)
SHARES = gl.constexpr(gl.BlockedLayout([1, 4, 1], [1, 2, 16], [2, 1, 2], [2, 1, 0]))
EXCHANGE = gl.constexpr(gl.SwizzledSharedLayout(4, 1, 8, [2, 1, 0]))
SUMS = gl.constexpr(gl.SliceLayout(1, SHARES))
STEPS = gl.constexpr(gl.BlockedLayout([2, 1], [1, 32], [1, 1], [1, 0]))
LINES = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=16))


class Inputs(NamedTuple):
    """The one batch that the loader has ready, and what the solver leaves to be finished."""

    queries: Any
    keys: Any
    gates: Any  # in halves of a float32, of which 16-bit gates fill each token's first 128
    gate_code: Any
    steps: Any  # β, twice
    loaded: Any  # barriers
    taken: Any
    pairs: Any  # per slot: rounds of their products, as `_place` orders them
    factored: Any  # whether the matrix unit found those
    gains: Any  # β·r²
    scaled_steps: Any  # β·r
    summed: Any  # barriers


@gluon.jit
def allocate(g: Args, S: gl.constexpr) -> Args:
    buffers = Buffers(
        tokens=gl.allocate_shared_memory(gl.bfloat16, [S.slots * TILES, 8 * CHUNK, HALF], TILE),
        solved=gl.allocate_shared_memory(gl.bfloat16, [S.slots, 4 * CHUNK, 32], NARROW_TILE),
        residues=gl.allocate_shared_memory(gl.bfloat16, [S.slots, 2 * CHUNK, 32], NARROW_TILE),
        scales=vectors(S.slots, 2 * CHUNK),
        carries=vectors(S.slots, 2 * HALF),
        overshoots=flags(S.slots + 2),  # the loader writes these, up to two batches ahead
        filled=barriers(S.slots, 1),
        freed=barriers(S.slots, 1),
    )
    inputs = Inputs(
        queries=gl.allocate_shared_memory(gl.bfloat16, [2 * CHUNK, 2 * HALF], LINES),
        keys=gl.allocate_shared_memory(gl.bfloat16, [2 * CHUNK, 2 * HALF], LINES),
        gates=gl.allocate_shared_memory(gl.int16, [2 * CHUNK, 4 * HALF], LINES),
        gate_code=g.given.code,
        steps=vectors(1, 2 * CHUNK).index(0),
        loaded=barriers(1, 2),
        taken=barriers(1, 1),
        pairs=vectors(S.slots * CHUNK, ROUND),
        factored=flags(S.slots),
        gains=vectors(S.slots, ROUND),
        scaled_steps=vectors(S.slots, ROUND),
        summed=barriers(S.slots, 1),
    )
    return buffers, inputs


@gluon.jit
def _round(inputs: Args, batch: gl.tensor, number: gl.constexpr, S: gl.constexpr) -> Shared:
    return inputs.pairs.index(batch % S.slots * CHUNK + number)


@gluon.constexpr_function
def _place(i: int, of_query: int, factored: bool) -> int:
    """Of d_i0·k_i·k_0, or of d_i0·q_i·k_0. Token by token, only the pairs with j ≤ i are found."""
    return (2 * i + of_query) * CHUNK.value if factored else (i + of_query) * i


@gluon.jit
def load(
    q: Args, k: Args, g: Args, beta: Args, buffers: Args, inputs: Args, work: Args, S: gl.constexpr
) -> None:
    queries = described(q, work, S.heads // S.group, 2 * HALF, (2 * CHUNK, 2 * HALF), LINES)
    keys = described(k, work, S.heads // S.group, 2 * HALF, (2 * CHUNK, 2 * HALF), LINES)
    given, words = g.given, gl.where(g.given.code == 0, 2, 1)
    in_words = Tokens(given.base, given.token_stride * words, given.head_stride * words)
    gates = described(in_words, work, S.heads, 2 * HALF * words, (2 * CHUNK, 4 * HALF), LINES)
    token = gl.arange(0, 2, gl.SliceLayout(1, STEPS))[:, None] * CHUNK
    token += gl.arange(0, 2 * CHUNK, gl.SliceLayout(0, STEPS))[None, :] % CHUNK
    arrived, batch = inputs.loaded.index(0), 0
    for head in range(work.head, work.head + work.heads):
        for low in range(0, work.tokens, 2 * CHUNK):
            await_earlier(inputs.taken, batch, 1)
            mbarrier.expect(arrived, 2 * (2 * inputs.keys.numel + inputs.gates.numel))
            fetch(queries, head // S.group, low, 0, inputs.queries, arrived)
            fetch(keys, head // S.group, low, 0, inputs.keys, arrived)
            fetch(gates, head, low, 0, inputs.gates, arrived)
            step = load_steps(g, beta, work.start + low + token, head, token < work.tokens - low)
            inputs.steps.store(step)
            note_overshoot(of_batch(buffers.overshoots, batch), step)
            announce(inputs.loaded, batch)
            batch += 1


@gluon.jit
def _columns(x: gl.tensor) -> Args:
    """Of [chunk, token, channel]: each token's even channel, then each token's odd one."""
    return unstack(x.permute(0, 2, 1).reshape([2, 64, 2 * CHUNK]))


@gluon.jit
def _tiles(columns: Args) -> gl.tensor:
    """The inverse of `_columns`, as [chunk, half, token, channel]."""
    tiles = stack(columns).reshape([2, 2, HALF, CHUNK]).permute(0, 1, 3, 2)
    return gl.convert_layout(tiles, HALVES, assert_trivial=True)


@gluon.jit
def _above(upper: gl.tensor, lower: gl.tensor) -> gl.tensor:
    return gl.join(upper, lower).permute(1, 0, 4, 2, 3).reshape([8 * CHUNK, HALF])


@gluon.jit
def _taken(lines: Shared, dtype: gl.constexpr) -> gl.tensor:
    width: gl.constexpr = lines.shape[1] * 16 // dtype.primitive_bitwidth
    lines = reinterpret(lines, dtype, [2, CHUNK, width], plain(3))
    return lines.slice(0, 2 * HALF, dim=2).load(CHANNELS)


@gluon.jit
def _take_decays(inputs: Args) -> gl.tensor:
    """Each token's own."""
    if inputs.gate_code == 0:
        gate = _taken(inputs.gates, gl.float32)
    elif inputs.gate_code == 1:
        gate = _taken(inputs.gates, gl.bfloat16).to(gl.float32)
    else:
        gate = _taken(inputs.gates, gl.float16).to(gl.float32)
    return gl.exp2(gate * LOG2E)


@gluon.jit
def _exchanged(shares: Args, exchange: Shared) -> gl.tensor:
    """Each thread gives a share of every sum, and takes half of the shares of one sum."""
    exchange.store(stack(shares))
    barrier()
    taken = exchange.load(SHARES)
    keep_order()  # the next round's products hide the wait for these
    return taken


@gluon.jit
def _added_up(taken: gl.tensor) -> gl.tensor:
    """In four short chains, not one long one."""
    chains = gl.sum(taken.reshape([2, 8, 2, 4, ROUND]), 1)
    return gl.convert_layout(gl.sum(gl.sum(chains, 2), 1), SUMS, assert_trivial=True)


@gluon.jit
def _product(a: Args, i: gl.constexpr, even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    return a[i] * even + a[CHUNK + i] * odd


@gluon.jit
def _tile(buffers: Args, batch: gl.tensor, number: gl.constexpr, S: gl.constexpr) -> Shared:
    return buffers.tokens.index(batch % S.slots * TILES + number)


@gluon.jit
def _store_reads(
    query: Args, key: Args, decay: Args, buffers: Args, batch: gl.tensor, S: gl.constexpr
) -> Args:
    """d_i·k_i above d_i·q_i, and d_last, which it also returns."""
    reads, queries, lasts = (), (), ()
    for parity in gl.static_range(2):
        carried = gl.full([2, 64], 1.0, gl.float32, THREADS)
        for i in gl.static_range(parity * CHUNK, (parity + 1) * CHUNK):
            carried *= decay[i]
            reads += (key[i] * carried,)
            queries += (query[i] * carried,)
        lasts += (carried,)
    of_batch(buffers.carries, batch).store(stack(lasts).reshape([2, 2 * HALF]))
    upper, lower = pieces(_tiles(reads), 2), pieces(_tiles(queries), 2)
    for piece in gl.static_range(2):
        _tile(buffers, batch, piece, S).store(_above(upper[piece], lower[piece]))
    return lasts


@gluon.jit
def _store_pieces(columns: Args, target: Shared) -> None:
    both = pieces(_tiles(columns), 2)
    target.store(_above(both[0], both[1]))


@gluon.jit
def _store_lengths(
    square: gl.tensor, step: gl.tensor, buffers: Args, inputs: Args, batch: gl.tensor,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """From the squared lengths of the keys, and then of the queries."""
    entry, scale = gl.arange(0, ROUND, gl.SliceLayout(0, SUMS))[None, :], gl.rsqrt(square)
    of_batch(inputs.gains, batch).store(quotient(step, square))
    of_batch(inputs.scaled_steps, batch).store(step * scale)
    of_batch(buffers.scales, batch).store(gl.where(entry < CHUNK, scale, scale * S.scale))


@gluon.jit
def _pairs_by_factors(
    key: Args, decay: Args, lasts: Args, exchange: Shared, buffers: Args, inputs: Args,
    batch: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """d_ij is d_i over d_j, so the pairs are a product of the reads with k_j/d_j."""
    writes, raised = (), ()
    for parity in gl.static_range(1, -1, -1):
        left, inverse = gl.full([2, 64], 1.0, gl.float32, THREADS), 1 / lasts[parity]
        for j in gl.static_range((parity + 1) * CHUNK - 1, parity * CHUNK - 1, -1):
            writes = (key[j] * left,) + writes  # noqa: RUF005 (Triton has no starred items)
            raised = (writes[0] * inverse,) + raised  # noqa: RUF005
            left *= decay[j]
    _store_pieces(raised, reinterpret(exchange, gl.bfloat16, [8 * CHUNK, HALF], TILE))
    fence_async_shared()
    barrier()
    total = gl.zeros([64, 64], gl.float32, accumulator(64))
    for half in gl.static_range(2):
        right = reinterpret(exchange, gl.bfloat16, [2, 64, HALF], TILE).index(half).permute((1, 0))
        for piece in gl.static_range(2):
            left = reinterpret(_tile(buffers, batch, piece, S), gl.bfloat16, [2, 64, HALF], TILE)
            total = warpgroup_mma(left.index(half), right, total, is_async=True)
    _store_pieces(writes, _tile(buffers, batch, WRITES_TILE, S))

    # Its rows are [chunk, key or query, i], and its columns [chunk, piece, j].
    first, second = halves(warpgroup_mma_wait(0, deps=[total]))
    row = gl.arange(0, 64, gl.SliceLayout(1, accumulator(2 * CHUNK)))[:, None]
    large, small = halves(gl.where(row < 2 * CHUNK, first, second))
    pairs = (large + small).reshape([4, CHUNK, CHUNK]).permute(1, 0, 2).reshape([64, CHUNK])
    slots = reinterpret(inputs.pairs, gl.float32, [S.slots, 64, CHUNK], plain(2))
    of_batch(slots, batch).store(pairs)


@gluon.jit
def _pairs_by_tokens(
    query: Args, key: Args, decay: Args, exchanges: Args, buffers: Args, inputs: Args,
    batch: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    even, odd, shares, taken = (), (), (), ()
    for i in gl.static_range(CHUNK):
        even = [x * decay[i] for x in even] + (key[i],)
        odd = [x * decay[CHUNK + i] for x in odd] + (key[CHUNK + i],)
        for pair in gl.static_range(2 * i + 1):
            if pair < i:
                shares += (_product(key, i, even[pair], odd[pair]),)
            else:
                shares += (_product(query, i, even[pair - i], odd[pair - i]),)
            if len(shares) == ROUND:
                if len(taken) > 0:
                    before = _added_up(taken[len(taken) - 1])
                taken += (_exchanged(shares, exchanges[(len(taken) + 1) % 2]),)
                if len(taken) > 1:
                    _round(inputs, batch, len(taken) - 2, S).store(before)
                shares = ()
    _store_pieces(even + odd, _tile(buffers, batch, WRITES_TILE, S))
    _round(inputs, batch, len(taken) - 1, S).store(_added_up(taken[len(taken) - 1]))


@gluon.jit
def solve(buffers: Args, inputs: Args, work: Args, S: gl.constexpr) -> None:
    exchanges = ()
    for _ in gl.static_range(2):  # taken in turn, so that a round needs one barrier
        exchanges += (gl.allocate_shared_memory(gl.float32, [2, 64, ROUND], EXCHANGE),)
    for batch in range(work.heads * work.batches):
        await_turn(inputs.loaded, batch)
        decay, step = _columns(_take_decays(inputs)), inputs.steps.load(SUMS)
        queries = widened(_taken(inputs.queries, gl.bfloat16))
        keys = widened(_taken(inputs.keys, gl.bfloat16))
        announce(inputs.taken, batch)
        query, key, shares = _columns(queries), _columns(keys), ()
        for i in gl.static_range(CHUNK):
            shares += (_product(key, i, key[i], key[CHUNK + i]),)
        huge = gl.convert_layout(gl.max(stack(shares), 2), THREADS, True) > LARGEST_SQUARE
        for i in gl.static_range(CHUNK):
            shares += (_product(query, i, query[i], query[CHUNK + i]),)
        square = _added_up(_exchanged(shares, exchanges[0])) + EPSILON
        await_earlier(buffers.freed, batch, S.slots)
        _store_lengths(square, step, buffers, inputs, batch, S)
        queries, keys = queries.to(gl.bfloat16), keys.to(gl.bfloat16)  # or the reads would spill
        lasts = _store_reads(query, key, decay, buffers, batch, S)
        unfit = huge | (gl.minimum(lasts[0], lasts[1]) < LEAST_CARRY) | overshoots(buffers, batch)
        factored = gl.max(unfit.to(gl.int32).reshape([128]), 0) == 0
        set_flag(of_batch(inputs.factored, batch), factored)
        key = _columns(widened(keys))
        if factored:
            _pairs_by_factors(key, decay, lasts, exchanges[1], buffers, inputs, batch, S)
        else:
            query = _columns(widened(queries))
            _pairs_by_tokens(query, key, decay, exchanges, buffers, inputs, batch, S)
        announce(inputs.summed, batch)


@gluon.jit
def _finish_batch(
    buffers: Args, inputs: Args, batch: gl.tensor, factored: gl.constexpr, S: gl.constexpr
) -> None:
    column = gl.arange(0, CHUNK, gl.SliceLayout(0, COLUMNS))[None, :]
    gain = broadcast(of_batch(inputs.gains, batch), 0, CHUNK)
    step = of_batch(inputs.scaled_steps, batch).slice(0, CHUNK, dim=1).load(COLUMNS)
    query_scale = broadcast(of_batch(buffers.scales, batch), CHUNK, CHUNK)
    pairs, updates, mixes = (), (), ()
    for i in gl.static_range(CHUNK):
        for low in gl.static_range(len(pairs), _place(i, 1, factored) + i + 1, 4):
            pairs += broadcast(_round(inputs, batch, low // ROUND, S), low % ROUND, 4)
        known = gl.zeros([2, CHUNK], gl.float32, COLUMNS)
        for j in gl.static_range(i):
            known += pairs[_place(i, 0, factored) + j] * updates[j]
        updates += (gl.where(column == i, step, -gain[i] * known),)
        mix = gl.zeros([2, CHUNK], gl.float32, COLUMNS)
        for j in gl.static_range(i + 1):
            mix += pairs[_place(i, 1, factored) + j] * updates[j]
        mixes += (mix * query_scale[i],)
    solved = stack(updates + mixes).reshape([2 * CHUNK, 32])
    hand_over(solved, buffers, batch, overshoots(buffers, batch))


@gluon.jit
def finish(buffers: Args, inputs: Args, work: Args, S: gl.constexpr) -> None:
    """Its fence in `hand_over` shows the matrix unit the solver's stores too."""
    for batch in range(work.heads * work.batches):
        await_turn(inputs.summed, batch)
        if is_set(of_batch(inputs.factored, batch)):
            _finish_batch(buffers, inputs, batch, True, S)
        else:
            _finish_batch(buffers, inputs, batch, False, S)
