"""What the delta rule's decode and verify share.

A program owns one (row, head, slice of the values), and sees the ring and the new tokens as one
window, as the scans' decode does. It reads the checkpoint, and writes it only when the next step
might not fit the ring.
"""

from dataclasses import dataclass

import triton.language as tl

from ..common.language import Args, inline, narrow, steps, when
from ..common.ring_language import at_head, inside, load_rows, store_position
from .language import Shape, decay_cells, fading, load_decays, precise, ring_cells


@dataclass(frozen=True)
class Constants(Shape):
    short: int  # the most new tokens of any step
    block: int  # keys that a program takes at a time
    warps: int
    stages: int
    registers: int | None


@inline
def _block(
    state: Args, slot: tl.tensor, head: tl.tensor, key: tl.tensor, value: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of [keys, values] of the state, and which of them exist."""
    exists = inside(key[:, None], S.keys, S.key_block) & inside(value, S.values, S.value_block)
    return at_head(state, slot, head) + key[:, None].to(tl.int64) * S.state_stride + value, exists


@inline
def load_block(
    state: Args, slot: tl.tensor, head: tl.tensor, key: tl.tensor, value: tl.tensor,
    past: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    cells, exists = _block(state, slot, head, key, value, S)
    return tl.load(cells, when(past > 0, exists), 0.0).to(tl.float32)


@inline
def window(row: Args, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each cell's position, that less `past`, and its token if it is new."""
    new, past, _, start, _, _ = row
    age = new - S.ring + tl.arange(0, S.ring)
    return past + age, age, start + age


@inline
def window_decays(
    g: Args, token: tl.tensor, head: tl.tensor, fresh: tl.tensor, cells: tl.tensor, old: tl.tensor,
    key: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Those of the `fresh` tokens and of the `old` cells."""
    decay = load_decays(g, token, head, fresh, key, S)
    if not S.bare:
        cells, exists = decay_cells(cells, old, key, S)
        decay += tl.load(cells, exists, 0.0)
    return decay


@inline
def settle(
    g: Args, parts: Args, row: Args, head: tl.tensor, first: tl.tensor, position: tl.tensor,
    keys_at: tl.tensor, keys: tl.tensor, u: tl.tensor, decay: tl.tensor, admitted: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """Leave the window, whose keys lie at `keys_at`, in the slot's ring or its checkpoint."""
    new, past, drafts, _, slot, source = row
    at, age, token = window(row, S)
    fresh, old = age >= 0, (age < 0) & (at >= position)
    block: tl.constexpr = min(S.block, S.key_block)
    key, value = tl.arange(0, S.key_block), first + tl.arange(0, S.value_block)
    written = inside(value, S.values, S.value_block)[None, :]
    keep, forks = past + new - drafts, (past == 0) | (slot != source)
    folds = admitted & (forks | (past + new - position + S.short > S.ring) | S.bare)
    if not S.bare:
        held = tl.where(forks, fresh | old, fresh) & (at >= tl.where(folds, keep, 0))
        held = when(admitted, held)
        new_keys, new_values, new_decays = ring_cells(parts, slot, head, at, S)
        if first == 0:
            cells, stored = decay_cells(new_decays, held, key, S)
            tl.store(cells, decay, stored)
            if head % S.group == 0:
                tl.store(new_keys[:, None] + key, keys, held[:, None] & (key < S.keys))
        tl.store(new_values[:, None] + value, u, held[:, None] & written)
    if folds:  # reading the state again, mostly from the L2 cache, spares all steps its registers
        kept = (fresh | old) & (at < keep)
        u = tl.where(kept[:, None], u, 0.0)
        if not S.per_channel:
            carry, left = fading(tl.where(kept, decay, 0.0), S)
        tl.debug_barrier()  # every warp has read the old state and position
        for low in steps(0, S.key_block, block, num_stages=S.stages):
            part = low + tl.arange(0, block)
            folded = load_block(parts.state, source, head, part, value, past, S)
            kept_keys = load_rows(keys_at, kept, part, S.keys).to(tl.float32)
            if S.per_channel:
                old_decays = ring_cells(parts, source, head, at, S)[2]
                fades = window_decays(g, token, head, fresh & kept, old_decays, old & kept, part, S)
                carry, left = fading(fades, S)
            folded *= carry[:, None] if S.per_channel else carry
            folded = precise(tl.trans(kept_keys * left), u, folded, S)
            tile, present = _block(parts.state, slot, head, part, value, S)
            if block * S.value_block < 512 * S.warps:  # so small that warps may hold copies of it
                tl.debug_barrier()
            tl.store(tile, narrow(folded, parts.state.base.dtype.element_ty), present)
        store_position(parts, slot, head, first, keep, S.value_block, S)
