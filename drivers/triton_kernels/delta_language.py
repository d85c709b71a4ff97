"""Device functions of the delta rule: S ← exp(g)·S; S ← S + k⊗β(v - k·S); y = K^-½·q·S.

Decays are [tokens], or [tokens, keys] where each channel has its own.
"""

from dataclasses import dataclass

import triton.language as tl

import hal

from .language import Args, dot, inline, load_floats, rounded
from .ring_language import RingShape, at_head, in_base2, inside

EPSILON = tl.constexpr(hal.GatedDelta.epsilon)


@dataclass(frozen=True)
class Shape(RingShape):
    per_channel: bool
    exact: bool  # a float32 model, which uses no matrix unit


@inline
def inverse_length(x: tl.tensor) -> tl.tensor:
    """Along the last axis."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + EPSILON)


@inline
def precise(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """total + a·b in at least TF32. Where keys repeat, the ring's terms cancel."""
    a, b = a.to(tl.float32), b.to(tl.float32)
    if S.nvidia and not S.exact:
        total = dot(rounded(a, 13), rounded(b, 13), total, "tf32")
    else:
        total = dot(a, b, total, "ieee")
    return total


@inline
def summed(decay: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Running sums over the tokens, precise enough to take differences of."""
    return tl.cumsum(decay.to(tl.float64) if S.exact else decay, 0)


@inline
def faded(logarithm: tl.tensor) -> tl.tensor:
    return tl.exp2(logarithm.to(tl.float32))


@inline
def picked(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The one entry that is chosen, along the first axis."""
    return tl.sum(tl.where(chosen, x, 0.0), 0)


@inline
def last_of(decay: tl.tensor, S: tl.constexpr) -> tl.tensor:
    last = tl.arange(0, decay.shape[0]) == decay.shape[0] - 1
    return picked(decay, last[:, None] if S.per_channel else last)


@inline
def decay_cells(
    base: tl.tensor, live: tl.tensor, key: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's `base`, plus each `key` if those have decays, and which of them exist."""
    if S.per_channel:
        base, live = base[:, None] + key, live[:, None] & inside(key, S.keys, S.key_block)
    return base, live


@inline
def load_decays(
    g: Args, token: tl.tensor, head: tl.tensor, live: tl.tensor, key: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    offsets, exists = decay_cells(token * g[2] + head * g[3], live, key, S)
    return load_floats(g, offsets, exists)


@inline
def ring_cells(
    parts: Args, slot: tl.tensor, head: tl.tensor, at: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The addresses of the keys, values and decays of some positions."""
    cell = (at & (S.ring - 1)).to(tl.int64)
    return (
        at_head(parts[2], slot, head // S.group) + cell * parts[2][3],
        at_head(parts[3], slot, head) + cell * parts[3][3],
        at_head(parts[4], slot, head) + cell * parts[4][3],
    )


@inline
def fading(decay: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What some tokens leave of the state, and of each one's key, [tokens, keys or 1]."""
    since = summed(in_base2(decay), S)
    total = last_of(since, S)
    left = faded(total - since)
    return faded(total), left if S.per_channel else left[:, None]
