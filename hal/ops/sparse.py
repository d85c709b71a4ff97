"""Softmax attention over chosen or compressed entries of a paged cache."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hal.errors import HalError, require_int, require_multiple
from hal.limits import Limits
from hal.ops.attention import GroupedHeads
from hal.ops.base import Arg, Cache, Call, Part
from hal.ops.entries import EntrySpec
from hal.ops.records import Record, check_block_scaled, rounded
from hal.ops.softmax import dense_attention

SCALE_BLOCK = 128


@dataclass(slots=True)
class SparseCall(Call):
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    indices: Tensor | None
    sinks: Tensor | None


@dataclass(frozen=True)
class SparseAttention(GroupedHeads, EntrySpec):
    """Writes the new entries, then attends. Entry j is token (j + 1)·ratio - 1, and is visible
    from that token on.

    With `top_k`, a token attends to the entries in its row of the call's `indices`. A negative one
    is padding, a repeated one counts again, and one that is not visible gives NaN. Otherwise it
    attends to all visible entries, or to the last `window`.

    With `shared_kv`, one vector is stored, and the value is its first `value_dim` channels. An
    8-bit `cache_dtype` then has a scale for each `scale_block` channels, and leaves the last
    `rope_dim` in the activations' dtype.
    """

    top_k: int | None = None
    window: int | None = None
    ratio: int = 1
    sinks: bool = False
    shared_kv: bool = False
    cache_dtype: torch.dtype | None = None
    scale_block: int = SCALE_BLOCK
    rope_dim: int = 0

    call_type: ClassVar[type[Call]] = SparseCall

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None = None,
        *,
        indices: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """(out, lse) of one sequence in float64. The queries may be only its last tokens."""
        if (indices is None) != (self.top_k is None):
            raise HalError(f"indices go with a top_k, and only with one: top_k is {self.top_k}")
        if (v is None) != self.shared_kv:
            raise HalError(f"pass v unless the spec has shared_kv, which is {self.shared_kv}")
        first, k = len(k) - len(q), k[self.ratio - 1 :: self.ratio].double()
        if self.cache_dtype is not None:
            narrow, rope = k.split([self.head_dim - self.rope_dim, self.rope_dim], -1)
            k = torch.cat([rounded(narrow, self.cache_dtype, self.scale_block), rope], -1)
        v = k[..., : self.out_dim] if v is None else v[self.ratio - 1 :: self.ratio]
        out = k.new_full((len(q), self.heads, self.out_dim), torch.nan)
        lse = k.new_full((len(q), self.heads), torch.nan)
        for token in range(len(q)):
            visible = (first + token + 1) // self.ratio
            if indices is None:
                seen = torch.arange(visible, device=k.device)[-(self.window or visible) :]
            else:
                seen = indices[token][indices[token] >= 0].long()
            if (seen < visible).all():
                out[token], lse[token] = dense_attention(
                    q[token, None], k[seen], v[seen], self.softmax_scale, causal=False, sinks=sinks
                )
        return out, lse

    @property
    def tokens_per_entry(self) -> int:
        return self.ratio

    @property
    def reach(self) -> int | None:
        return self.window

    def record(self, dtype: torch.dtype) -> Record | None:
        """The bytes of an entry, if the cache has 8 bits. `dtype` is the activations'."""
        if self.cache_dtype is None:
            return None
        channels = self.head_dim - self.rope_dim
        return Record(channels, self.scale_block, self.rope_dim, self.cache_dtype, dtype)

    def check(self) -> None:
        super().check()
        self.require_sizes("ratio", "scale_block")
        self.require_sizes(*(x for x in ("top_k", "window") if getattr(self, x) is not None))
        self.require_flags("sinks", "shared_kv")
        require_int("rope_dim", self.rope_dim, 0, self.head_dim - 1)
        if self.window is not None and (self.top_k is not None or self.ratio > 1):
            raise HalError("a layer with a window can have no top_k and no ratio")
        if self.shared_kv:
            require_int("kv_heads, with shared_kv,", self.kv_heads, most=1)
            require_int("value_dim, with shared_kv,", self.out_dim, most=self.head_dim)
        check_block_scaled(self.cache_dtype)
        if self.cache_dtype is not None:
            if not self.shared_kv:
                raise HalError(f"cache_dtype is {self.cache_dtype}, which needs shared_kv=True")
            channels = self.head_dim - self.rope_dim
            require_multiple("head_dim - rope_dim", channels, "scale_block", self.scale_block)

    def arguments(self) -> tuple[Arg, ...]:
        return (
            Arg("q", (self.heads, self.head_dim)),
            *(Arg(name, shape, optional=True) for name, shape in self.vectors().items()),
            *([Arg("indices", (self.top_k,), dtype=torch.int32)] if self.top_k else []),
            *([Arg("sinks", (self.heads,), None, parameter=True)] if self.sinks else []),
        )

    def check_call(self, call: SparseCall, device: torch.device) -> None:
        if self.shared_kv and call.v is not None:
            raise HalError("v was passed, and the spec has shared_kv=True")
        if not self.shared_kv and (call.k is None) != (call.v is None):
            raise HalError("pass both k and v, or None for both")
        if call.indices is not None and self.top_k is None:
            raise HalError("indices were passed, and the spec has no top_k")
        if call.sinks is not None and not self.sinks:
            raise HalError("sinks were passed, and the spec has sinks=False")

    def vectors(self) -> dict[str, tuple[int, ...]]:
        keys: dict[str, tuple[int, ...]] = {"k": (self.kv_heads, self.head_dim)}
        return keys if self.shared_kv else keys | {"v": (self.kv_heads, self.out_dim)}

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        if record := self.record(dtype):
            return {"k": Part((page_size // self.ratio, 1, record.bytes), torch.uint8)}
        return super().parts(limits, dtype, page_size)

    def encode(self, vectors: Cache) -> dict[str, Tensor]:
        record = self.record(vectors["k"].dtype)
        return {"k": record.pack(vectors["k"])} if record else dict(vectors)

    def decode(self, parts: Cache, dtype: torch.dtype) -> dict[str, Tensor]:
        record = self.record(dtype)
        return {"k": record.unpack(parts["k"])} if record else super().decode(parts, dtype)
