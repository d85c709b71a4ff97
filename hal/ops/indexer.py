"""The indexer of sparse attention: it scores a sequence's entries, and keeps the best."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hal.limits import Limits
from hal.ops.base import Arg, Cache, Call, Part
from hal.ops.entries import EntrySpec
from hal.ops.records import check_block_scaled, quantise, rounded


@dataclass(slots=True)
class SelectCall(Call):
    q: Tensor
    k: Tensor | None
    weights: Tensor


@dataclass(frozen=True)
class Indexer(EntrySpec):
    """Writes the new keys, then scores each visible entry by Σ_h weights[h]·relu(q[h]·k).

    It gives the numbers of the best `top_k` in ascending order, and then -1. Of equal scores the
    earlier entry wins, and NaN is above all others. Entry j is the key of token (j + 1)·ratio - 1.

    With an 8-bit `cache_dtype`, each key and each query is rounded to it, with a scale of its own.
    """

    heads: int
    head_dim: int
    top_k: int
    ratio: int = 1
    cache_dtype: torch.dtype | None = None

    call_type: ClassVar[type[Call]] = SelectCall
    output_dtype: ClassVar[torch.dtype | None] = torch.int32

    def scores(self, q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        """[T, entries] of one sequence in float64, visible or not. `k` has all its tokens."""
        q, k = q.double(), k[self.ratio - 1 :: self.ratio].double()
        if self.cache_dtype is not None:
            q, k = (rounded(x, self.cache_dtype, self.head_dim) for x in (q, k))
        scores = q.new_zeros(len(q), len(k))
        for head in range(self.heads):
            scores += weights[:, head, None].double() * (q[:, head] @ k.T).relu()
        return scores

    def reference(self, q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        """int32 [T, top_k] of one sequence. `q` and `weights` may hold only its last tokens."""
        chosen = torch.full((len(q), self.top_k), -1, dtype=torch.int32, device=q.device)
        for token, scores in enumerate(self.scores(q, k, weights)):
            seen = scores[: (len(k) - len(q) + token + 1) // self.ratio]
            best = (seen + 0.0).argsort(descending=True, stable=True)[: self.top_k]
            chosen[token, : len(best)] = best.sort().values
        return chosen

    @property
    def tokens_per_entry(self) -> int:
        return self.ratio

    def check(self) -> None:
        self.require_sizes("heads", "head_dim", "top_k", "ratio")
        check_block_scaled(self.cache_dtype)

    def arguments(self) -> tuple[Arg, ...]:
        return (
            Arg("q", (self.heads, self.head_dim)),
            Arg("k", (self.head_dim,), optional=True),
            Arg("weights", (self.heads,), parameter=True),
        )

    def output_shape(self) -> tuple[int, ...]:
        return (self.top_k,)

    def vectors(self) -> dict[str, tuple[int, ...]]:
        return {"k": (self.head_dim,)}

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        parts = super().parts(limits, self.cache_dtype or dtype, page_size)
        if self.cache_dtype is not None:
            parts["scales"] = Part((page_size // self.ratio,), torch.float32)
        return parts

    def encode(self, vectors: Cache) -> dict[str, Tensor]:
        if self.cache_dtype is None:
            return dict(vectors)
        k, scales = quantise(vectors["k"], self.cache_dtype)
        return {"k": k, "scales": scales}

    def decode(self, parts: Cache, dtype: torch.dtype) -> dict[str, Tensor]:
        k = parts["k"].float()
        return {"k": k if self.cache_dtype is None else k * parts["scales"][..., None]}
