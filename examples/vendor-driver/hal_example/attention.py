"""Pages in the imagined chip's own layout, and decode on them.

`k_blocks` is [pages, heads, D / 8, tokens, 8]: the keys, transposed in blocks of channels.
`k_sums` is [pages, tokens, heads]: each key's sum. `v` is the standard part. With `write` and
`gather`, hal exports these pages, and runs its fallbacks on them for prefill and for windows.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import AttentionCall, Cache, Gather, Kernel, Rows, Setup, Write

Cells = tuple[Tensor, Tensor]  # each token's page, and its offset there


class OnBlocks(Kernel[hal.Attention]):
    specs = (hal.Attention,)
    own_layout = True

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        return None if "k_blocks" in setup.parts else "this layer has the standard layout"

    def cells(self, rows: Rows, row: int, first: int) -> Cells:
        """Of a row's positions from `first` to its end."""
        positions = np.arange(first, rows.past[row] + rows.new[row])
        entries, offsets = np.divmod(positions, self.setup.page_size)
        return torch.as_tensor(rows.pages(np.array(row), entries)), torch.as_tensor(offsets)


def keys(cache: Cache, cells: Cells) -> Tensor:
    return cache["k_blocks"][cells[0], :, :, cells[1]].flatten(2)


class ExampleWrite(OnBlocks):
    name, roles = "example-write", ("write",)

    def run(self, plan: None, call: Write, cache: Cache, workspace: Tensor) -> None:
        blocks, size = cache["k_blocks"], self.setup.page_size
        # Locations outside the cache are padding.
        [tokens] = torch.where((call.locations >= 0) & (call.locations < len(blocks) * size))
        pages, offsets = call.locations[tokens] // size, call.locations[tokens] % size
        k = call.values["k"][tokens]
        blocks[pages, :, :, offsets] = k.unflatten(2, (-1, blocks.shape[-1]))
        cache["k_sums"][pages, offsets] = k.float().sum(-1)
        cache["v"][pages, offsets] = call.values["v"][tokens]


class ExampleGather(OnBlocks):
    name, roles = "example-gather", ("gather",)

    def plan(self, rows: Rows) -> list[tuple[slice, Cells]]:
        return [
            (slice(start, start + new), self.cells(rows, row, past))
            for row, (start, new, past) in enumerate(zip(rows.start, rows.new, rows.past))
        ]

    def run(self, plan: Any, call: Gather, cache: Cache, workspace: Tensor) -> None:
        for tokens, cells in plan:
            call.targets["k"][tokens] = keys(cache, cells)
            call.targets["v"][tokens] = cache["v"][cells]


class ExampleDecode(OnBlocks):
    """The chip multiplies by centred queries, so q·k = (q - mean)·k + mean·sum(k)."""

    name, roles = "example-decode", ("short",)

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        if setup.spec.window or setup.spec.soft_cap or setup.spec.sinks:
            return "it has no windows, caps or sinks"
        return super().decline(setup)

    def plan(self, rows: Rows) -> list[tuple[slice, Cells]]:
        return [
            (slice(start, start + new), self.cells(rows, row, 0))
            for row, (start, new) in enumerate(zip(rows.start, rows.new))
        ]

    @torch.autocast("cpu", enabled=False)  # type: ignore[untyped-decorator]
    def run(self, plan: Any, call: AttentionCall, cache: Cache, workspace: Tensor) -> None:
        for tokens, cells in plan:
            k, v, sums = (
                keys(cache, cells).float(),
                cache["v"][cells].float(),
                cache["k_sums"][cells],
            )
            q = (
                call.q[tokens].float().unflatten(1, (self.spec.kv_heads, -1))
            )  # [T, heads, group, D]
            mean = q.mean(-1, keepdim=True)
            scores = torch.einsum("thgd,shd->thgs", q - mean, k) + mean * sums.T[:, None]
            later = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
            scores = (scores * self.spec.softmax_scale).masked_fill(
                later[:, None, None], -torch.inf
            )
            call.out[tokens] = torch.einsum("thgs,shd->thgd", scores.softmax(-1), v).flatten(1, 2)
            if call.lse is not None:
                call.lse[tokens] = scores.logsumexp(-1).flatten(1)
