"""Depthwise causal convolution."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hal.errors import HalError
from hal.limits import Limits
from hal.ops.base import Arg, Cache, Call, Part, StateSpec
from hal.ops.span import SPAN

CHANNEL_TILE = 256  # channels that share a cell of the span


@dataclass(slots=True)
class ConvCall(Call):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class CausalConv(StateSpec):
    """The weight's last column meets the newest token. `activation` is "silu" or None.

    A slot is a ring of `width + drafts` inputs, in which position p has cell p % cells.
    """

    channels: int
    width: int
    activation: str | None = "silu"

    call_type: ClassVar[type[Call]] = ConvCall

    def reference(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """(y, the last width - 1 inputs) of one sequence in float64."""
        padded = torch.cat([x.new_zeros(self.width - 1, x.shape[1]), x]).double()
        y = padded.new_zeros(x.shape) if bias is None else bias.double().expand(x.shape)
        for tap in range(self.width):
            y = y + padded[tap : tap + len(x)] * weight[:, tap].double()
        return y * y.sigmoid() if self.activation else y, padded[len(x) :]

    def check(self) -> None:
        self.require_sizes("channels", "width")
        if self.activation not in ("silu", None):
            raise HalError(f"activation is {self.activation!r}, and must be 'silu' or None")

    def arguments(self) -> tuple[Arg, ...]:
        return (
            Arg("x", (self.channels,)),
            Arg("weight", (self.channels, self.width), None, parameter=True),
            Arg("bias", (self.channels,), None, parameter=True, optional=True),
        )

    def output_shape(self) -> tuple[int, ...]:
        return (self.channels,)

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        return {
            "state": Part((self.width + limits.drafts, self.channels), dtype),
            SPAN: Part((-(-self.channels // CHANNEL_TILE),), torch.int32),
        }

    def is_standard(self, parts: Mapping[str, Part], standard: Mapping[str, Part]) -> bool:
        """The ring may have more cells than it needs."""
        ring, least = parts.get("state"), standard["state"]
        if ring is not None and ring.shape[0] > least.shape[0]:
            longer = Part((ring.shape[0], self.channels), least.dtype)
            standard = {**standard, "state": longer}
        return super().is_standard(parts, standard)

    def exported_part(self, dtype: torch.dtype) -> Part:
        return Part((self.width - 1, self.channels), dtype)

    def export_state(self, slot: Cache, length: int) -> Tensor:
        ring = slot["state"]
        at = torch.arange(length - self.width + 1, length, device=ring.device)
        return torch.where(at[:, None] >= 0, ring[at % len(ring)], 0)

    def import_state(self, slot: Cache, length: int, state: Tensor) -> None:
        ring = slot["state"]
        ring[torch.arange(length - self.width + 1, length, device=ring.device) % len(ring)] = state
