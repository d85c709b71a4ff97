"""Prefill in one pass: a program owns one (row, head, slice of the values), walks the row in
chunks, and keeps its state in registers from the slot to the slot.

With a_i the decay summed from the chunk's start through token i, and b_j = a_j - log2(step_j):

    y_i = 2^a_i·S·q_i + Σ_{j ≤ i} 2^(a_i - b_j)·(q_i·k_j)·v_j
    S  ← 2^a_last·S + Σ_j 2^(a_last - b_j)·v_j⊗k_j

Outputs are computed as [values, tokens], so the state is a left operand and never leaves the
registers. `prepare` works out a and b beforehand where steps vary. Where few programs would leave
the chip idle, rows are cut into segments, and `summarise` finds what each adds to the state.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.language import (
    NEW,
    PACKED,
    PAST,
    SLOT,
    SOURCE,
    START,
    Args,
    dot,
    entry_of,
    find_row,
    inline,
    load_floats,
    narrow,
    silu,
    steps,
)
from ..common.ring_language import (
    admits_tile,
    conclude,
    faded,
    in_base2,
    load_chunk,
    load_position,
    load_rows,
    load_state,
    operand,
    owner,
    product,
    store_checkpoint,
    store_chunk,
    summable,
    tokens_of,
)
from ..common.span_language import report, unmarked
from .language import Shape, advance, fading, rate_of, ring_cells, step_of

NO_STEP = tl.constexpr(1e30)  # b of a token whose step is 0


@dataclass(frozen=True)
class Constants(Shape):
    chunk: int
    warps: int
    stages: int
    descriptors: bool  # tokens move by Hopper's copy engine


class Workspace(NamedTuple):
    gates: Any  # a and b, by chunk and head
    summaries: Any
    decays: Any  # summed over each summary's segment


@triton.jit
def prepare(dt: Args, dt_bias: Args, A: Args, scratch: Args, rows: Args, S: tl.constexpr) -> None:
    """A program owns one chunk of 16 heads."""
    blocks: tl.constexpr = (S.heads + 15) // 16
    chunk = tl.program_id(0) // blocks
    entry, tile = find_row(rows, chunk, 1, S.chunk)
    new, index = tl.load(entry + NEW), tl.arange(0, S.chunk)[None, :]
    if tile * S.chunk >= new:
        return
    token = (tl.load(entry + START) + tile * S.chunk + index).to(tl.int64)
    head = (tl.program_id(0) % blocks * 16 + tl.arange(0, 16)[:, None]).to(tl.int64)
    exists = head < S.heads
    step = step_of(dt, dt_bias, token, head, (tile * S.chunk + index < new) & exists, S)
    decay = in_base2(tl.where(step == 0, 0.0, step * rate_of(A, head, exists, S)))
    a = tl.cumsum(summable(decay, S), 1)
    b = tl.where(step == 0, NO_STEP, a - tl.log2(tl.where(step == 0, 1.0, step)))
    gates = scratch.gates + (chunk.to(tl.int64) * S.heads + head) * (2 * S.chunk) + index
    tl.store(gates, a, exists)
    tl.store(gates + S.chunk, b, exists)


@inline
def _gates(
    scratch: Args, chunk: tl.tensor, head: tl.tensor, rate: tl.tensor, left: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """a, b, a_last, and each token's weight in the next state. `left` tokens remain."""
    index = tl.arange(0, S.chunk)
    if S.selective:
        gates = scratch.gates + (chunk * S.heads + head) * (2 * S.chunk)
        a, b = tl.load(gates + index), tl.load(gates + S.chunk + index)
        last = tl.load(gates + (S.chunk - 1))
        weight = faded(last - b)
    else:
        count = tl.minimum(left, S.chunk)
        a, last = summable(rate, S) * (index + 1), rate * count
        b, weight = a, tl.exp2(rate * tl.maximum(count - 1 - index, 0))
    return a, b, last.to(tl.float32), weight


@inline
def _initial(
    parts: Args, entry: tl.tensor, head: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The source's checkpoint, with its ring replayed up to `past`."""
    source, past = tl.load(entry + SOURCE).to(tl.int64), tl.load(entry + PAST)
    value = first + tl.arange(0, S.value_block)
    position = load_position(parts, source, head, first, past, S)
    state = load_state(parts.state, source, head, value, past, S)
    if not S.bare:  # noqa: SIM102 - this condition is a constant, and the next is not
        if position < past:
            at = past - S.ring + tl.arange(0, S.ring)
            live = at >= position
            keys, values, decays, sizes = ring_cells(parts, source, head, at, S)
            decay, step = in_base2(tl.load(decays, live, 0.0)), tl.load(sizes, live, 0.0)
            carry, weight = fading(decay, step, S)
            k = load_rows(keys, live, tl.arange(0, S.key_block), S.keys)
            state = advance(state, k, load_rows(values, live, value, S.values), carry, weight, S)
    return state


@inline
def _summary(scratch: Args, program: tl.tensor, S: tl.constexpr) -> tl.tensor:
    cells = tl.arange(0, S.value_block)[:, None] * S.key_block + tl.arange(0, S.key_block)
    return scratch.summaries + program * (S.value_block * S.key_block) + cells


@inline
def _first_chunk(entry: tl.tensor, item: tl.tensor, span: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of the row whose first segment is `item`. `find_row` numbers both, each with its own size."""
    packed = tl.load(entry + PACKED)
    return (packed // S.chunk + item - packed // span).to(tl.int64)


@triton.jit
def summarise(
    k: Args, v: Args, A: Args, parts: Args, scratch: Args, rows: Args, checks: Args,
    span: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """For a row's first segment, the state before it. For the others, what the one before adds."""
    item, head, first = owner(S)
    entry, segment = find_row(rows, item, 1, span)
    new = tl.load(entry + NEW)
    if (new <= span) | (segment * span >= new):
        return
    if segment == 0:
        admitted = admits_tile(parts, entry, head, first, rows, checks)
        tl.store(_summary(scratch, tl.program_id(0), S), _initial(parts, entry, head, first, S))
        report(entry, admitted == 0, rows, checks)  # its segments then need only the mark
    else:
        begin = (segment - 1) * span
        start = tl.load(entry + START).to(tl.int64) + begin
        chunk = _first_chunk(entry, item - segment, span, S) + begin // S.chunk
        keys = tokens_of(k, start, head // S.group, span, S.keys, S.key_block, S)
        values = tokens_of(v, start, head, span, S.values, S.value_block, S)
        rate = in_base2(rate_of(A, head, new > 0, S))
        state, total = tl.zeros([S.value_block, S.key_block], tl.float32), tl.zeros([], tl.float32)
        for low in steps(0, span, S.chunk):
            _, _, last, weight = _gates(scratch, chunk + low // S.chunk, head, rate, span - low, S)
            key = load_chunk(keys, low, 0, S.keys, S.key_block, S)
            value = load_chunk(values, low, first, S.values, S.value_block, S)
            state, total = advance(state, key, value, tl.exp2(last), weight, S), total + last
        tl.store(_summary(scratch, tl.program_id(0), S), state)
        tl.store(scratch.decays + tl.program_id(0), total)


@triton.jit
def scan_prefill(
    q: Args, k: Args, v: Args, z: Args, out: Args, A: Args, D: Args, parts: Args, scratch: Args,
    rows: Args, checks: Args, span: tl.tensor, segmented: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    item, head, first = owner(S)
    entry, segment = entry_of(rows, item), item * 0
    if segmented != 0:
        entry, segment = find_row(rows, item, 1, span)
    new, slot, begin = tl.load(entry + NEW), tl.load(entry + SLOT).to(tl.int64), segment * span
    if (slot < 0) | ((segment > 0) & (begin >= new)):
        return
    start, count = tl.load(entry + START).to(tl.int64) + begin, tl.minimum(new - begin, span)
    chunk = _first_chunk(entry, item - segment, span, S) + begin // S.chunk
    queries = tokens_of(q, start, head // S.group, count, S.keys, S.key_block, S)
    keys = tokens_of(k, start, head // S.group, count, S.keys, S.key_block, S)
    values = tokens_of(v, start, head, count, S.values, S.value_block, S)
    outs = tokens_of(out, start, head, count, S.values, S.value_block, S)
    if S.gated:
        gates = tokens_of(z, start, head, count, S.values, S.value_block, S)
    rate = in_base2(rate_of(A, head, slot >= 0, S))
    skip = load_floats(D, head * D.stride, slot >= 0)
    if new <= span:
        admitted = admits_tile(parts, entry, head, first, rows, checks)
        state = _initial(parts, entry, head, first, S)
    else:
        admitted = unmarked(entry, slot >= 0, rows, checks)
        program = tl.program_id(0) - segment * (S.heads * S.slices)
        state = tl.load(_summary(scratch, program, S))
        for _ in steps(0, segment):
            program += S.heads * S.slices
            carried = tl.exp2(tl.load(scratch.decays + program))
            state = state * carried + tl.load(_summary(scratch, program, S))
    state = tl.where(admitted, state, float("nan"))  # which reaches every output

    index = tl.arange(0, S.chunk)
    for low in steps(0, count, S.chunk):
        a, b, last, weight = _gates(scratch, chunk + low // S.chunk, head, rate, count - low, S)
        query = tl.trans(load_chunk(queries, low, 0, S.keys, S.key_block, S))
        key = load_chunk(keys, low, 0, S.keys, S.key_block, S)
        value = load_chunk(values, low, first, S.values, S.value_block, S)
        # The order matters: in some others ptxas waits after every matrix instruction (C7515).
        mix = dot(key, query, tl.zeros([S.chunk, S.chunk], tl.float32), "ieee")
        mix *= faded(tl.where(index[:, None] <= index, a - b[:, None], float("-inf")))
        mix = operand(mix, S)  # now, or the loop spills registers
        y = product(state, query, tl.zeros([S.value_block, S.chunk], tl.float32), S)
        y *= faded(a)[None, :]
        if S.selective:
            y += skip * tl.trans(value.to(tl.float32))
        state = advance(state, key, value, tl.exp2(last), weight, S)
        y = tl.trans(product(tl.trans(value), mix, y, S))
        if S.scale != 1:
            y *= S.scale
        if S.gated:
            y *= silu(
                load_chunk(gates, low, first, S.values, S.value_block, S).to(tl.float32), S.nvidia
            )
        y = narrow(y, out.base.dtype.element_ty)
        store_chunk(outs, low, first, y, S.values, S.value_block, S)

    if begin + count == new:
        end = tl.load(entry + PAST) + new
        if admitted:
            store_checkpoint(parts, slot, head, first, state, end, S)
        conclude(parts, entry, slot, head, first, end, 0, admitted, rows, checks, S)
