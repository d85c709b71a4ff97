"""Pooling each group of tokens into one vector, from which an engine makes a compressed entry."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hal.errors import HalError
from hal.ops.base import Arg, Call
from hal.ops.entries import EntrySpec


@dataclass(slots=True)
class CompressCall(Call):
    x: Tensor
    gates: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True)
class Compressor(EntrySpec):
    """At a token that ends a group of `ratio`, Σ_i softmax_i(gates[i] + bias[i % ratio])·x[i] for
    each channel, over the group's tokens. At any other token, 0. Unless `gated`, it is their mean.

    With `overlap`, the inputs have twice the channels. The pool then has the first halves of the
    group before, if there is one, and the second halves of this one.

    Its cache is a window of the inputs, so a withdrawn token is simply written again.
    """

    channels: int
    ratio: int
    gated: bool = True
    overlap: bool = False

    call_type: ClassVar[type[Call]] = CompressCall

    def reference(
        self, x: Tensor, gates: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """[T, channels] of one sequence in float64."""
        self._check_gates(gates, bias)
        x, ratio, channels = x.double(), self.ratio, self.channels
        logits = torch.zeros_like(x) if gates is None else gates.double()
        if bias is not None:
            logits = logits + bias.double()[torch.arange(len(x), device=x.device) % ratio]
        out = x.new_zeros(len(x), channels)
        for end in range(ratio, len(x) + 1, ratio):
            pool = [(slice(end - ratio, end), slice(-channels, None))]
            if self.overlap and end > ratio:
                pool.append((slice(end - 2 * ratio, end - ratio), slice(channels)))
            weights = torch.cat([logits[some] for some in pool]).softmax(0)
            out[end - 1] = (weights * torch.cat([x[some] for some in pool])).sum(0)
        return out

    @property
    def width(self) -> int:
        """The channels of an input."""
        return self.channels * (1 + self.overlap)

    @property
    def reach(self) -> int:
        return self.ratio * (1 + self.overlap)

    def check(self) -> None:
        self.require_sizes("channels", "ratio")
        self.require_flags("gated", "overlap")

    def arguments(self) -> tuple[Arg, ...]:
        bias = Arg("bias", (self.ratio, self.width), None, parameter=True, optional=True)
        inputs = tuple(Arg(name, shape) for name, shape in self.vectors().items())
        return (*inputs, bias) if self.gated else inputs

    def output_shape(self) -> tuple[int, ...]:
        return (self.channels,)

    def check_call(self, call: CompressCall, device: torch.device) -> None:
        self._check_gates(call.gates, call.bias)

    def _check_gates(self, gates: Tensor | None, bias: Tensor | None) -> None:
        if self.gated and gates is None:
            raise HalError("no gates were passed, and the spec has gated=True")
        if not self.gated and (gates is not None or bias is not None):
            raise HalError("gates or a bias were passed, and the spec has gated=False")

    def vectors(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("x", "gates") if self.gated else ("x",), (self.width,))
