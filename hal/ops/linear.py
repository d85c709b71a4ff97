"""Linear attention with a fixed decay per head: lightning attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hal.errors import require_positive
from hal.ops.base import Arg, require_dtype
from hal.ops.scan import ScanShape, ScanSpec


@dataclass(frozen=True)
class LinearAttention(ScanSpec):
    """S ← exp(-slope)·S + k⊗v; y = scale·q·S."""

    heads: int
    key_dim: int
    value_dim: int
    scale: float = 1.0
    state_dtype: torch.dtype = torch.float32

    @property
    def scan(self) -> ScanShape:
        sizes = self.heads, self.heads, self.key_dim, self.value_dim
        return ScanShape(*sizes, True, self.state_dtype, float(self.scale), None)

    def reference(
        self, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, *, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """(y, final state [H, K, V]) of one sequence, token by token in float64."""
        q, k, v = q.double(), k.double(), v.double()
        decay = (-slopes.double()).exp()[:, None, None]
        state = v.new_zeros(*k.shape[1:], v.shape[2]) if state is None else state.double()
        y = torch.empty_like(v)
        for t in range(len(v)):
            state = decay * state + k[t, :, :, None] * v[t, :, None]
            y[t] = (q[t, :, None] @ state)[:, 0]
        return self.scale * y, state

    def check(self) -> None:
        self.require_sizes("heads", "key_dim", "value_dim")
        require_positive("scale", self.scale)
        require_dtype("state_dtype", self.state_dtype)

    def arguments(self) -> tuple[Arg, ...]:
        return (
            Arg("q", (self.heads, self.key_dim)),
            Arg("k", (self.heads, self.key_dim)),
            Arg("v", self.output_shape()),
            Arg("A", (self.heads,), None, parameter=True, label="slopes"),
        )
