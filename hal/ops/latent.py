"""Multi-head latent attention (MLA): one cached latent and one rotary key serve every head."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import torch
from torch import Tensor

from hal.errors import HalError, require_positive
from hal.limits import Limits
from hal.ops.base import Arg, Call, Part
from hal.ops.paged import PagedSpec, Scale, check_cache_dtype, check_scale
from hal.ops.ragged import RaggedAttention
from hal.ops.shard import Shard, check_shard
from hal.ops.softmax import dense_attention

Expand: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]
"""latent [n, L] -> (k_nope [n, H, nope], v [n, H, Dv])"""


@dataclass(slots=True)
class LatentCall(Call):
    q_nope: Tensor
    q_rope: Tensor
    latent: Tensor | None
    k_rope: Tensor | None
    w_uk: Tensor
    w_uv: Tensor
    expand: Expand | None
    latent_scale: Scale


@dataclass(slots=True)
class AbsorbedCall(Call):
    """Attention whose keys are (latent, rope) and whose values are the latent: out is [T, H, L]."""

    q_latent: Tensor
    q_rope: Tensor
    latent_scale: Scale


@dataclass(frozen=True)
class RaggedShard(RaggedAttention):
    """A job of a sharded MLA's prefill, and no layer: the new tokens attend causally to each other.

    A row's `past` is its sequence's, and its keys are those of its new tokens that the shard holds.
    """

    shard: Shard | None = None


@dataclass(frozen=True)
class LatentAttention(PagedSpec):
    """Head h has keys (w_uk[h]·latent, k_rope) and values w_uv[h]·latent.

    `cache_dtype` applies to the latent alone. A `shard` is as for `Attention`.
    """

    heads: int
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float | None = None
    cache_dtype: torch.dtype | None = None
    shard: Shard | None = field(default=None, kw_only=True)

    call_type: ClassVar[type[Call]] = LatentCall
    unstored_fields: ClassVar[tuple[str, ...]] = ("shard",)
    scaled_parts: ClassVar[tuple[str, ...]] = ("latent",)

    @property
    def softmax_scale(self) -> float:
        """`scale`, by default (nope_dim + rope_dim)^-½."""
        return float((self.nope_dim + self.rope_dim) ** -0.5 if self.scale is None else self.scale)

    def reference(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        w_uk: Tensor,
        w_uv: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """(out, lse) of one sequence in float64. The queries may be only its last tokens."""
        k_nope, v = (torch.einsum("sl,hdl->shd", latent.double(), w.double()) for w in (w_uk, w_uv))
        k = torch.cat([k_nope, k_rope.double()[:, None].expand(-1, len(w_uk), -1)], -1)
        q = torch.cat([q_nope, q_rope], -1)
        return dense_attention(q, k, v, self.softmax_scale, shard=self.shard)

    def check(self) -> None:
        self.require_sizes("heads", "latent_dim", "nope_dim", "rope_dim", "value_dim")
        if self.scale is not None:
            require_positive("scale", self.scale)
        check_cache_dtype(self.cache_dtype)
        check_shard(self.shard)

    def arguments(self) -> tuple[Arg, ...]:
        return (
            Arg("q_nope", (self.heads, self.nope_dim)),
            Arg("q_rope", (self.heads, self.rope_dim)),
            Arg("latent", (self.latent_dim,), optional=True),
            Arg("k_rope", (self.rope_dim,), optional=True),
            Arg("w_uk", (self.heads, self.nope_dim, self.latent_dim), None, parameter=True),
            Arg("w_uv", (self.heads, self.value_dim, self.latent_dim), None, parameter=True),
        )

    def output_shape(self) -> tuple[int, ...]:
        return self.heads, self.value_dim

    def check_call(self, call: LatentCall, device: torch.device) -> None:
        if (call.latent is None) != (call.k_rope is None):
            raise HalError("pass both latent and k_rope, or None for both")
        if call.expand is not None and not callable(call.expand):
            raise HalError(f"expand must be a function, not {call.expand!r:.80}")
        check_scale("latent_scale", call.latent_scale, self.cache_dtype, device)

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        return {
            "latent": Part((page_size, self.latent_dim), self.cache_dtype or dtype),
            "rope": Part((page_size, self.rope_dim), dtype),
        }

    def written(self, call: LatentCall) -> tuple[dict[str, Tensor], dict[str, Scale]]:
        if call.latent is None or call.k_rope is None:
            return {}, {}
        values = {"latent": call.latent, "rope": call.k_rope}
        return values, {"latent": call.latent_scale, "rope": None}
