"""Device functions of the delta rule: S ← exp(g)·S; S ← S + k⊗β(v - k·S); y = K^-½·q·S.

Decays are [tokens], or [tokens, keys] where each channel has its own.

Where keys repeat, each token rounds their lengths and products in the same way, and at β = 2 the
state keeps every such error. A few hundred of float32's pass a float32 model's bound, so that model
computes in float64. What it stores is rounded differently each time, and may be float32.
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
from ..common.ring_language import RingShape, at_head, in_base2, inside, summed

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
def real(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return x.to(tl.float64 if S.exact else tl.float32)


@inline
def _opaque(x: tl.tensor) -> tl.tensor:
    """x. Triton 3.6 fails on a float64 operand that it can trace back to a narrower load."""
    return tl.sum(x[:, :, None], 2)


@inline
def precise(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """total + a·b with all the digits of `real`, since terms cancel where keys repeat."""
    a, b = real(a, S), real(b, S)
    if S.exact:
        total += tl.dot(_opaque(a), _opaque(b), out_dtype=tl.float64)
    else:
        total = dot(a, b, total, "tf32x3" if S.nvidia else "ieee")
    return total


@inline
def fine_product(a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return precise(a, b, real(tl.zeros([a.shape[0], b.shape[1]], tl.float32), S), S)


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
    left = tl.exp2(total - since)
    return tl.exp2(total), left if S.per_channel else left[:, None]
