"""Device functions of both scans: S ← exp(decay)·S + step·k⊗v, y = q·S.

A program holds its tile of the state as [values, keys], however the slot stores it. Decays are
base-2 logarithms inside the kernels, and natural ones in the ring.
"""

from dataclasses import dataclass

import triton.language as tl

from hal import plugins

from .language import LOG2E, Args, dot, inline, load_floats, narrow, rounded, when

POSITION_TILE = tl.constexpr(plugins.POSITION_TILE)
# One token's decay is cut off here. Nothing survives it, and sums of decays stay precise.
LEAST_DECAY = tl.constexpr(-48.0)


@dataclass(frozen=True)
class Shape:
    heads: int
    group: int  # heads that share q and k
    keys: int
    values: int
    key_block: int
    value_block: int
    slices: int  # of the values
    key_major: bool
    scale: float
    selective: bool  # it has dt
    least_step: float
    most_step: float
    ring: int
    bare: bool  # the slot has only its state
    state_stride: int  # between its rows: a constant saves a register pair for every load
    gated: bool  # it has z
    # Operands that are computed, unlike those loaded, can pass float16's range. They are
    # bfloat16 in a bfloat16 model, and otherwise float32, at this precision.
    wide: bool
    precision: str
    nvidia: bool


@inline
def operand(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if not S.wide:
        x = narrow(x, tl.bfloat16)
    elif S.precision == "tf32" and x.dtype == tl.float32:  # the matrix unit would truncate
        x = rounded(x, 13)
    else:
        x = x.to(tl.float32)
    return x


@inline
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return dot(operand(a, S), operand(b, S), total, S.precision)


@inline
def rate_of(A: Args, head: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The natural log-decay for a step of 1."""
    rate = load_floats(A, head * A[2], live)
    return rate if S.selective else -rate


@inline
def step_of(
    dt: Args, dt_bias: Args, token: tl.tensor, head: tl.tensor, live: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """clamp(softplus(dt + dt_bias)), and 0 where not live."""
    raw = load_floats(dt, token * dt[2] + head * dt[3], live)
    raw += load_floats(dt_bias, head * dt_bias[2], head < S.heads)
    small = tl.exp(-tl.abs(raw))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    step = tl.maximum(raw, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))  # log1p
    step = tl.where(step < S.least_step, S.least_step, step)
    return tl.where(live, tl.where(step > S.most_step, S.most_step, step), 0.0)


@inline
def in_base2(decay: tl.tensor) -> tl.tensor:
    return tl.where(decay * LOG2E < LEAST_DECAY, LEAST_DECAY, decay * LOG2E)


@inline
def inside(index: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """index < size, which costs nothing where blocks fill the size."""
    return tl.full(index.shape, 1, tl.int1) if size % block == 0 else index < size


@inline
def at_head(part: Args, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return part[0] + slot * part[1] + head * part[2]


@inline
def state_tile(
    state: Args, slot: tl.tensor, head: tl.tensor, value: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its addresses, and which of them exist."""
    key = tl.arange(0, S.key_block)
    if S.key_major:
        offsets = value[:, None] + key[None, :].to(tl.int64) * S.state_stride
    else:
        offsets = value[:, None].to(tl.int64) * S.state_stride + key[None, :]
    exists = inside(value[:, None], S.values, S.value_block) & inside(key, S.keys, S.key_block)
    return at_head(state, slot, head) + offsets, exists


@inline
def load_state(
    state: Args, slot: tl.tensor, head: tl.tensor, value: tl.tensor, past: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tile, exists = state_tile(state, slot, head, value, S)
    return tl.load(tile, when(past > 0, exists), 0.0, eviction_policy="evict_first").to(tl.float32)


@inline
def load_position(
    parts: Args, slot: tl.tensor, head: tl.tensor, first: tl.tensor, past: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tokens in the checkpoint of the tile whose first value is `first`."""
    position = past
    if not S.bare:
        position = tl.load(at_head(parts[1], slot, head) + first // POSITION_TILE, past > 0, 0)
    return position


@inline
def store_checkpoint(
    parts: Args, slot: tl.tensor, head: tl.tensor, first: tl.tensor, state: tl.tensor,
    position: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    tl.debug_barrier()  # every warp has read the old one
    tile, exists = state_tile(parts[0], slot, head, first + tl.arange(0, state.shape[0]), S)
    tl.store(tile, narrow(state, parts[0][0].dtype.element_ty), exists)
    if not S.bare:
        cell = first // POSITION_TILE + tl.arange(0, state.shape[0] // POSITION_TILE)
        tl.store(at_head(parts[1], slot, head) + cell, position, cell * POSITION_TILE < S.values)


@inline
def ring_cells(
    parts: Args, slot: tl.tensor, head: tl.tensor, at: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The addresses of the keys, values, decays and steps of some positions."""
    cell = (at & (S.ring - 1)).to(tl.int64)
    decays = at_head(parts[4], slot, head) + cell
    return (
        at_head(parts[2], slot, head // S.group) + cell * parts[2][3],
        at_head(parts[3], slot, head) + cell * parts[3][3],
        decays,
        decays + parts[4][3],
    )


@inline
def load_rows(
    base: tl.tensor, live: tl.tensor, column: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    return tl.load(base[:, None] + column[None, :], live[:, None] & (column[None, :] < width), 0.0)


@inline
def fold(
    state: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, step: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The state after some tokens. Those to leave out are 0 in all four inputs."""
    total = tl.sum(decay, 0)
    weight = step * tl.exp2(total - tl.cumsum(decay, 0))
    return product(tl.trans(v.to(tl.float32) * weight[:, None]), k, state * tl.exp2(total), S)
