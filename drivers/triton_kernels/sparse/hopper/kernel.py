"""What `attend_entries` computes, for 64 heads whose results fill two warpgroups' registers.

The first warpgroup scores a block of keys, and adds up the left half of the values. It hands the
weights to the second, which adds up the right half. The third is the loader.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents

from ...common.hopper import accumulator, announce, await_earlier, await_turn, barrier, of_batch
from ...common.language import LOG2E, Args, at_token, load_floats
from ...common.token_language import SCANNED_ROWS, row_of, token_of
from ..attention_kernel import Targets, own_share, store_log_totals, store_results
from ..language import reads_of
from .buffers import HALF, HEADS, KEYS, STAGES, allocate, by_vector
from .loader import load, start_copying

ADDER_REGISTERS, LOADER_REGISTERS = gl.constexpr(160), gl.constexpr(144)  # the scorer has 200
SCANNING = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def _store_half(
    result: gl.tensor, half: gl.constexpr, first_head: gl.tensor, to: Args, buffers: Args,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """In bfloat16, a thread's neighbouring results are too few for a store. So they pass through
    the queries' memory, which is free by now."""
    if to.splits == 1:
        passage = buffers.queries.halves.index(half)
        passage.store(result.to(gl.bfloat16))
        _store(passage.load(by_vector(8, 32)), half, first_head, to, S)
    else:
        _store(result, half, first_head, to, S)


@gluon.jit
def _store(
    x: gl.tensor, half: gl.constexpr, first_head: gl.tensor, to: Args, S: gl.constexpr
) -> None:
    head = first_head + gl.arange(0, HEADS, gl.SliceLayout(1, x.type.layout))[:, None]
    column = half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, x.type.layout))[None, :]
    store_results(to, head, column, head < S.heads, x, S)


@gluon.jit
def _scores(buffers: Args, block: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Base-2 logits [heads, keys]."""
    queries, keys, stage = buffers.queries, buffers.keys, block % STAGES
    score = gl.zeros([HEADS, KEYS], gl.float32, accumulator(KEYS))
    for half in gl.static_range(2):
        key = keys.halves.index(2 * stage + half).permute((1, 0))
        score = warpgroup_mma(
            queries.halves.index(half), key, score, use_acc=half > 0, is_async=True
        )
    if S.has_tail:
        key = keys.tails.index(stage).permute((1, 0))
        score = warpgroup_mma(queries.tails.index(0), key, score, is_async=True)
    mask = of_batch(buffers.masks, block).load(gl.SliceLayout(0, accumulator(KEYS)))
    return warpgroup_mma_wait(0, deps=[score]) * (LOG2E * S.scale) + mask[None, :]


@gluon.jit
def _by_result(x: gl.tensor) -> gl.tensor:
    """A number for each head, as a column beside the results."""
    return gl.convert_layout(x, gl.SliceLayout(1, accumulator(HALF)), assert_trivial=True)[:, None]


@gluon.jit
def _score(
    sinks: Args, with_sink: gl.tensor, unseen: gl.tensor, first_head: gl.tensor, blocks: gl.tensor,
    to: Args, buffers: Args, S: gl.constexpr,
) -> None:  # fmt: skip
    by_head: gl.constexpr = gl.SliceLayout(1, accumulator(KEYS))
    head = first_head + gl.arange(0, HEADS, by_head)
    top = gl.full([HEADS], float("-inf"), gl.float32, by_head)
    if S.sinks:
        top = gl.where(
            with_sink, load_floats(sinks, head * sinks.stride, head < S.heads) * LOG2E, top
        )
    total = gl.where(top == float("-inf"), 0.0, 1.0)
    result = gl.zeros([HEADS, HALF], gl.float32, accumulator(HALF))
    async_copy.wait_group(0)  # the queries
    fence_async_shared()
    barrier()

    for block in range(blocks):
        await_turn(buffers.filled, block)
        logit = _scores(buffers, block, S)
        new_top = gl.maximum(top, gl.max(logit, 1))
        shift = gl.where(new_top == float("-inf"), 0.0, new_top)
        exact, shrink = gl.exp2(logit - shift[:, None]), gl.exp2(top - shift)
        weight = exact.to(gl.bfloat16)
        operand = gl.convert_layout(weight, gl.DotOperandLayout(0, accumulator(HALF), k_width=2))
        values = buffers.keys.halves.index(2 * (block % STAGES))
        adding = warpgroup_mma(operand, values, result * _by_result(shrink), is_async=True)
        top, total = new_top, total * shrink + gl.sum(exact, 1)
        await_earlier(buffers.freed, block, 1)
        buffers.weights.store(weight)
        buffers.factors.store(shrink)
        fence_async_shared()
        announce(buffers.weighed, block)
        result, _ = warpgroup_mma_wait(0, deps=[adding, operand])
        announce(buffers.freed, block)

    total = gl.where(total == 0, 1.0, total)  # no entries: the output is 0, and `top` is -inf
    total = gl.where(unseen, float("nan"), total)
    await_earlier(buffers.freed, blocks, 1)
    buffers.factors.store(1 / total)
    announce(buffers.weighed, blocks)
    _store_half(result * _by_result(1 / total), 0, first_head, to, buffers, S)
    store_log_totals(to, head, head < S.heads, top + gl.log2(total), S)


@gluon.jit
def _add(
    first_head: gl.tensor, blocks: gl.tensor, to: Args, buffers: Args, S: gl.constexpr
) -> None:
    by_head: gl.constexpr = gl.SliceLayout(1, accumulator(HALF))
    result = gl.zeros([HEADS, HALF], gl.float32, accumulator(HALF))
    for block in range(blocks):
        await_turn(buffers.weighed, block)
        result *= buffers.factors.load(by_head)[:, None]
        values = buffers.keys.halves.index(2 * (block % STAGES) + 1)
        result = warpgroup_mma_wait(
            0, deps=[warpgroup_mma(buffers.weights, values, result, is_async=True)]
        )
        announce(buffers.freed, block)
    await_turn(buffers.weighed, blocks)
    _store_half(result * buffers.factors.load(by_head)[:, None], 1, first_head, to, buffers, S)


@gluon.jit
def attend_entries_hopper(
    q: Args, k: Args, v: Args, indices: Args, sinks: Args, out: Args, lse: Args, partial: Args,
    rows: Args, splits: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    gdc_launch_dependents()
    piece, first_head = gl.program_id(0) // S.tiles, gl.program_id(0) % S.tiles * HEADS
    number, split = piece // splits, piece % splits
    token = token_of(rows, row_of(rows, number, gl.arange(0, SCANNED_ROWS, SCANNING)), number)
    if not token.exists:
        return
    buffers = allocate()
    head = first_head + gl.arange(0, HEADS, gl.SliceLayout(1, by_vector(8, 8)))
    start_copying(at_token(q, token.at, head.to(gl.int64)), head < S.heads, buffers.queries, 0, S)
    reads = reads_of(token, indices, gl.arange(0, S.scanned, SCANNING), S)
    low, high = own_share(reads.count, split, splits, KEYS)
    blocks = gl.cdiv(gl.maximum(high - low, 0), KEYS)
    to = Targets(out, lse, partial, splits, token.at, piece * S.heads)
    gl.warp_specialize(
        [
            (_score, (sinks, split == 0, reads.unseen, first_head, blocks, to, buffers, S)),
            (_add, (first_head, blocks, to, buffers, S)),
            (load, (k, token, reads, low, high, blocks, buffers, S)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[ADDER_REGISTERS, LOADER_REGISTERS],
    )
