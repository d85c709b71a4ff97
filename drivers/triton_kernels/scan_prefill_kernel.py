"""Prefill in one pass: a program owns one (row, head, slice of the values), walks the row in
chunks, and keeps its state in registers from the slot to the slot.

With a_i the decay summed from the chunk's start through token i, and b_j = a_j - log2(step_j):

    y_i = 2^a_i·S·q_i + Σ_{j ≤ i} 2^(a_i - b_j)·(q_i·k_j)·v_j
    S  ← 2^a_last·S + Σ_j 2^(a_last - b_j)·v_j⊗k_j

`prepare` works out a and b beforehand where steps vary. Where few programs would leave the chip
idle, rows are cut into segments, and `summarise` finds what each adds to the state.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .language import (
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
from .scan import (
    Shape,
    fold,
    in_base2,
    load_position,
    load_rows,
    load_state,
    product,
    rate_of,
    ring_cells,
    step_of,
    store_checkpoint,
)

NO_STEP = tl.constexpr(1e30)  # b of a token whose step is 0


@dataclass(frozen=True)
class Constants(Shape):
    chunk: int
    warps: int
    stages: int
    registers: int
    shared: bool  # `prepare` works out q·k once for a group's heads
    flip: bool
    diag: bool
    tma: bool


@inline
def _tokens(
    x: Args, start: tl.tensor, head: tl.tensor, count: tl.tensor, width: tl.constexpr,
    block: tl.constexpr, S: tl.constexpr,
) -> Args:  # fmt: skip
    base = x[0] + start * x[1] + head * x[2]
    if S.tma:
        found = (tl.make_tensor_descriptor(base, [count, width], [x[1], 1], [S.chunk, block]),)
    else:
        found = base, x[1], count
    return found


@inline
def _chunk(
    tokens: Args, low: tl.tensor, first: tl.tensor, width: tl.constexpr, block: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    index, column = tl.arange(0, S.chunk)[:, None], first + tl.arange(0, block)[None, :]
    mask = index < tokens[2] - low
    if width % block != 0:
        mask &= column < width
    base = tokens[0] + tl.cast(low, tl.int64) * tokens[1]
    return base + (index.to(tl.int64) * tokens[1] + column), mask


@inline
def _load(
    tokens: Args, low: tl.tensor, first: tl.tensor, width: tl.constexpr, block: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if S.tma:
        x = tokens[0].load([low, first])
    else:
        at, mask = _chunk(tokens, low, first, width, block, S)
        x = tl.load(at, mask, 0.0)
    return x


@triton.jit
def prepare(
    q: Args, k: Args, dt: Args, dt_bias: Args, A: Args, scratch: Args, rows: Args, S: tl.constexpr
) -> None:
    """A program owns one chunk of one group."""
    groups: tl.constexpr = S.heads // S.group
    chunk, group = tl.program_id(0) // groups, (tl.program_id(0) % groups).to(tl.int64)
    entry, tile = find_row(rows, chunk, 1, S.chunk)
    new, index = tl.load(entry + NEW), tl.arange(0, S.chunk)
    if tile * S.chunk >= new:
        return
    token = (tl.load(entry + START) + tile * S.chunk + index).to(tl.int64)
    live = tile * S.chunk + index < new
    if S.shared:
        key = tl.arange(0, S.key_block)
        queries = load_rows(q[0] + token * q[1] + group * q[2], live, key, S.keys)
        keys = load_rows(k[0] + token * k[1] + group * k[2], live, key, S.keys)
        zero = tl.zeros([S.chunk, S.chunk], tl.float32)
        if S.flip:
            scores = dot(keys, tl.trans(queries), zero, "ieee")
        else:
            scores = dot(queries, tl.trans(keys), zero, "ieee")
        target = scratch[1] + tl.program_id(0).to(tl.int64) * (S.chunk * S.chunk)
        tl.store(target + index[:, None] * S.chunk + index, narrow(scores, tl.bfloat16))
    for low in steps(0, S.group, 16):
        within = low + tl.arange(0, 16)[:, None]
        head, exists = group * S.group + within, within < S.group
        step = step_of(dt, dt_bias, token[None, :], head, live[None, :] & exists, S)
        a = tl.cumsum(in_base2(tl.where(step == 0, 0.0, step * rate_of(A, head, exists, S))), 1)
        b = tl.where(step == 0, NO_STEP, a - tl.log2(tl.where(step == 0, 1.0, step)))
        gates = scratch[0] + (chunk.to(tl.int64) * S.heads + head) * (2 * S.chunk) + index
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
        gates = scratch[0] + (chunk * S.heads + head) * (2 * S.chunk)
        a, b = tl.load(gates + index), tl.load(gates + S.chunk + index)
        last = tl.load(gates + (S.chunk - 1))
        weight = tl.exp2(last - b)
    else:
        count = tl.minimum(left, S.chunk)
        a, last = rate * (index + 1), rate * count
        b, weight = a, tl.exp2(rate * tl.maximum(count - 1 - index, 0))
    return a, b, last, weight


@inline
def _initial(
    parts: Args, entry: tl.tensor, head: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The source's checkpoint, with its ring replayed up to `past`."""
    source, past = tl.load(entry + SOURCE).to(tl.int64), tl.load(entry + PAST)
    value = first + tl.arange(0, S.value_block)
    position = load_position(parts, source, head, first, past, S)
    state = load_state(parts[0], source, head, value, past, S)
    if not S.bare:  # noqa: SIM102 - this condition is a constant, and the next is not
        if position < past:
            at = past - S.ring + tl.arange(0, S.ring)
            live = at >= position
            keys, values, decays, sizes = ring_cells(parts, source, head, at, S)
            state = fold(
                state,
                load_rows(keys, live, tl.arange(0, S.key_block), S.keys),
                load_rows(values, live, value, S.values),
                in_base2(tl.load(decays, live, 0.0)),
                tl.load(sizes, live, 0.0),
                S,
            )
    return state


@inline
def _owner(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's segment among all rows', its head and its first value."""
    program = tl.program_id(0)
    head = (program // S.slices % S.heads).to(tl.int64)
    return program // (S.slices * S.heads), head, program % S.slices * S.value_block


@inline
def _summary(scratch: Args, program: tl.tensor, S: tl.constexpr) -> tl.tensor:
    cells = tl.arange(0, S.value_block)[:, None] * S.key_block + tl.arange(0, S.key_block)
    return scratch[2] + program * (S.value_block * S.key_block) + cells


@inline
def _first_chunk(rows: Args, entry: tl.tensor, item: tl.tensor, segment: tl.tensor, span: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The row's first chunk, as `prepare` numbers them."""
    packed = tl.load(entry + PACKED)
    return (packed // S.chunk + item - segment - packed // span).to(tl.int64)


@triton.jit
def summarise(
    k: Args, v: Args, A: Args, parts: Args, scratch: Args, rows: Args, span: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """For a row's first segment, the state before it. For the others, what the one before adds."""
    item, head, first = _owner(S)
    entry, segment = find_row(rows, item, 1, span)
    new = tl.load(entry + NEW)
    if (new <= span) | (segment * span >= new):
        return
    if segment == 0:
        tl.store(_summary(scratch, tl.program_id(0), S), _initial(parts, entry, head, first, S))
    else:
        begin = (segment - 1) * span
        start = tl.load(entry + START).to(tl.int64) + begin
        chunk = _first_chunk(rows, entry, item, segment, span, S) + begin // S.chunk
        keys = _tokens(k, start, head // S.group, span, S.keys, S.key_block, S)
        values = _tokens(v, start, head, span, S.values, S.value_block, S)
        rate = in_base2(rate_of(A, head, new > 0, S))
        state, total = tl.zeros([S.value_block, S.key_block], tl.float32), tl.zeros([], tl.float32)
        for low in steps(0, span, S.chunk):
            _, _, last, weight = _gates(scratch, chunk + low // S.chunk, head, rate, span - low, S)
            key = _load(keys, low, 0, S.keys, S.key_block, S)
            value = tl.trans(_load(values, low, first, S.values, S.value_block, S))
            state = product(value.to(tl.float32) * weight[None, :], key, state * tl.exp2(last), S)
            total += last
        tl.store(_summary(scratch, tl.program_id(0), S), state)
        tl.store(scratch[3] + tl.program_id(0), total)


@triton.jit
def scan_prefill(
    q: Args, k: Args, v: Args, z: Args, out: Args, A: Args, D: Args, parts: Args, scratch: Args,
    rows: Args, span: tl.tensor, segmented: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    item, head, first = _owner(S)
    entry, segment = entry_of(rows, item), item * 0
    if segmented != 0:
        entry, segment = find_row(rows, item, 1, span)
    new, slot, begin = tl.load(entry + NEW), tl.load(entry + SLOT).to(tl.int64), segment * span
    if (slot < 0) | ((segment > 0) & (begin >= new)):
        return
    if new <= span:
        state = _initial(parts, entry, head, first, S)
    else:
        program = tl.program_id(0) - segment * (S.heads * S.slices)
        state = tl.load(_summary(scratch, program, S))
        for _ in steps(0, segment):
            program += S.heads * S.slices
            carried = tl.exp2(tl.load(scratch[3] + program))
            state = state * carried + tl.load(_summary(scratch, program, S))

    start, count = tl.load(entry + START).to(tl.int64) + begin, tl.minimum(new - begin, span)
    chunk = _first_chunk(rows, entry, item, segment, span, S) + begin // S.chunk
    group, index = head // S.group, tl.arange(0, S.chunk)
    queries = _tokens(q, start, group, count, S.keys, S.key_block, S)
    keys = _tokens(k, start, group, count, S.keys, S.key_block, S)
    values = _tokens(v, start, head, count, S.values, S.value_block, S)
    outs = _tokens(out, start, head, count, S.values, S.value_block, S)
    if S.gated:
        gates = _tokens(z, start, head, count, S.values, S.value_block, S)
    rate, skip = in_base2(rate_of(A, head, slot >= 0, S)), load_floats(D, head * D[2], slot >= 0)
    if not S.flip:
        state = tl.trans(state)

    for low in steps(0, count, S.chunk):
        own = chunk + low // S.chunk
        a, b, last, weight = _gates(scratch, own, head, rate, count - low, S)
        query = _load(queries, low, 0, S.keys, S.key_block, S)
        key = _load(keys, low, 0, S.keys, S.key_block, S)
        value = _load(values, low, first, S.values, S.value_block, S)
        zero = tl.zeros([S.chunk, S.chunk], tl.float32)
        if S.shared:
            source = scratch[1] + (own * (S.heads // S.group) + group) * (S.chunk * S.chunk)
            mix = tl.load(source + index[:, None] * S.chunk + index).to(tl.float32)
        elif S.flip:
            mix = dot(key, tl.trans(query), zero, "ieee")
        else:
            mix = dot(query, tl.trans(key), zero, "ieee")
        if S.flip:
            mix *= tl.exp2(tl.where(index[:, None] <= index, a - b[:, None], float("-inf")))
        else:
            mix *= tl.exp2(tl.where(index[:, None] >= index, a[:, None] - b, float("-inf")))
        if S.selective and S.diag:
            mix = tl.where(index[:, None] == index, mix + skip, mix)
        if S.flip:
            value = tl.trans(value)
            y = product(state, tl.trans(query), tl.zeros([S.value_block, S.chunk], tl.float32), S)
            y *= tl.exp2(a)[None, :]
            if S.selective and not S.diag:
                y += skip * value.to(tl.float32)
            y = tl.trans(product(value, mix, y, S))
            state = product(value.to(tl.float32) * weight[None, :], key, state * tl.exp2(last), S)
        else:
            y = product(query, state, tl.zeros([S.chunk, S.value_block], tl.float32), S)
            y *= tl.exp2(a)[:, None]
            if S.selective and not S.diag:
                y += skip * value.to(tl.float32)
            y = product(mix, value, y, S)
            state = product(tl.trans(key), value.to(tl.float32) * weight[:, None], state * tl.exp2(last), S)
        if S.scale != 1:
            y *= S.scale
        if S.gated:
            y *= silu(_load(gates, low, first, S.values, S.value_block, S).to(tl.float32))
        y = narrow(y, out[0].dtype.element_ty)
        if S.tma:
            outs[0].store([low, first], y)
        else:
            target, mask = _chunk(outs, low, first, S.values, S.value_block, S)
            tl.store(target, y, mask)

    if not S.flip:
        state = tl.trans(state)
    if begin + count == new:
        store_checkpoint(parts, slot, head, first, state, tl.load(entry + PAST) + new, S)
