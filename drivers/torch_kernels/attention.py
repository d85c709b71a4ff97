"""softmax(q·kᵀ)·v over groups of rows of similar length, padded to one shape.

A group's keys are read once, and its queries go by in blocks, so memory is linear in the context.
Padding repeats a row's own last token or key: no row ever touches memory that is not its own.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import (
    AbsorbedCall,
    Array,
    AttentionCall,
    Cache,
    Kernel,
    RaggedCall,
    Rows,
    to_device,
)

from .pages import Cells, locate, read
from .precision import without_autocast

S = TypeVar("S", bound=hal.Attention | hal.RaggedAttention | hal.LatentAttention)

GROUP_KEYS = 1 << 14  # read at once, unless one row has more
BLOCK_SCORES = 1 << 22  # held at once, unless one query has more
BLOCK_QUERIES = 256  # smaller blocks skip more of the causal mask's hidden half


class Group(NamedTuple):
    tokens: Tensor  # [rows, queries]
    cells: Cells  # [rows, keys] each
    first: Tensor | None  # [rows, queries]: the first key that each query sees; None if all are 0
    last: Tensor  # and the last
    blocks: list[tuple[slice, slice]]  # queries, and the keys that any of them sees
    real: Tensor  # the entries of tokens.flatten() that are not padding


def similar_rows(new: Array, keys: Array) -> Iterator[Array]:
    """Groups of rows whose sizes are within a factor of two, or small."""
    kinds = np.frexp(new - 1)[1] * 64 + np.frexp(keys.clip(128) - 1)[1]
    for kind in np.unique(kinds):
        alike = np.flatnonzero(kinds == kind)
        size = max(1, GROUP_KEYS // max(1, keys[alike].max(), new[alike].max()))
        yield from (alike[at : at + size] for at in range(0, len(alike), size))


def visible_keys(
    spec: hal.Spec, rows: Rows, which: Array, index: Array | int
) -> tuple[Array, Array]:
    """The first and the last key that token `index` of each of these rows sees."""
    position = rows.past[which] + index
    first = np.zeros_like(position)
    if isinstance(spec, hal.RaggedAttention) and not spec.causal:
        return first, first + rows.past[which] + rows.new[which] - 1
    if not isinstance(spec, hal.Attention):
        return first, position
    last = position
    if spec.bidirectional and rows.ahead is not None:
        last = position + rows.ahead[(rows.new.cumsum() - rows.new)[which] + index]
    return spec.first_reached(position), last


def visible_in_shard(
    spec: hal.Spec, shard: hal.Shard, rows: Rows, which: Array, index: Array | int
) -> tuple[Array, Array]:
    """The same among the keys that a shard holds. If it sees none, the last is before the first."""
    first, last = visible_keys(spec, rows, which, index)
    if isinstance(spec, hal.RaggedAttention):  # whose keys start at the new tokens
        return first, shard.held(last + 1) - shard.held(rows.past[which]) - 1
    return shard.held(first), shard.held(last + 1) - 1


class _Softmax(Kernel[S]):
    features: ClassVar[tuple[str, ...]] = ("shard",)
    soft_cap: float | None = None

    def cells(self, rows: Rows, which: Array, positions: Array) -> Cells:
        return locate(rows, which, positions, self)

    def plan(self, rows: Rows) -> list[Group]:
        every = np.arange(len(rows.new))
        if (shard := getattr(self.spec, "shard", None)) is None:
            visible = partial(visible_keys, self.spec, rows)
            reached = visible(every, 0)[0]
            keys = rows.past + rows.new - reached
            similar = similar_rows(rows.new, keys)
        else:
            visible = partial(visible_in_shard, self.spec, shard, rows)
            reached = visible(every, 0)[0]
            keys = visible(every, rows.new - 1)[1] + 1 - reached
            # Rows without keys go apart, since they have none for the padding to repeat.
            kinds = every[keys == 0], every[keys > 0]
            similar = (x[alike] for x in kinds for alike in similar_rows(rows.new[x], keys[x]))
        groups = []
        for alike in similar:
            which = alike[:, None]
            new, count = rows.new[which], keys[which]
            query = np.arange(new.max())
            index = np.minimum(query, new - 1)
            first, last = (x - reached[which] for x in visible(which, index))
            positions = reached[which] + np.minimum(np.arange(count.max()), count - 1)
            groups.append(
                Group(
                    tokens=to_device(rows.start[which] + index, self.device),
                    cells=self.cells(rows, which, positions),
                    first=to_device(first, self.device) if first.any() else None,
                    last=to_device(last, self.device),
                    blocks=list(self._blocks(first, last)),
                    real=to_device(np.flatnonzero(query < new), self.device),
                )
            )
        return groups

    def _blocks(self, first: Array, last: Array) -> Iterator[tuple[slice, slice]]:
        per_query = len(last) * self.spec.heads * max(1, last.max() + 1)
        size = int(np.clip(BLOCK_SCORES // per_query, 1, BLOCK_QUERIES))
        for at in range(0, last.shape[1], size):
            queries = slice(at, at + size)
            yield queries, slice(first[:, queries].min(), max(0, last[:, queries].max() + 1))

    def attend(
        self, group: Group, q: Tensor, k: Tensor, v: Tensor, call: Any, sinks: Tensor | None = None
    ) -> None:
        """q [rows, queries, H, D]; k and v float32 [rows, keys, Hkv, D or Dv]."""
        q = (q.float() * self.spec.softmax_scale).unflatten(2, (k.shape[2], -1)).transpose(1, 2)
        k, v = k.permute(0, 2, 3, 1), v.transpose(1, 2)
        outs, lses = [], []
        for queries, keys in group.blocks:
            block = q[:, :, queries]
            scores = (block.flatten(2, 3) @ k[..., keys]).unflatten(2, block.shape[2:4])
            if self.soft_cap is not None:
                scores = (scores / self.soft_cap).tanh_().mul_(self.soft_cap)
            key = torch.arange(keys.start, keys.stop, device=self.device)
            hidden = key > group.last[:, queries, None]
            if group.first is not None:
                hidden = hidden | (key < group.first[:, queries, None])
            scores.masked_fill_(hidden[:, None, :, None], -torch.inf)
            if sinks is not None or not scores.shape[-1]:  # one more logit, with no value
                extra = scores.new_full((*scores.shape[:-1], 1), -torch.inf)
                if sinks is not None:
                    extra[:] = sinks.reshape(len(k[0]), 1, -1, 1)
                scores = torch.cat([scores, extra], -1)
            top = scores.amax(-1, keepdim=True)
            empty = top == -torch.inf
            weights = scores.sub_(top.masked_fill(empty, 0)).exp_()
            total = weights.sum(-1, keepdim=True)
            out = weights[..., : len(key)].flatten(2, 3) @ v[:, :, keys]
            outs.append((out.unflatten(2, block.shape[2:4]) / total).masked_fill_(empty, 0))
            lses.append((top + total.log())[..., 0])
        tokens = group.tokens.flatten()[group.real]
        for target, parts in (call.out, outs), (call.lse, lses):
            if target is not None:
                whole = torch.cat(parts, 2).transpose(1, 2).flatten(2, 3).flatten(0, 1)
                target[tokens] = whole[group.real].to(target.dtype)


class TorchAttention(_Softmax[hal.Attention]):
    name = "torch-attention"
    features = ("chunk", "bidirectional", "shard")
    specs = (hal.Attention,)
    roles = ("long", "short")

    def __init__(self, setup: Any) -> None:
        super().__init__(setup)
        self.soft_cap = self.spec.soft_cap
        self._counts_sinks = self.spec.shard is None or self.spec.shard.rank == 0

    @without_autocast
    def run(self, plan: list[Group], call: AttentionCall, cache: Cache, workspace: Tensor) -> None:
        for group in plan:
            k = read(cache["k"], group.cells, call.k_scale)
            v = read(cache["v"], group.cells, call.v_scale)
            sinks = call.sinks if self._counts_sinks else None
            self.attend(group, call.q[group.tokens], k, v, call, sinks)


class TorchAbsorbed(_Softmax[hal.LatentAttention]):
    name = "torch-absorbed"
    specs = (hal.LatentAttention,)
    roles = ("absorbed",)

    @without_autocast
    def run(self, plan: list[Group], call: AbsorbedCall, cache: Cache, workspace: Tensor) -> None:
        for group in plan:
            latent = read(cache["latent"], group.cells, call.latent_scale)[:, :, None]
            k = torch.cat([latent, read(cache["rope"], group.cells)[:, :, None]], -1)
            q = torch.cat([call.q_latent[group.tokens], call.q_rope[group.tokens]], -1)
            self.attend(group, q, k, latent, call)


class TorchRagged(_Softmax[hal.RaggedAttention]):
    name = "torch-ragged"
    specs = (hal.RaggedAttention,)
    roles = ("long",)

    def cells(self, rows: Rows, which: Array, positions: Array) -> Cells:
        # A row without keys borrows key 0. All its scores are hidden, and its output is zeroed.
        keys = np.where(positions < 0, 0, rows.keys[which] + positions)
        return (to_device(keys, self.device),)

    @without_autocast
    def run(self, plan: list[Group], call: RaggedCall, cache: Cache, workspace: Tensor) -> None:
        for group in plan:
            k, v = call.k[group.cells].float(), call.v[group.cells].float()
            self.attend(group, call.q[group.tokens], k, v, call)
