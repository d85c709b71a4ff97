"""Attention over the paged caches: every phase of `Attention`, and MLA's short rows.

The operator serves requests: adjacent queries, the last of which sees all of the request's keys.
A row is one request. A bucket fixes the number of requests and of tokens, and none may be empty,
so its spare tokens become requests of their own, and rows are cut in two until the count is right.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from hal.plugins import AbsorbedCall, Array, AttentionCall, Cache, Rows, Setup, spans

from . import limits
from .blocks import BlockKernel, count_blocks, find_blocks
from .fused import Fused
from .graphs import Lengths
from .limits import BLOCK, MOST_LATENT_QUERIES

S = TypeVar("S", bound=hal.Attention | hal.LatentAttention)


class Plan(NamedTuple):
    tokens: int
    lengths: Lengths
    table: Tensor  # [requests, blocks]
    spare: Tensor | None  # [tokens, 1], with a bucket: 1 for padding


def count_requests(rows: int, tokens: int) -> int:
    """Enough for any step of a bucket: the rows, and the padding in the longest legal pieces."""
    return rows + -(-(tokens - rows) // MOST_LATENT_QUERIES)


def _most_requests(setup: Setup[Any]) -> int:
    rows = min(setup.limits.rows, setup.limits.tokens)
    if setup.role == "long":
        return rows
    return count_requests(rows, min(setup.limits.tokens, rows * setup.limits.short))


def _request_ends(rows: Rows) -> Array:
    ends = np.cumsum(rows.new)
    if rows.bucket is None:
        return ends
    last = np.zeros(rows.tokens, bool)
    last[ends - 1] = True
    last[rows.new.sum() :][::-MOST_LATENT_QUERIES] = True
    missing = count_requests(rows.count, rows.tokens) - last.sum()
    last[np.flatnonzero(~last)[::-1][:missing]] = True  # padding first: a cut row is read twice
    return np.flatnonzero(last) + 1


def _fit(x: Tensor, tokens: int, heads: int) -> Tensor:
    """Cut or zero-padded to [tokens, heads, D], and contiguous."""
    x = x[:tokens]
    if x.shape[:2] != (tokens, heads):
        x = pad(x, (0, 0, 0, heads - x.shape[1], 0, tokens - len(x)))
    return x.contiguous()


class _Paged(BlockKernel[S]):
    adjacent = True
    capturable = True

    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        self._width = count_blocks(setup.limits.context)
        self.metadata = _most_requests(setup) * self._width + setup.limits.tokens + 8
        self._replayed: dict[tuple[int, hal.Bucket], Lengths] = {}

    def plan(self, rows: Rows) -> Plan:
        ends, live = _request_ends(rows), int(rows.new.sum())
        real = ends <= live
        row = np.searchsorted(np.cumsum(rows.new), ends[real])
        keys = np.diff(ends, prepend=0)  # padding attends to block 0, and is then discarded
        keys[real] = rows.past[row] + ends[real] - rows.start[row]
        used = -(-keys[real] // BLOCK)
        request, block = np.repeat(np.arange(len(used)), used), spans(np.zeros_like(used), used)
        table = np.zeros((len(ends), self._width if rows.bucket else used.max()), np.int32)
        table[request, block] = find_blocks(rows, row[request], block, self.setup.page_size)
        uploaded = rows.upload(table)
        if rows.bucket is None:
            return Plan(live, Lengths(ends.tolist(), keys.tolist()), uploaded, None)
        # A lane and a bucket fix the table's address, so a graph finds its step's lengths here.
        lengths = self._replayed.setdefault((uploaded.data_ptr(), rows.bucket), Lengths())
        lengths.queries, lengths.keys = ends.tolist(), keys.tolist()
        spare = rows.upload(np.arange(rows.tokens)[:, None] >= live)
        return Plan(rows.tokens, lengths, uploaded, spare)

    def emit(
        self, plan: Plan, call: AttentionCall | AbsorbedCall, out: Tensor, lse: Tensor | None
    ) -> None:
        if plan.spare is not None:
            spare = plan.spare != 0
            out = out.masked_fill(spare[..., None], 0)
            lse = None if lse is None else lse.masked_fill(spare, -torch.inf)
        for target, result in (call.out, out), (call.lse, lse):
            if target is not None and result is not None:
                target[: plan.tokens] = result[: len(target), : self.spec.heads]


class AscendAttention(_Paged[hal.Attention]):
    name = "ascend-attention"
    specs = (hal.Attention,)
    roles = ("long", "short")

    @classmethod
    def decline(cls, setup: Setup[hal.Attention]) -> str | None:
        return (
            limits.paged(setup.spec, setup.dtype)
            or limits.blocks(setup.page_size)
            or limits.step(_most_requests(setup), setup.limits.tokens)
        )

    def __init__(self, setup: Setup[hal.Attention]) -> None:
        super().__init__(setup)
        spec = self.spec
        self._fused = Fused(setup.driver, spec.kv_heads, spec.out_dim, spec.softmax_scale)

    def run(self, plan: Plan, call: AttentionCall, cache: Cache, workspace: Tensor) -> None:
        k, v = (cache[name].view(-1, BLOCK, *cache[name].shape[2:]).flatten(2) for name in "kv")
        out, lse = self._fused(
            _fit(call.q, plan.tokens, self.spec.heads),
            k,
            v,
            plan.lengths,
            causal=True,
            lse=call.lse is not None or call.sinks is not None,
            block_table=plan.table,
            block_size=BLOCK,
        )
        if call.sinks is not None and lse is not None:
            # The operator's own sinks are bfloat16, and no document says if its LSE has them.
            total = torch.logaddexp(lse, call.sinks.float().expand_as(lse))
            out, lse = out * (lse - total).exp()[..., None], total
        self.emit(plan, call, out, lse)


class AscendAbsorbed(_Paged[hal.LatentAttention]):
    name = "ascend-absorbed"
    specs = (hal.LatentAttention,)
    roles = ("absorbed",)

    @classmethod
    def decline(cls, setup: Setup[hal.LatentAttention]) -> str | None:
        if (queries := setup.limits.short) > MOST_LATENT_QUERIES:
            return f"a row may verify {queries} tokens, and the most is {MOST_LATENT_QUERIES}"
        return (
            limits.absorbed(setup.spec, setup.dtype)
            or limits.blocks(setup.page_size)
            or limits.step(_most_requests(setup), setup.limits.tokens)
        )

    def __init__(self, setup: Setup[hal.LatentAttention]) -> None:
        super().__init__(setup)
        self._heads = 1 << (self.spec.heads - 1).bit_length()  # the operator takes powers of two
        self._fused = Fused(setup.driver, 1, self.spec.latent_dim, self.spec.softmax_scale)

    def run(self, plan: Plan, call: AbsorbedCall, cache: Cache, workspace: Tensor) -> None:
        latent, rope = (
            part.view(-1, 1, BLOCK, part.shape[-1]) for part in (cache["latent"], cache["rope"])
        )
        out, lse = self._fused(
            _fit(call.q_latent, plan.tokens, self._heads),
            latent,
            latent,
            plan.lengths,
            causal=True,
            lse=call.lse is not None,
            query_rope=_fit(call.q_rope, plan.tokens, self._heads),
            key_rope=rope,
            block_table=plan.table,
            block_size=BLOCK,
        )
        self.emit(plan, call, out, lse)
