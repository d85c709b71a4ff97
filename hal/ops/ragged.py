"""Softmax attention over keys that the caller holds: encoders, and MLA's expanded heads."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from hal.ops.attention import GroupedHeads
from hal.ops.base import Arg, Call, Role
from hal.ops.softmax import dense_attention


@dataclass(slots=True)
class RaggedCall(Call):
    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class RaggedAttention(GroupedHeads):
    """Each row attends to its own `Batch.keys` keys. If causal, its last query sees them all."""

    causal: bool = True

    call_type: ClassVar[type[Call]] = RaggedCall
    roles: ClassVar[tuple[Role, ...]] = ("long",)

    def reference(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """(out, lse) of one row in float64."""
        return dense_attention(q, k, v, self.softmax_scale, causal=self.causal)

    def check(self) -> None:
        super().check()
        self.require_flags("causal")

    def arguments(self) -> tuple[Arg, ...]:
        return (
            Arg("q", (self.heads, self.head_dim)),
            Arg("k", (self.kv_heads, self.head_dim), "keys"),
            Arg("v", (self.kv_heads, self.out_dim), "keys"),
        )
