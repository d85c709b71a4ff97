"""What the kernels that attend over a paged cache share."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from hal.plugins import AbsorbedCall, AttentionCall, Cache, Rows, Setup

from .blocks import BlockKernel
from .fused import Result
from .limits import BLOCK

S = TypeVar("S", bound=hal.Attention | hal.LatentAttention)


def most_rows(setup: Setup[Any]) -> int:
    return min(setup.limits.rows, setup.limits.tokens)


def most_new(setup: Setup[Any]) -> int:
    """Tokens in one row of this role."""
    return setup.limits.tokens if setup.role == "long" else setup.limits.short


def most_tokens(setup: Setup[Any]) -> int:
    return min(setup.limits.tokens, most_rows(setup) * most_new(setup))


def fitted(x: Tensor, tokens: int, heads: int) -> Tensor:
    """Cut or zero-padded to [tokens, heads, D], and contiguous."""
    x = x[:tokens]
    if x.shape[:2] != (tokens, heads):
        x = pad(x, (0, 0, 0, heads - x.shape[1], 0, tokens - len(x)))
    return x.contiguous()


def keys_and_values(cache: Cache) -> tuple[Tensor, Tensor]:
    """Each [blocks, 128, heads * D]."""
    k, v = (cache[name].view(-1, BLOCK, *cache[name].shape[2:]).flatten(2) for name in "kv")
    return k, v


def joined(results: Sequence[Result]) -> Result:
    """The results of calls on consecutive queries."""
    if len(results) == 1:
        return results[0]
    lses = [lse for _, lse in results if lse is not None]
    return Result(torch.cat([out for out, _ in results]), torch.cat(lses) if lses else None)


def with_sinks(result: Result, sinks: Tensor | None) -> Result:
    """The operator's own sinks have 16 bits, and no document says if its LSE includes them."""
    out, lse = result
    if sinks is None or lse is None:
        return result
    total = torch.logaddexp(lse, sinks.float().expand_as(lse))
    return Result(out * (lse - total).exp()[..., None], total)


def spare_tokens(rows: Rows) -> Tensor | None:
    """With a bucket, [tokens, 1]: 1 for padding."""
    if rows.bucket is None:
        return None
    return rows.upload(np.arange(rows.tokens)[:, None] >= rows.new.sum())


class PagedKernel(BlockKernel[S]):
    adjacent = True
    capturable = True

    def emit(
        self, result: Result, spare: Tensor | None, call: AttentionCall | AbsorbedCall
    ) -> None:
        out, lse = result
        if spare is not None:
            padding = spare != 0
            out = out.masked_fill(padding[..., None], 0)
            lse = None if lse is None else lse.masked_fill(padding, -torch.inf)
        for target, found in (call.out, out), (call.lse, lse):
            if target is not None and found is not None:
                target[: len(found)] = found[: len(target), : self.spec.heads]
