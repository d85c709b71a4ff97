"""Each state layer's inputs, its call on a step, and its reference on sampled heads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import hal
from hal.bench.draw import Draw
from hal.bench.workloads import Workload

LAYER = "layer"


class Mixer(ABC):
    spec: hal.Mamba2 | hal.LinearAttention | hal.GatedDelta | hal.CausalConv
    tokens: list[Tensor]  # the inputs with a row per token; the first has the output's shape
    state_shape: tuple[int, ...]
    heads: Tensor  # the sampled ones
    deviation = 1.0  # of every entry of `tokens`

    def __init__(self, draw: Draw) -> None:
        self.draw = draw

    def redraw(self) -> None:
        """New tokens at the old addresses. Equal ones would hide a ring that mixes up its cells."""
        for tensor in self.tokens:
            tensor.normal_(std=self.deviation, generator=self.draw.generator)

    def states(self, count: int) -> Tensor:
        return self.draw.normal(count, *self.state_shape, dtype=torch.float32)

    def sample_tokens(self, span: slice) -> list[Tensor]:
        return [tensor[span].index_select(1, self.heads) for tensor in self.tokens]

    def sample_state(self, state: Tensor) -> Tensor:
        return state.to(self.heads.device).index_select(0, self.heads)

    def _sample_heads(self, decay_rates: Tensor) -> Tensor:
        """Rounding piles up in the slowest head, and the fastest is the first to underflow."""
        count = len(decay_rates)
        extremes = int(decay_rates.argmin()), int(decay_rates.argmax())
        return self.draw.ints(sorted({0, count // 3, count // 2, count - 1, *extremes})).long()

    @abstractmethod
    def call(self, step: hal.Step, out: Tensor) -> None: ...

    @abstractmethod
    def reference(self, tokens: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """Output and final state of one sequence, from sampled tokens and a sampled state."""


class Mamba2(Mixer):
    spec: hal.Mamba2

    def __init__(self, w: Workload, draw: Draw, state_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(draw)
        h, p, n, g = (w.shape[key] for key in ("heads", "dim", "state", "groups"))
        t = sum(w.new)
        self.spec = hal.Mamba2(h, p, n, g, state_dtype=state_dtype)
        self.state_shape = (h, p, n)
        self.A = -draw.uniform(h) * 4 - 1
        self.D = draw.normal(h, dtype=torch.float32)
        self.bias = draw.normal(h, dtype=torch.float32) - 4
        self.tokens = [draw.normal(t, *tail) for tail in ((h, p), (h,), (g, n), (g, n))]
        self.heads = self._sample_heads(-self.A * torch.nn.functional.softplus(self.bias))
        self.groups = self.heads // (h // g)

    def sample_tokens(self, span: slice) -> list[Tensor]:
        picks = self.heads, self.heads, self.groups, self.groups
        return [x[span].index_select(1, pick) for x, pick in zip(self.tokens, picks, strict=True)]

    def call(self, step: hal.Step, out: Tensor) -> None:
        x, dt, B, C = self.tokens
        step.mamba2(LAYER, x, dt, self.A, B, C, D=self.D, dt_bias=self.bias, out=out)

    def reference(self, tokens: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        x, dt, B, C = tokens
        A, D, bias = (parameter[self.heads] for parameter in (self.A, self.D, self.bias))
        return self.spec.reference(x, dt, A, B, C, D=D, dt_bias=bias, state=state)


class Lightning(Mixer):
    spec: hal.LinearAttention
    deviation = 0.25

    def __init__(self, w: Workload, draw: Draw, state_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(draw)
        h, d = w.shape["heads"], w.shape["dim"]
        self.spec = hal.LinearAttention(h, d, d, state_dtype=state_dtype)
        self.state_shape = (h, d, d)
        self.slopes = 2 ** -(8 * torch.arange(1, h + 1, device=draw.device) / h)
        self.tokens = [draw.normal(sum(w.new), h, d).mul_(self.deviation) for _ in range(3)]
        self.heads = self._sample_heads(self.slopes)

    def call(self, step: hal.Step, out: Tensor) -> None:
        q, k, v = self.tokens
        step.linear_attention(LAYER, q, k, v, self.slopes, out=out)

    def reference(self, tokens: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = tokens
        return self.spec.reference(q, k, v, self.slopes[self.heads], state=state)


class Delta(Mixer):
    spec: hal.GatedDelta
    lowest_gate = -0.1

    def __init__(self, w: Workload, draw: Draw, state_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(draw)
        h, key_heads, d, t = w.shape["heads"], w.shape["key_heads"], w.shape["dim"], sum(w.new)
        self.spec = hal.GatedDelta(h, key_heads, d, d, state_dtype=state_dtype)
        self.state_shape = (h, d, d)
        v, q, k = (draw.normal(t, heads, d) for heads in (h, key_heads, key_heads))
        self.tokens = [v, q, k, -draw.uniform(t, h) / 10, draw.normal(t, h).sigmoid()]
        self.heads = self._sample_heads(-self.tokens[3].mean(0))
        self.groups = self.heads // (h // key_heads)

    def redraw(self) -> None:
        super().redraw()
        *_, g, beta = self.tokens
        g.uniform_(self.lowest_gate, 0, generator=self.draw.generator)
        beta.sigmoid_()

    def sample_tokens(self, span: slice) -> list[Tensor]:
        picks = self.heads, self.groups, self.groups, self.heads, self.heads
        return [x[span].index_select(1, pick) for x, pick in zip(self.tokens, picks, strict=True)]

    def call(self, step: hal.Step, out: Tensor) -> None:
        v, q, k, g, beta = self.tokens
        step.gated_delta(LAYER, q, k, v, g, beta, out=out)

    def reference(self, tokens: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        v, q, k, g, beta = tokens
        return self.spec.reference(q, k, v, g, beta, state=state)


class Kda(Delta):
    """The delta rule with a gate for each channel, uniform from `lowest_gate` to 0."""

    lowest_gate = -5.0  # the least that FlashKDA takes

    def __init__(self, w: Workload, draw: Draw, state_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(w, draw, state_dtype)
        self.spec = replace(self.spec, per_channel=True)
        self.tokens[3] = draw.uniform(*self.tokens[0].shape) * self.lowest_gate


class Conv(Mixer):
    """Its reference has no loop over tokens, so the sample is every channel."""

    spec: hal.CausalConv

    def __init__(self, w: Workload, draw: Draw) -> None:
        super().__init__(draw)
        channels, width = w.shape["channels"], w.shape["width"]
        self.spec = hal.CausalConv(channels, width)
        self.state_shape = (width - 1, channels)
        self.weight, self.bias = draw.normal(channels, width), draw.normal(channels)
        self.tokens = [draw.normal(sum(w.new), channels)]
        self.heads = torch.arange(channels, device=draw.device)

    def states(self, count: int) -> Tensor:
        return self.draw.normal(count, *self.state_shape)  # past inputs, so bfloat16

    def sample_state(self, state: Tensor) -> Tensor:
        return state.to(self.heads.device, copy=True)

    def call(self, step: hal.Step, out: Tensor) -> None:
        step.causal_conv(LAYER, self.tokens[0], self.weight, self.bias, out=out)

    def reference(self, tokens: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([state.double(), tokens[0].double()])
        y, history = self.spec.reference(x, self.weight, self.bias)
        return y[len(state) :], history


_MIXERS: dict[str, Callable[[Workload, Draw], Mixer]] = {
    "mamba2": Mamba2,
    "lightning": Lightning,
    "delta": Delta,
    "kda": Kda,
    "conv": Conv,
}


def mixer_for(w: Workload, draw: Draw) -> Mixer:
    return _MIXERS[w.layer](w, draw)
