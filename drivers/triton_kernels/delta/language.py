"""Device functions of the delta rule: S ← exp(g)·S; S ← S + k⊗β(v - k·S); y = K^-½·q·S.

Decays are [tokens], or [tokens, keys] where each channel has its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

import hal

from ..common.language import (
    ABSENT,
    Args,
    dot,
    inline,
    load_floats,
    narrow,
    softplus,
    when,
)
from ..common.ring_language import RingShape, at_head, in_base2, inside
from ..common.ring_language import faded as faded
from ..common.ring_language import summed as summed

EPSILON = tl.constexpr(hal.GatedDelta.epsilon)


@dataclass(frozen=True)
class Shape(RingShape):
    per_channel: bool


class Decays(NamedTuple):
    """A kernel's `g`."""

    given: Any
    A_log: Any  # absent, as is the next, unless the gates are raw
    dt_bias: Any


@inline
def inverse_length(x: tl.tensor) -> tl.tensor:
    """Along the last axis."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + EPSILON)


@inline
def precise(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """total + a·b with float32's digits. Where keys repeat, the ring's terms cancel, and at β = 2
    the state keeps every error."""
    a, b = a.to(tl.float32), b.to(tl.float32)
    return dot(a, b, total, "tf32x3" if S.nvidia and not S.exact else "ieee")


@inline
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two bfloat16 whose sum has 16 of its bits. Their products cost what one in TF32 does."""
    high = narrow(x, tl.bfloat16)
    return high, narrow(x - high.to(tl.float32), tl.bfloat16)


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
    given, A_log, dt_bias = g
    offsets, exists = decay_cells(
        token * given.token_stride + head * given.head_stride, live, key, S
    )
    decay = load_floats(given, offsets, exists)
    if not S.per_channel:  # a branch here would keep the loads after it from starting
        raw = A_log.code != ABSENT
        rate = tl.exp(load_floats(A_log, head * A_log.stride, raw))
        step = softplus(decay + load_floats(dt_bias, head * dt_bias.stride, raw))
        decay = tl.where(when(raw, exists), -rate * step, decay)
    return decay


@inline
def load_steps(
    g: Args, beta: Args, token: tl.tensor, head: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """β, and 0 where not live."""
    step = load_floats(beta, token * beta.token_stride + head * beta.head_stride, live)
    return tl.where(when(g.A_log.code != ABSENT, live), 1 / (1 + tl.exp(-step)), step)


@inline
def ring_cells(
    parts: Args, slot: tl.tensor, head: tl.tensor, at: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The addresses of the keys, values and decays of some positions."""
    cell = (at & (S.ring - 1)).to(tl.int64)
    return (
        at_head(parts.ring_keys, slot, head // S.group) + cell * parts.ring_keys.row_stride,
        at_head(parts.ring_values, slot, head) + cell * parts.ring_values.row_stride,
        at_head(parts.ring_decays, slot, head) + cell * parts.ring_decays.row_stride,
    )


@inline
def fading(decay: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What some tokens leave of the state, and of each one's key, [tokens, keys or 1]."""
    since = summed(in_base2(decay), S)
    total = last_of(since, S)
    left = faded(total - since)
    return faded(total), left if S.per_channel else left[:, None]
