"""The dense softmax behind every attention reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hal.ops.shard import Shard


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    bidirectional: Sequence[tuple[int, int]] = (),
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    shard: Shard | None = None,
) -> tuple[Tensor, Tensor]:
    """(out [T, H, Dv], lse [T, H]) in float64. The last query stands at the last key.

    With a `shard` it is that rank's part: of all the keys, those that it holds.
    """
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("thd,shd->ths", q.double(), k) * scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if causal:
        query = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None, None]
        key = torch.arange(len(k), device=q.device)
        seen = key <= query
        for start, end in bidirectional:
            seen |= (start <= query) & (query < end) & (start <= key) & (key < end)
        if window is not None:
            seen &= query - key < window
        if chunk is not None:
            seen &= query // chunk == key // chunk
        if shard is not None:
            seen &= key // shard.interleave % shard.ranks == shard.rank
        scores = scores.masked_fill(~seen, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None and (shard is None or shard.rank == 0):
        lse = torch.logaddexp(lse, sinks.double())
    weights = (scores - lse.masked_fill(lse == -torch.inf, 0)[..., None]).exp()
    return torch.einsum("ths,shd->thd", weights, v), lse
