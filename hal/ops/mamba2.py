"""Mamba2's selective scan."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from hal.errors import HalError, require_multiple
from hal.ops.base import Arg, require_dtype
from hal.ops.scan import ScanShape, ScanSpec


@dataclass(frozen=True)
class Mamba2(ScanSpec):
    """Δ = clamp(softplus(dt + dt_bias)); S ← exp(ΔA)·S + Δ·x⊗B; y = (S·C + D·x)·silu(z)."""

    heads: int
    head_dim: int
    state_size: int
    groups: int
    dt_limit: tuple[float, float] = (0.0, math.inf)
    state_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dt_limit, list):  # as config.json has it; a spec must hash
            object.__setattr__(self, "dt_limit", tuple(self.dt_limit))

    @property
    def scan(self) -> ScanShape:
        sizes = self.heads, self.groups, self.state_size, self.head_dim
        return ScanShape(*sizes, False, self.state_dtype, 1.0, self.dt_limit)

    def reference(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        *,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        z: Tensor | None = None,
        state: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """(y, final state [H, P, N]) of one sequence, token by token in float64."""
        x = x.double()
        B, C = (m.double().repeat_interleave(x.shape[1] // m.shape[1], 1) for m in (B, C))
        raw = dt.double() if dt_bias is None else dt.double() + dt_bias.double()
        delta = torch.logaddexp(raw, torch.zeros_like(raw)).clamp(*self.dt_limit)
        decay, pushed = (delta * A.double()).exp(), delta[..., None] * x
        state = x.new_zeros(*x.shape[1:], B.shape[2]) if state is None else state.double()
        y = torch.empty_like(x)
        for t in range(len(x)):
            state = decay[t, :, None, None] * state + pushed[t, :, :, None] * B[t, :, None]
            y[t] = (state @ C[t, :, :, None])[..., 0]
        if D is not None:
            y = y + D.double()[:, None] * x
        return y if z is None else y * z.double() * z.double().sigmoid(), state

    def check(self) -> None:
        self.require_sizes("heads", "head_dim", "state_size", "groups")
        require_multiple("heads", self.heads, "groups", self.groups)
        require_dtype("state_dtype", self.state_dtype)
        limit = self.dt_limit
        pair = isinstance(limit, tuple) and [isinstance(x, Real) for x in limit] == [True, True]
        if not (pair and 0 <= limit[0] <= limit[1] and limit[0] < math.inf):
            raise HalError(f"dt_limit is {limit!r}, and must be (low, high) with 0 <= low <= high")

    def arguments(self) -> tuple[Arg, ...]:
        heads, grouped = (self.heads,), (self.groups, self.state_size)
        return (
            Arg("v", self.output_shape(), label="x"),
            Arg("dt", heads, parameter=True),
            Arg("A", heads, None, parameter=True),
            Arg("k", grouped, label="B"),
            Arg("q", grouped, label="C"),
            Arg("D", heads, None, parameter=True, optional=True),
            Arg("dt_bias", heads, None, parameter=True, optional=True),
            Arg("z", self.output_shape(), optional=True),
        )
