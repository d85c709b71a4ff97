"""Paged attention by torch's fused softmax, in float32, over groups of rows of similar length.

A group's keys are copied a page at a time, which is three times as quick as a token at a time. The
cells of those pages that are not the row's own may hold anything, so they are cleared in the copy.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import hal
from hal.plugins import Array, AttentionCall, Cache, Kernel, Rows, Scale, Setup, as_bits

from ..torch_kernels.attention import BLOCK_QUERIES, BLOCK_SCORES, similar_rows, visible_keys
from ..torch_kernels.pages import restored
from ..torch_kernels.precision import without_autocast

KEPT_MASK = 1 << 18  # entries of a group's masks up to which the plan holds them for all layers
CACHED_BYTES = 1 << 19  # of a copy, for each thread, that stay in the processor's cache


class Block(NamedTuple):
    """Some queries of each row, and the keys that any of them sees."""

    queries: slice
    keys: slice
    first: Tensor | None  # [rows, 1, queries, 1], from keys.start; None if each sees them all
    last: Tensor | None
    mask: Tensor | None  # if it is kept

    def additive_mask(self) -> Tensor | None:
        if self.mask is not None or self.first is None or self.last is None:
            return self.mask
        key = torch.arange(self.keys.stop - self.keys.start, device="cpu")
        hidden = (key < self.first) | (key > self.last)
        return torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)


class Group(NamedTuple):
    rows: int
    tokens: slice | Tensor  # of the call: for each row, as many as the longest has
    leading: int  # how many they are, if they are the first of the call; else 0
    real: Tensor | None  # those of them that are not padding; None if all
    pages: Tensor  # for each row, as many as the longest reaches
    first_cell: int | None  # of the cache, if the group is one row whose pages follow each other
    cells: range  # of each row's pages: the keys that the blocks count
    foreign: Tensor | None  # those of all rows' cells that are not the row's own
    blocks: list[Block]
    triangular: bool  # each row's query i sees its keys 0 to i


class Copy(NamedTuple):
    """Two views of a group's keys or values in float32. The groups use one memory in turn."""

    pages: Tensor  # [pages, page_size, Hkv, D]
    by_head: Tensor  # [rows, Hkv, keys, D]


class CpuAttention(Kernel[hal.Attention]):
    name = "cpu-attention"
    features = ("chunk", "bidirectional")
    specs = (hal.Attention,)
    roles = ("long", "short")

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        spec = setup.spec
        if spec.soft_cap is not None or spec.sinks:
            return "torch's fused attention has no soft cap and no sinks"
        if spec.out_dim != spec.head_dim:
            return "torch's fused attention needs keys and values of one size"
        return None

    def plan(self, rows: Rows) -> list[tuple[Group, Copy, Copy]]:
        """Each group, with where its keys and values go. In decode every operator of `run` counts,
        so the views are made here."""
        first, _ = visible_keys(self.spec, rows, np.arange(len(rows.new)), 0)
        keys = rows.past + rows.new - first
        groups = [self._group(rows, which[:, None]) for which in self._together(rows.new, keys)]
        spec, pages = self.spec, max((len(group.pages) for group in groups), default=0)
        shape = (pages, self.setup.page_size, spec.kv_heads, spec.head_dim)
        with torch.inference_mode(False):  # `run` may be called in either mode
            k, v = (torch.empty(shape, dtype=torch.float32, device="cpu") for _ in "kv")
            return [(group, _copy_in(k, group), _copy_in(v, group)) for group in groups]

    def _together(self, new: Array, keys: Array) -> Iterator[Array]:
        """The rows of each group. Decode reads each key once, so its time is that of the copy."""
        key_and_value = 2 * self.spec.kv_heads * self.spec.head_dim * torch.float32.itemsize
        room = CACHED_BYTES * torch.get_num_threads() // key_and_value
        for which in similar_rows(new, keys):
            size = max(1, room // keys[which].max()) if new[which].max() == 1 else len(which)
            yield from (which[at : at + size] for at in range(0, len(which), size))

    def _group(self, rows: Rows, which: Array) -> Group:
        size, new = self.setup.page_size, rows.new[which]
        query = np.arange(new.max())
        index = np.minimum(query, new - 1)
        first, last = visible_keys(self.spec, rows, which, index)
        first_page, last_page = first[:, :1] // size, last[:, -1:] // size
        entries = np.minimum(first_page + np.arange((last_page - first_page).max() + 1), last_page)
        first, last = first - first_page * size, last - first_page * size

        cell = np.arange(entries.shape[1] * size)
        cells = range(first.min(), last.max() + 1)
        covered = (cell >= cells.start) & (cell < cells.stop)
        foreign = np.flatnonzero(covered & ((cell < first[:, :1]) | (cell > last[:, -1:])))
        tokens, real = (rows.start[which] + index).ravel(), np.flatnonzero(query < new)
        adjacent = (np.diff(tokens) == 1).all()
        pages = rows.pages(which, entries).ravel()
        in_a_row = len(which) == 1 and (np.diff(pages) == 1).all()
        return Group(
            rows=len(which),
            tokens=slice(tokens[0], tokens[-1] + 1) if adjacent else torch.from_numpy(tokens),
            leading=len(tokens) if adjacent and tokens[0] == 0 else 0,
            cells=cells,
            real=torch.from_numpy(real) if len(real) < len(tokens) else None,
            pages=torch.from_numpy(pages),
            first_cell=int(pages[0]) * size + cells.start if in_a_row else None,
            foreign=torch.from_numpy(foreign) if len(foreign) else None,
            blocks=self._blocks(first - cells.start, last - cells.start),
            triangular=len(query) > 1
            and bool((first == cells.start).all() and (last - first == index).all()),
        )

    def _blocks(self, first: Array, last: Array) -> list[Block]:
        per_query = len(last) * int(last.max() + 1)
        size = int(np.clip(BLOCK_SCORES // per_query, 1, BLOCK_QUERIES))
        blocks = []
        for at in range(0, last.shape[1], size):
            queries = slice(at, at + size)
            low, high = first[:, None, queries, None], last[:, None, queries, None]
            keys = slice(int(low.min()), int(high.max()) + 1)
            block = Block(queries=queries, keys=keys, first=None, last=None, mask=None)
            if low.max() > keys.start or high.min() + 1 < keys.stop:
                block = block._replace(
                    first=torch.from_numpy(low - keys.start),
                    last=torch.from_numpy(high - keys.start),
                )
                if per_query * last.shape[1] <= KEPT_MASK:
                    block = block._replace(mask=block.additive_mask())
            blocks.append(block)
        return blocks

    @without_autocast
    def run(self, plan: Any, call: AttentionCall, cache: Cache, workspace: Tensor) -> None:
        for group, keys, values in plan:
            k = _read(cache["k"], group, keys, call.k_scale)
            v = _read(cache["v"], group, values, call.v_scale)
            q = call.q if group.leading == call.q.shape[0] else call.q[group.tokens]
            q = q if q.dtype == torch.float32 else q.float()
            _store(call.out, group, self._attend(group, q, k, v))
            if call.lse is not None:
                _store(call.lse, group, self._log_sums(group, q.unflatten(0, (group.rows, -1)), k))

    def _attend(self, group: Group, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q [rows * queries, H, D], k and v [rows, Hkv, keys, D] -> [rows * queries, H, D]."""
        scale, shape = self.spec.softmax_scale, q.shape
        if shape[0] == group.rows:
            # A key head's query heads stand in for tokens, so that they read its keys together.
            q = q.reshape(group.rows, self.spec.kv_heads, -1, shape[2])
            mask = group.blocks[0].additive_mask()
            return scaled_dot_product_attention(q, k, v, mask, scale=scale).reshape(shape)
        q = q.unflatten(0, (group.rows, -1)).transpose(1, 2)
        if group.triangular:
            out = scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )
            return out.transpose(1, 2).flatten(0, 1)
        outs = [
            scaled_dot_product_attention(
                q[:, :, block.queries],
                k[:, :, block.keys],
                v[:, :, block.keys],
                attn_mask=block.additive_mask(),
                scale=scale,
                enable_gqa=True,
            ).transpose(1, 2)
            for block in group.blocks
        ]
        return torch.cat(outs, dim=1).flatten(0, 1)

    def _log_sums(self, group: Group, q: Tensor, k: Tensor) -> Tensor:
        """The fused operator does not return them. A head at a time bounds the scores' memory."""
        sums = q.new_empty(q.shape[:3])
        for block in group.blocks:
            mask = block.additive_mask()
            for head in range(self.spec.heads):
                keys = k[:, head * self.spec.kv_heads // self.spec.heads, block.keys]
                scores = q[:, block.queries, head] @ keys.mT * self.spec.softmax_scale
                scores = scores if mask is None else scores + mask[:, 0]
                sums[:, block.queries, head] = scores.logsumexp(-1)
        return sums.flatten(0, 1)


def _copy_in(memory: Tensor, group: Group) -> Copy:
    pages = memory[: len(group.pages)]
    cells = pages.view(group.rows, -1, *pages.shape[2:])[:, group.cells.start : group.cells.stop]
    return Copy(pages=pages, by_head=cells.transpose(1, 2))


def _read(part: Tensor, group: Group, copy: Copy, scale: Scale) -> Tensor:
    if part.dtype == torch.float32:
        page, cell, head, column = part.stride()
        if group.first_cell is not None and page == cell * part.shape[1]:  # It needs no copy.
            offset = part.storage_offset() + group.first_cell * cell
            return part.as_strided(copy.by_head.shape, (0, head, cell, column), offset)
        torch.index_select(part, 0, group.pages, out=copy.pages)
    else:
        copy.pages.copy_(
            restored(as_bits(part).index_select(0, group.pages).view(part.dtype), scale)
        )
    if group.foreign is not None:
        copy.pages.flatten(0, 1).index_fill_(0, group.foreign, 0)
    return copy.by_head


def _store(target: Tensor, group: Group, values: Tensor) -> None:
    if group.leading == target.shape[0]:
        target.copy_(values)
    elif group.real is None:
        target[group.tokens] = values.to(target.dtype)
    else:
        assert isinstance(group.tokens, Tensor)  # padding repeats a token
        target[group.tokens[group.real]] = values[group.real].to(target.dtype)
