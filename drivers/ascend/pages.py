"""Writing tokens into pages and reading them back, with the vendor's scatter and gather.

Both move two parts at once, and want one dtype. So beside an int8 latent, the rope goes as bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Gather, Rows, Setup, Write, spans, starts

from ..torch_kernels.pages import restored, stored
from . import limits
from .blocks import BlockKernel, count_blocks, find_blocks
from .limits import BLOCK


def _decline(setup: Setup[Any]) -> str | None:
    return limits.copies(list(setup.parts.values()), setup.page_size)


def _as_blocks(parts: Sequence[Tensor]) -> list[Tensor]:
    """Each [blocks, 128, heads, D], in the dtype of the first."""
    heads = parts[0].shape[2] if parts[0].dim() == 4 else 1
    return [part.view(-1, BLOCK, heads, part.shape[-1]).view(parts[0].dtype) for part in parts]


class AscendWrite(BlockKernel[hal.Spec]):
    name = "ascend-write"
    specs = (hal.Attention, hal.LatentAttention)
    roles = ("write",)
    capturable = True

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        return _decline(setup)

    def run(self, plan: None, call: Write, cache: Cache, workspace: Tensor) -> None:
        tokens = min(len(call.locations), *map(len, call.values.values()))
        if not tokens:
            return
        caches, slots = _as_blocks([cache[name] for name in call.values]), call.locations[:tokens]
        if not call.dense:  # the operator skips a negative slot, and does not check the others
            slots = slots.masked_fill(slots >= len(caches[0]) * BLOCK, -1)
        values = [
            stored(x[:tokens], cache[name].dtype, call.scales[name]).contiguous()
            for name, x in call.values.items()
        ]
        torch.ops.npu.npu_scatter_pa_kv_cache(
            *(x.view(c.dtype).view(tokens, *c.shape[2:]) for x, c in zip(values, caches)),
            *caches,
            slots.contiguous(),
            cache_mode="Norm",  # the default is another layout
        )


class Plan(NamedTuple):
    blocks: Tensor  # [requests, 1]
    lengths: Tensor
    read: int  # their sum
    kept: slice | Tensor


class AscendGather(BlockKernel[hal.LatentAttention]):
    """The operator rounds an offset down to a block. So each block is a request, read from its
    start, and tokens before a row's first are dropped afterwards."""

    name = "ascend-gather"
    specs = (hal.LatentAttention,)
    roles = ("gather",)

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        return _decline(setup)

    def __init__(self, setup: Setup[hal.LatentAttention]) -> None:
        super().__init__(setup)
        rows, tokens, context = setup.limits.rows, setup.limits.tokens, setup.limits.context
        plans = 1 + -(-rows * context // setup.context_chunk)
        blocks = rows * (count_blocks(context) + 1) + plans  # each cut may repeat a block
        self.metadata = 2 * blocks + 8 * plans + tokens + 4

    def plan(self, rows: Rows) -> Plan:
        live = np.flatnonzero(rows.new)
        past, new = rows.past[live], rows.new[live]
        first, skipped = np.divmod(past, BLOCK)
        counts = -(-(skipped + new) // BLOCK)
        block, read = spans(first, counts), skipped + new
        found = find_blocks(rows, np.repeat(live, counts), block, self.setup.page_size)
        lengths = np.minimum(np.repeat(past + new, counts) - block * BLOCK, BLOCK)
        kept: slice | Tensor = slice(int(skipped[0]), None)
        if skipped[1:].any():  # only the new tokens: in a chunk of context, later rows start at 0
            kept = rows.upload(spans(starts(read) + skipped, new))
        return Plan(rows.upload(found[:, None]), rows.upload(lengths), int(read.sum()), kept)

    def run(self, plan: Plan, call: Gather, cache: Cache, workspace: Tensor) -> None:
        caches = _as_blocks([cache[name] for name in call.targets])
        found = [part.new_empty((plan.read, *part.shape[2:])) for part in caches]
        torch.ops.npu.npu_gather_pa_kv_cache(*caches, plan.blocks, plan.lengths, *found)
        for (name, target), tokens in zip(call.targets.items(), found):
            values = tokens.view(cache[name].dtype)[plan.kept][:, 0]
            scale = call.scales[name]
            target[: len(values)] = values if scale is None else restored(values, scale)
