"""The gated delta rule, with a decay for each head or for each key channel.

A slot is a checkpoint and a ring. Each token adds k⊗u to the state, with k as it was given:
rounding a normalised key would change its length, and at β = 2 a longer key makes the state grow.

| Part          | Shape             | Holds                                               |
|---------------|-------------------|-----------------------------------------------------|
| `state`       | [H, K, V]         | the checkpoint                                      |
| `ring_keys`   | [Hk, ring, K]     | k                                                   |
| `ring_values` | [H, ring, V]      | u: β(v - k·S) over the key's length, in float32     |
| `ring_decays` | [H, ring, 1 or K] | g                                                   |
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hal.errors import HalError, require_multiple
from hal.ops.base import Arg, Cache, Call, Part, require_dtype
from hal.ops.ring import RingSpec


@dataclass(slots=True)
class DeltaCall(Call):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None = None  # with these two, g and beta are raw
    dt_bias: Tensor | None = None

    def activate_gates(self) -> None:
        """Replace raw gates by g and β, for kernels that do not take them raw."""
        if self.A_log is None or self.dt_bias is None:
            return
        rate = self.A_log.float().exp()
        step = torch.nn.functional.softplus(self.g.float() + self.dt_bias)
        self.g = -(rate if step.dim() == 2 else rate[:, None]) * step
        self.beta = self.beta.float().sigmoid()
        self.A_log = self.dt_bias = None


@dataclass(frozen=True)
class GatedDelta(RingSpec):
    """S ← exp(g)·S; S ← S + k⊗β(v - k·S); y = K^-½·q·S, with q and k L2-normalised.

    g is at most 0, and β lies from 0 to 2. Consecutive heads share a key head.
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    per_channel: bool = False  # g is [T, H, K], not [T, H]
    state_dtype: torch.dtype = torch.float32

    call_type: ClassVar[type[Call]] = DeltaCall
    epsilon: ClassVar[float] = 1e-6  # under the root of each norm

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        state: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """(y, final state [H, K, V]) of one sequence, token by token in float64."""
        q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        q, k = (x / (x.square().sum(-1, keepdim=True) + self.epsilon).sqrt() for x in (q, k))
        v, beta = v.double(), beta.double()
        decay = (g if self.per_channel else g[..., None]).double().exp()
        state = v.new_zeros(*k.shape[1:], v.shape[2]) if state is None else state.double()
        y = torch.empty_like(v)
        for t in range(len(v)):
            state = decay[t, :, :, None] * state
            missing = v[t] - (k[t, :, None] @ state)[:, 0]
            state = state + k[t, :, :, None] * (beta[t, :, None] * missing)[:, None]
            y[t] = (q[t, :, None] @ state)[:, 0]
        return y * self.key_dim**-0.5, state

    def check(self) -> None:
        self.require_sizes("heads", "key_heads", "key_dim", "value_dim")
        require_multiple("heads", self.heads, "key_heads", self.key_heads)
        require_dtype("state_dtype", self.state_dtype)
        if not isinstance(self.per_channel, bool):
            raise HalError(f"per_channel is {self.per_channel!r}, and must be True or False")

    def arguments(self) -> tuple[Arg, ...]:
        keys = self.key_heads, self.key_dim
        decays = (self.heads, self.key_dim) if self.per_channel else (self.heads,)
        return (
            Arg("q", keys),
            Arg("k", keys),
            Arg("v", self.output_shape()),
            Arg("g", decays, parameter=True),
            Arg("beta", (self.heads,), parameter=True),
            Arg("A_log", (self.heads,), None, parameter=True, optional=True),
            Arg("dt_bias", decays, None, parameter=True, optional=True),
        )

    def check_call(self, call: DeltaCall, device: torch.device) -> None:
        if (call.A_log is None) != (call.dt_bias is None):
            raise HalError("raw gates need both A_log and dt_bias, and only one was given")

    def output_shape(self) -> tuple[int, ...]:
        return self.heads, self.value_dim

    def checkpoint(self) -> Part:
        return Part((self.heads, self.key_dim, self.value_dim), self.state_dtype)

    def ring(self, cells: int, dtype: torch.dtype) -> dict[str, Part]:
        channels = self.key_dim if self.per_channel else 1
        return {
            "ring_keys": Part((self.key_heads, cells, self.key_dim), dtype),
            "ring_values": Part((self.heads, cells, self.value_dim), torch.float32),
            "ring_decays": Part((self.heads, cells, channels), torch.float32),
        }

    def replay(self, state: Tensor, slot: Cache, cells: Tensor, held: Tensor) -> Tensor:
        keys = slot["ring_keys"].repeat_interleave(self.heads // self.key_heads, 0)
        ring = keys, slot["ring_values"], slot["ring_decays"]
        k, u, g = (torch.where(held, x[:, cells], 0).float() for x in ring)
        since = g.flip(1).cumsum(1).flip(1)  # the decay of each cell and all after it
        after = torch.nn.functional.pad(since[:, 1:], (0, 0, 0, 1))
        return state * since[:, 0, :, None].exp() + (k * after.exp()).mT @ u
