"""MLA for every driver, built from four small kernels: absorbed, ragged, gather and merge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hal.errors import HalError
from hal.ops.arguments import check_tensor
from hal.ops.base import Arg, Cache
from hal.ops.latent import AbsorbedCall, LatentAttention, LatentCall, RaggedShard
from hal.ops.merge import Merge, MergeCall
from hal.ops.paged import Gather
from hal.ops.ragged import RaggedAttention, RaggedCall
from hal.plugins.kernel import Kernel, Setup
from hal.plugins.rows import Column, Rows
from hal.utils.fields import starts
from hal.utils.tensors import Scratch


def _project(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """out[t, h] = x[t, h] @ weight[h]"""
    torch.bmm(x.transpose(0, 1), weight.to(x.dtype), out=out.transpose(0, 1))


class AbsorbedDecode(Kernel[LatentAttention]):
    """Moves w_uk into the queries and w_uv after the softmax, so that it attends to the latent."""

    name = "mla-absorbed"
    specs = (LatentAttention,)
    roles = ("short",)
    features = ("shard",)
    adjacent = True
    own_layout = True  # only its helpers touch the cache

    def __init__(self, setup: Setup[LatentAttention]) -> None:
        super().__init__(setup)
        self._attend = setup.choose(self.spec, "absorbed")
        tokens = min(setup.limits.tokens, setup.limits.rows * setup.limits.short)
        form = (tokens, self.spec.heads, self.spec.latent_dim), setup.dtype
        self._scratch = Scratch(q=form, out=form)
        self.workspace = self._scratch.bytes + self._attend.workspace
        self.alignment, self.capturable = self._attend.alignment, self._attend.capturable
        self.host_lengths, self.host_past = self._attend.host_lengths, self._attend.host_past

    def bind(self, caches: Sequence[Cache]) -> None:
        """Its helper was bound first, and may have given way to a backup."""
        self.capturable = self._attend.capturable
        self.host_lengths, self.host_past = self._attend.host_lengths, self._attend.host_past

    def plan(self, rows: Rows) -> tuple[Any, bool]:
        return self._attend.plan(rows), rows.bucket is not None

    def run(self, plan: Any, call: LatentCall, cache: Cache, workspace: Tensor) -> None:
        rows, padded = plan
        tokens = min(len(call.q_nope), len(call.out))
        views = self._scratch.views(workspace)
        inner = AbsorbedCall(views["q"][:tokens], call.q_rope, call.latent_scale)
        inner.out, inner.lse = views["out"][:tokens], call.lse
        if padded:
            inner.out.zero_()
        _project(call.q_nope[:tokens], call.w_uk, inner.q_latent)
        self._attend.run(rows, inner, cache, workspace[self._scratch.bytes :])
        _project(inner.out, call.w_uv.mT, call.out[:tokens])


class _Chunk(NamedTuple):
    keys: int
    queries: slice
    gather: Any
    attend: Any


class ExpandedPrefill(Kernel[LatentAttention]):
    """Attends causally to the new tokens, then to each chunk of cached ones, and merges by LSE.

    The rows' contexts are laid end to end and cut evenly, so that the workspace has a fixed size.
    New tokens are read back from the cache as well: they then round as later steps will see them.
    A shard expands only the tokens that it holds, and only the new ones need its mask.
    """

    name = "mla-expanded"
    specs = (LatentAttention,)
    roles = ("long",)
    features = ("shard",)
    adjacent = True
    own_layout = True  # only its helpers touch the cache
    host_past = True

    def __init__(self, setup: Setup[LatentAttention]) -> None:
        super().__init__(setup)
        spec, limits, dtype = self.spec, setup.limits, setup.dtype
        heads, width, tokens = spec.heads, spec.nope_dim + spec.rope_dim, limits.tokens
        self._gather = setup.choose(spec, "gather")
        sizes = heads, heads, width, spec.value_dim, spec.softmax_scale
        causal = RaggedShard(*sizes, shard=spec.shard) if spec.shard else RaggedAttention(*sizes)
        self._causal = setup.choose(causal, "long")
        self._full = setup.choose(RaggedAttention(*sizes, causal=False), "long")
        self._merge = setup.choose(Merge(), "merge")
        self._chunk = min(setup.context_chunk, limits.rows * limits.context)
        keys = max(self._chunk, tokens)
        self._scratch = Scratch(
            latent=((keys, spec.latent_dim), dtype),
            rope=((keys, spec.rope_dim), dtype),
            q=((tokens, heads, width), dtype),
            k=((keys, heads, width), dtype),
            v=((keys, heads, spec.value_dim), dtype),
            part=((tokens, heads, spec.value_dim), dtype),
            total=((tokens, heads, spec.value_dim), torch.float32),  # merges do not round
            part_lse=((tokens, heads), torch.float32),
            total_lse=((tokens, heads), torch.float32),
            next_lse=((tokens, heads), torch.float32),
        )
        inner = self._gather, self._causal, self._full, self._merge
        self.workspace = self._scratch.bytes + max(kernel.workspace for kernel in inner)
        self.alignment, self.host_lengths = self._causal.alignment, self._gather.host_lengths
        chunks = -(-limits.rows * limits.context // self._chunk)
        self.metadata = 2 * (2 * limits.rows + chunks) * len(Column)

    def bind(self, caches: Sequence[Cache]) -> None:
        self.host_lengths = self._gather.host_lengths

    def plan(self, rows: Rows) -> list[_Chunk]:
        tokens = int(rows.new.sum())
        if not tokens:
            return []
        if (shard := self.spec.shard) is None:
            past, keys = rows.past, tokens
            fresh = rows.derive(rows.start, rows.new, past, rows.keys)
            own = rows.derive(rows.start, rows.new, np.zeros_like(rows.new), rows.start)
        else:
            past = shard.held(rows.past)
            count = shard.held(rows.past + rows.new) - past
            keys = int(count.sum())
            fresh = rows.derive(starts(count), count, past, rows.keys)
            own = rows.derive(rows.start, rows.new, rows.past, starts(count))
        plans = (self._gather.plan(fresh), self._causal.plan(own)) if keys else (None, None)
        chunks = [_Chunk(keys, slice(tokens), *plans)]
        begins = starts(past)
        for low in range(0, int(past.sum()), self._chunk):
            first = (low - begins).clip(0, past)
            count = (low + self._chunk - begins).clip(0, past) - first
            touched = np.flatnonzero(count)
            some = slice(touched[0], touched[-1] + 1)  # rows between them may have no keys
            first, count, start, new = first[some], count[some], rows.start[some], rows.new[some]
            cached = rows.derive(starts(count), count, first, rows.keys[some])
            seen = rows.derive(start - start[0], new, count - new, starts(count))
            queries = slice(int(start[0]), int(start[-1] + new[-1]))
            chunks.append(
                _Chunk(int(count.sum()), queries, self._gather.plan(cached), self._full.plan(seen))
            )
        return chunks

    def run(self, plan: list[_Chunk], call: LatentCall, cache: Cache, workspace: Tensor) -> None:
        if not plan:
            return
        views, rest = self._scratch.views(workspace), workspace[self._scratch.bytes :]
        everything = plan[0].queries
        q, total, total_lse = (views[name][everything] for name in ("q", "total", "total_lse"))
        torch.cat([call.q_nope[everything], call.q_rope[everything]], -1, out=q)

        first_lse = total_lse if len(plan) > 1 else call.lse
        if plan[0].keys:
            first = RaggedCall(q, *self._keys(plan[0], call, cache, views, rest))
            first.out, first.lse = call.out, first_lse
            self._causal.run(plan[0].attend, first, {}, rest)
        else:  # other ranks hold all the new tokens
            assert first_lse is not None, "a shard's call returns its LSE"
            call.out[everything], first_lse[everything] = 0, -torch.inf
        if len(plan) == 1:
            return
        total.copy_(call.out[everything])
        for chunk in plan[1:]:
            some = chunk.queries
            part = RaggedCall(q[some], *self._keys(chunk, call, cache, views, rest))
            out, lse, merged = (views[n][: len(part.q)] for n in ("part", "part_lse", "next_lse"))
            part.out, part.lse = out, lse
            self._full.run(chunk.attend, part, {}, rest)
            joined = MergeCall(total[some], total_lse[some], out, lse, total[some], merged)
            self._merge.run(None, joined, {}, rest)
            total_lse[some] = merged
        call.out[everything] = total
        if call.lse is not None:
            call.lse[everything] = total_lse

    def _keys(
        self, chunk: _Chunk, call: LatentCall, cache: Cache, views: Cache, workspace: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The chunk's keys and values, for every head."""
        spec = self.spec
        latent, rope, k, v = (views[name][: chunk.keys] for name in ("latent", "rope", "k", "v"))
        read = Gather({"latent": latent, "rope": rope}, {"latent": call.latent_scale, "rope": None})
        self._gather.run(chunk.gather, read, cache, workspace)
        k_nope = k[..., : spec.nope_dim]
        k[..., spec.nope_dim :] = rope[:, None]
        if call.expand is None:
            shared = latent[:, None].expand(-1, spec.heads, -1)
            _project(shared, call.w_uk.mT, k_nope)
            _project(shared, call.w_uv.mT, v)
            return k, v
        given = call.expand(latent)
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise HalError(f"expand must return (k_nope, v), not {type(given).__name__}")
        for name, found, target in zip(("k_nope", "v"), given, (k_nope, v)):
            arg = Arg(f"expand's {name}", tuple(target.shape), None)
            check_tensor(arg, found, 0, target.dtype, target.device)
            target.copy_(found)
        return k, v
