"""What the delta rule's decode and verify share.

A program owns one (row, head, slice of the values), and sees the ring and the new tokens as one
window, as the scans' decode does. It reads the checkpoint, and writes it only when the next step
might not fit the ring.

Of a checkpoint in two planes, a step reads the first. Its rounding enters the state through what
the token writes, β(v - k·S). With β ≤ 1 that moves the state's error towards the rounding and never
past it, so the error stays that small at any length. With a larger β it could pile up, and such a
token reads both planes.
"""

from dataclasses import dataclass

import triton.language as tl

from ..common.checkpoint_language import load_cells, load_rounded, store_cells
from ..common.language import Args, dot, inline, prefetch, steps, when
from ..common.ring_language import at_head, inside, load_rows, store_position
from .language import Shape, decay_cells, fading, halves, load_decays, precise, real, ring_cells


@dataclass(frozen=True)
class Constants(Shape):
    short: int  # the most new tokens of any step
    block: int  # keys that a program takes at a time
    warps: int
    stages: int
    registers: int | None
    columns: int  # verify's: a key's and a query's for each of a row's new tokens, padded
    fold_block: int


@inline
def _block(
    state: Args, slot: tl.tensor, head: tl.tensor, key: tl.tensor, value: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of [values, keys] of the state, and which of them exist."""
    exists = inside(value[:, None], S.values, S.value_block) & inside(key, S.keys, S.key_block)
    return at_head(state, slot, head) + value[:, None] + key.to(tl.int64) * S.state_stride, exists


@inline
def load_block(
    state: Args, slot: tl.tensor, head: tl.tensor, key: tl.tensor, value: tl.tensor,
    past: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What one step's output needs of it, as `load_rounded` gives."""
    cells, exists = _block(state, slot, head, key, value, S)
    return load_rounded(cells, when(past > 0, exists), S)


@inline
def load_remainder(
    state: Args, slot: tl.tensor, head: tl.tensor, key: tl.tensor, value: tl.tensor,
    past: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What `load_block` leaves out, in float32."""
    cells, exists = _block(state, slot, head, key, value, S)
    exists = when(past > 0, exists)
    return load_cells(cells, exists, S) - load_rounded(cells, exists, S).to(tl.float32)


@inline
def _prefetch_remainder(
    state: Args, slot: tl.tensor, head: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> None:
    """No step has read the second plane, so each turn of a fold would wait for memory."""
    key = tl.minimum(tl.arange(0, S.key_block), S.keys - 1).to(tl.int64)
    rows = at_head(state, slot, head) + S.plane_stride + key * S.state_stride
    for line in tl.static_range(0, S.value_block, 64):  # 128 bytes
        prefetch(rows + tl.minimum(first + line, S.values - 1))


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
def folds_now(row: Args, position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Whether the row is new to its slot, or its next step might not fit the ring."""
    new, past, _, _, slot, source = row
    return (past == 0) | (slot != source) | (past + new - position + S.short > S.ring) | S.bare


@inline
def gained(row: Args, position: tl.tensor, admitted: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The cells of the window that the slot's ring lacks and will need."""
    new, past, drafts, _, slot, source = row
    at, _, _ = window(row, S)
    lacked = at >= tl.where((past == 0) | (slot != source), position, past)
    needed = at >= tl.where(folds_now(row, position, S), past + new - drafts, 0)
    return when(admitted, lacked & needed)


@inline
def store_keys(
    parts: Args, row: Args, head: tl.tensor, first: tl.tensor, cells: tl.tensor, keys_at: tl.tensor,
    decay: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Put the keys and decays of these `cells` of the window in the slot's ring."""
    _, _, _, _, slot, _ = row
    key = tl.arange(0, S.key_block)
    new_keys, _, new_decays = ring_cells(parts, slot, head, window(row, S)[0], S)
    if first == 0:
        targets, stored = decay_cells(new_decays, cells, key, S)
        tl.store(targets, decay, stored)
        if head % S.group == 0:
            keys = load_rows(keys_at, cells, key, S.keys)
            tl.store(new_keys[:, None] + key, keys, cells[:, None] & (key < S.keys))


@inline
def store_writes(
    parts: Args, slot: tl.tensor, head: tl.tensor, first: tl.tensor, at: tl.tensor,
    stored: tl.tensor, u: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Put what the tokens `at` some positions write, [values, tokens], in the slot's ring."""
    value = first + tl.arange(0, S.value_block)
    mask = stored[None, :] & inside(value[:, None], S.values, S.value_block)
    tl.store(ring_cells(parts, slot, head, at, S)[1][None, :] + value[:, None], u, mask)


@inline
def fold(
    g: Args, parts: Args, row: Args, head: tl.tensor, first: tl.tensor, position: tl.tensor,
    keys_at: tl.tensor, u: tl.tensor, decay: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Add the window, whose keys lie at `keys_at`, to the checkpoint, but for its drafts.

    Reading the state again, mostly from the L2 cache, spares all steps its registers.
    """
    new, past, drafts, _, slot, source = row
    at, age, token = window(row, S)
    block: tl.constexpr = min(S.fold_block, S.key_block)
    value, keep = first + tl.arange(0, S.value_block), past + new - drafts
    kept = (at >= position) & (at < keep)
    if S.nvidia and S.plane_stride > 0:  # noqa: SIM102 - these are constants, and the next is not
        if past > 0:
            _prefetch_remainder(parts.state, source, head, first, S)
    u = real(tl.where(kept[None, :], u, 0.0), S)
    if not S.per_channel:
        carry, left = fading(tl.where(kept, decay, 0.0), S)
        u *= tl.trans(left)
        if not S.wide:
            high, low = halves(u)
    tl.debug_barrier()  # every warp has read the old state and position
    for begin in steps(0, S.key_block, block, num_stages=1):
        key = begin + tl.arange(0, block)
        cells, exists = _block(parts.state, source, head, key, value, S)
        state = load_cells(cells, when(past > 0, exists), S)
        keys = load_rows(keys_at, kept, key, S.keys)
        if S.per_channel:
            old_decays = ring_cells(parts, source, head, at, S)[2]
            fresh, old = kept & (age >= 0), kept & (age < 0)
            carry, left = fading(window_decays(g, token, head, fresh, old_decays, old, key, S), S)
            state = precise(u, keys.to(tl.float32) * left, state * carry[None, :], S)
        elif S.wide:
            state = precise(u, keys, state * carry, S)
        else:
            state = dot(high, keys, dot(low, keys, state * carry, "ieee"), "ieee")
        if block * S.value_block < 512 * S.warps:  # so small that warps may hold copies of it
            tl.debug_barrier()
        store_cells(
            _block(parts.state, slot, head, key, value, S)[0], state.to(tl.float32), exists, S
        )
    store_position(parts, slot, head, first, keep, S.value_block, S)
