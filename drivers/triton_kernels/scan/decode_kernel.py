"""Decode and verify from a checkpoint and a ring.

A program owns one (row, head, slice of the values). It sees the ring and the new tokens as one
window that ends at the row's last token, reads the checkpoint, and writes it only when the next
step might not fit the ring. That is also what keeps it from writing a cell that a sibling reads.
Of a checkpoint in planes, outputs see only the first, so only a fold reads the second.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..common.checkpoint_language import store_cells
from ..common.language import (
    NEW,
    Args,
    at_token,
    dot,
    entry_of,
    inline,
    load_entry,
    load_floats,
    narrow,
    silu,
    steps,
    when,
)
from ..common.ring_language import (
    conclude,
    faded,
    in_base2,
    load_position,
    load_rounded_state,
    load_rows,
    load_state,
    load_tile_span,
    product,
    state_tile,
    store_checkpoint,
    store_position,
    summable,
    summed,
)
from ..common.span_language import admits_row
from .language import Shape, advance, fading, rate_of, ring_cells, step_of


@dataclass(frozen=True)
class Constants(Shape):
    short: int  # the most new tokens of any step
    single: bool  # every row has one new token, so sums beat the matrix unit
    block: int  # values that a program takes at a time
    warps: int
    registers: int | None
    stages: int
    fold_block: int  # values at a time, in a fold of planes


@inline
def _fading(
    kept: tl.tensor, decay: tl.tensor, step: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    carry, weight = fading(tl.where(kept, in_base2(decay), 0.0), tl.where(kept, step, 0.0), S)
    return carry, weight


@inline
def _fold_planes(
    parts: Args, row: Args, head: tl.tensor, first: tl.tensor, keys_at: tl.tensor,
    values_at: tl.tensor, kept: tl.tensor, decay: tl.tensor, step: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Reading the first plane again, mostly from the L2 cache, spares all steps its registers."""
    new, past, drafts, _, slot, source = row
    block: tl.constexpr = min(S.fold_block, S.value_block)
    keys = load_rows(keys_at, kept, tl.arange(0, S.key_block), S.keys)
    carry, weight = _fading(kept, decay, step, S)
    tl.debug_barrier()  # every warp has read the old state and position
    for low in steps(0, S.value_block, block, num_stages=1):
        value = first + low + tl.arange(0, block)
        state = load_state(parts.state, source, head, value, past, S)
        state = advance(state, keys, load_rows(values_at, kept, value, S.values), carry, weight, S)
        if block * S.key_block < 512 * S.warps:  # so small that warps may hold copies of it
            tl.debug_barrier()
        tile, exists = state_tile(parts.state, slot, head, value, S)
        store_cells(tile, state, exists, S)
    store_position(parts, slot, head, first, past + new - drafts, S.value_block, S)


@triton.jit
def scan_decode(
    q: Args, k: Args, v: Args, z: Args, out: Args, dt: Args, dt_bias: Args, A: Args, D: Args,
    parts: Args, rows: Args, checks: Args, S: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) % S.slices * S.value_block
    head = (tl.program_id(0) // S.slices % S.heads).to(tl.int64)
    entry = entry_of(rows, tl.program_id(0) // (S.slices * S.heads))
    if tl.load(entry + NEW) == 0:
        return
    row = load_entry(entry)
    new, past, drafts, start, slot, source = row
    block: tl.constexpr = min(S.block, S.value_block)
    key, value = tl.arange(0, S.key_block), first + tl.arange(0, block)
    position = load_position(parts, source, head, first, past, S)
    span = load_tile_span(parts, source, head, first, past, checks)
    if block == S.value_block:  # start the one large load before all the small ones
        state = load_rounded_state(parts.state, source, head, value, past, S)

    end, group = past + new, head // S.group
    at = end - S.ring + tl.arange(0, S.ring)
    fresh, token = at >= past, start + at - past
    live = fresh | (at >= position)
    keys_at, values_at = at_token(k, token, group), at_token(v, token, head)
    step = tl.where(fresh, 1.0, 0.0)
    if S.selective:
        step = step_of(dt, dt_bias, token, head, fresh, S)
    decay = tl.where(fresh, step * rate_of(A, head, new > 0, S), 0.0)
    if not S.bare:
        old_keys, old_values, old_decays, old_steps = ring_cells(parts, source, head, at, S)
        keys_at = tl.where(fresh, keys_at, old_keys)
        values_at = tl.where(fresh, values_at, old_values)
        decay += tl.where(live, tl.load(old_decays, ~fresh, 0.0), 0.0)
        step += tl.where(live, tl.load(old_steps, ~fresh, 0.0), 0.0)
    keys = load_rows(keys_at, live, key, S.keys)
    if block == S.value_block:
        values = load_rows(values_at, live, value, S.values)

    skip = load_floats(D, head * D.stride, new > 0)
    since = summed(in_base2(decay), S)
    if S.single:
        query = tl.load(at_token(q, start, group) + key, key < S.keys, 0.0).to(tl.float32)
        if block == S.value_block:  # now, which frees the state's registers
            carried = tl.sum(state.to(tl.float32) * query[None, :], 1)
        total = tl.sum(summable(in_base2(decay), S), 0)
        mix = tl.sum(keys.to(tl.float32) * query[None, :], 1) * step * faded(total - since)
        mix += tl.where(fresh, skip, 0.0)
    else:
        queries = tl.trans(load_rows(at_token(q, token, group), fresh, key, S.keys))
        mix = dot(keys, queries, tl.zeros([S.ring, S.ring], tl.float32), "ieee")
        mix *= step[:, None] * faded(tl.where(at[:, None] <= at, since - since[:, None], 0.0))
        mix = tl.where(at[:, None] <= at, mix, 0.0)

    admitted = admits_row(span, row, entry, rows, checks)
    keep, forks = end - drafts, (past == 0) | (slot != source)
    folds = admitted & (forks | (end - position + S.short > S.ring) | S.bare)
    scale = tl.where(admitted, S.scale, float("nan"))
    if not S.bare:
        held = when(admitted, tl.where(forks, live, fresh) & (at >= tl.where(folds, keep, 0)))
        new_keys, new_values, new_decays, new_steps = ring_cells(parts, slot, head, at, S)
        if first == 0:
            tl.store(new_decays, decay, held)
            tl.store(new_steps, step, held)
            if head % S.group == 0:
                tl.store(new_keys[:, None] + key, keys, held[:, None] & (key < S.keys))
    kept = live & (at < keep)

    for low in steps(0, S.value_block, block, num_stages=S.stages):
        some = value + low
        if block < S.value_block:
            state = load_rounded_state(parts.state, source, head, some, past, S)
            values = load_rows(values_at, live, some, S.values)
        if S.single:
            y = tl.sum(values.to(tl.float32) * mix[:, None], 0)
            if block < S.value_block:
                carried = tl.sum(state.to(tl.float32) * query[None, :], 1)
            y += carried * faded(total)
            token_at, column, written = start, some, some < S.values
        else:  # y is [values, window]
            y = product(state, queries, tl.zeros([block, S.ring], tl.float32), S)
            y = product(tl.trans(values), mix, y * faded(since)[None, :], S)
            if S.selective:
                y += skip * tl.trans(values).to(tl.float32)
            token_at, column = token[None, :], some[:, None]
            written = fresh[None, :] & (column < S.values)
        y *= scale
        if S.gated:
            gate = tl.load(at_token(z, token_at, head) + column, written, 0.0)
            y *= silu(gate.to(tl.float32), S.nvidia)
        target = at_token(out, token_at, head) + column
        tl.store(target, narrow(y, out.base.dtype.element_ty), written)
        if not S.bare:
            tl.store(new_values[:, None] + some, values, held[:, None] & (some < S.values))
        if S.plane_stride == 0:  # noqa: SIM102 - this condition is a constant, and the next is not
            if folds:
                kept_keys = load_rows(keys_at, kept, key, S.keys)
                values = tl.where(kept[:, None], values, 0.0)
                carry, weight = _fading(kept, decay, step, S)
                folded = advance(state, kept_keys, values, carry, weight, S)
                store_checkpoint(parts, slot, head, first + low, folded, keep, S)
    if S.plane_stride > 0:  # noqa: SIM102
        if folds:
            _fold_planes(parts, row, head, first, keys_at, values_at, kept, decay, step, S)
    conclude(parts, entry, slot, head, first, end, drafts, admitted, rows, checks, S)
