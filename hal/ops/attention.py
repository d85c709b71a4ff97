"""Causal softmax attention over a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from hal.errors import HalError, require_multiple, require_positive
from hal.limits import Limits
from hal.ops.base import Arg, Call, Part, Spec
from hal.ops.paged import PagedSpec, Scale, check_cache_dtype, check_scale
from hal.ops.shard import Shard, check_shard
from hal.ops.softmax import dense_attention


@dataclass(frozen=True)
class GroupedHeads(Spec):
    """Query heads that share key heads in equal groups."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    scale: float | None = None

    @property
    def out_dim(self) -> int:
        """`value_dim`, by default `head_dim`."""
        return self.head_dim if self.value_dim is None else self.value_dim

    @property
    def softmax_scale(self) -> float:
        """`scale`, by default head_dim^-½."""
        return float(self.head_dim**-0.5 if self.scale is None else self.scale)

    def check(self) -> None:
        self.require_sizes("heads", "kv_heads", "head_dim")
        require_multiple("heads", self.heads, "kv_heads", self.kv_heads)
        if self.value_dim is not None:
            self.require_sizes("value_dim")
        if self.scale is not None:
            require_positive("scale", self.scale)

    def output_shape(self) -> tuple[int, ...]:
        return self.heads, self.out_dim


@dataclass(slots=True)
class AttentionCall(Call):
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    sinks: Tensor | None
    k_scale: Scale
    v_scale: Scale


@dataclass(frozen=True)
class Attention(GroupedHeads, PagedSpec):
    """Writes the new keys, then attends causally.

    A window includes the token itself. The cap is c·tanh(s/c) on scaled scores. A sink is one
    more logit per head, with no value.

    With a `chunk`, the token at t sees only positions s with s // chunk == t // chunk. A layer that
    is `bidirectional` also lets a token see the later ones in its range of `Batch.bidirectional`.

    With a `shard` it stores and attends to only that rank's tokens, and only rank 0 counts the
    sinks. The ranks' results, merged by LSE, are the layer's.
    """

    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    cache_dtype: torch.dtype | None = None
    chunk: int | None = None
    bidirectional: bool = False
    shard: Shard | None = field(default=None, kw_only=True)

    call_type: ClassVar[type[Call]] = AttentionCall
    unstored_fields: ClassVar[tuple[str, ...]] = ("chunk", "bidirectional", "shard")
    scaled_parts: ClassVar[tuple[str, ...]] = ("k", "v")

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        sinks: Tensor | None = None,
        bidirectional: Sequence[tuple[int, int]] = (),
    ) -> tuple[Tensor, Tensor]:
        """(out, lse) of one sequence in float64. `q` may hold only its last tokens.

        `bidirectional` has the sequence's ranges, each (start, end). With a `shard`, `k` and `v`
        still hold every token, and the result is that rank's part.
        """
        return dense_attention(
            q,
            k,
            v,
            self.softmax_scale,
            window=self.window,
            chunk=self.chunk,
            bidirectional=bidirectional if self.bidirectional else (),
            soft_cap=self.soft_cap,
            sinks=sinks,
            shard=self.shard,
        )

    @property
    def reach(self) -> int | None:
        return self.window or self.chunk

    def first_reached(self, past: Any) -> Any:
        return super().first_reached(past) if self.chunk is None else past - past % self.chunk

    def check(self) -> None:
        super().check()
        if self.window is not None:
            self.require_sizes("window")
        if self.soft_cap is not None:
            require_positive("soft_cap", self.soft_cap)
        self.require_flags("sinks", "bidirectional")
        if self.chunk is not None:
            self.require_sizes("chunk")
            if self.window is not None or self.bidirectional:
                raise HalError("a layer with a chunk can have no window, and is not bidirectional")
        check_cache_dtype(self.cache_dtype)
        check_shard(self.shard)

    def arguments(self) -> tuple[Arg, ...]:
        return (
            Arg("q", (self.heads, self.head_dim)),
            Arg("k", (self.kv_heads, self.head_dim), optional=True),
            Arg("v", (self.kv_heads, self.out_dim), optional=True),
            Arg("sinks", (self.heads,), None, parameter=True, optional=not self.sinks),
        )

    def check_call(self, call: AttentionCall, device: torch.device) -> None:
        if (call.k is None) != (call.v is None):
            raise HalError("pass both k and v, or None for both")
        if call.sinks is not None and not self.sinks:
            raise HalError("sinks were passed, and the spec has sinks=False")
        if call.k_scale is not None or call.v_scale is not None:
            check_scale("k_scale", call.k_scale, self.cache_dtype, device)
            check_scale("v_scale", call.v_scale, self.cache_dtype, device)

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        stored = self.cache_dtype or dtype
        return {
            "k": Part((page_size, self.kv_heads, self.head_dim), stored),
            "v": Part((page_size, self.kv_heads, self.out_dim), stored),
        }

    def written(self, call: AttentionCall) -> tuple[dict[str, Tensor], dict[str, Scale]]:
        if call.k is None or call.v is None:
            return {}, {}
        return {"k": call.k, "v": call.v}, {"k": call.k_scale, "v": call.v_scale}
