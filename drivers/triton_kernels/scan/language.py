"""Device functions of both scans: S ← exp(decay)·S + step·k⊗v, y = q·S."""

from dataclasses import dataclass

import triton.language as tl

from ..common.language import Args, inline, load_floats, softplus
from ..common.ring_language import RingShape, at_head, faded, product, summable, summed


@dataclass(frozen=True)
class Shape(RingShape):
    selective: bool  # it has dt
    least_step: float
    most_step: float
    gated: bool  # it has z


@inline
def rate_of(A: Args, head: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The natural log-decay for a step of 1."""
    rate = load_floats(A, head * A.stride, live)
    return rate if S.selective else -rate


@inline
def step_of(
    dt: Args, dt_bias: Args, token: tl.tensor, head: tl.tensor, live: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """clamp(softplus(dt + dt_bias)), and 0 where not live."""
    raw = load_floats(dt, token * dt.token_stride + head * dt.head_stride, live)
    raw += load_floats(dt_bias, head * dt_bias.stride, head < S.heads)
    step = softplus(raw)
    step = tl.where(step < S.least_step, S.least_step, step)
    return tl.where(live, tl.where(step > S.most_step, S.most_step, step), 0.0)


@inline
def ring_cells(
    parts: Args, slot: tl.tensor, head: tl.tensor, at: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The addresses of the keys, values, decays and steps of some positions."""
    cell = (at & (S.ring - 1)).to(tl.int64)
    decays = at_head(parts.ring_decays, slot, head) + cell
    return (
        at_head(parts.ring_keys, slot, head // S.group) + cell * parts.ring_keys.row_stride,
        at_head(parts.ring_values, slot, head) + cell * parts.ring_values.row_stride,
        decays,
        decays + parts.ring_decays.row_stride,
    )


@inline
def fading(decay: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What some tokens leave of the state, and each one's weight in the next."""
    total = tl.sum(summable(decay, S), 0)
    return faded(total), step * faded(total - summed(decay, S))


@inline
def advance(
    state: tl.tensor, k: tl.tensor, v: tl.tensor, carry: tl.tensor, weight: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The state after some tokens. Those to leave out are 0 in k, v and the weight."""
    return product(tl.trans(v.to(tl.float32) * weight[:, None]), k, state * carry, S)
