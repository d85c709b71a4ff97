"""Pooling: each token that ends a group reads the group back from the cache."""

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, CompressCall, Rows, spans, to_device

from .entries import Block, EntryReader


class TorchCompressor(EntryReader[hal.Compressor]):
    name = "torch-compressor"
    specs = (hal.Compressor,)

    def plan(self, rows: Rows) -> tuple[Tensor, list[Block]]:
        """The tokens that end no group, and blocks of the others."""
        ends = (spans(rows.past, rows.new) + 1) % self.spec.ratio == 0
        others = to_device(spans(rows.start, rows.new)[~ends], self.device)
        return others, list(self.blocks(rows, ends * self.spec.reach))

    def run(
        self, plan: tuple[Tensor, list[Block]], call: CompressCall, cache: Cache, workspace: Tensor
    ) -> None:
        spec, (others, blocks) = self.spec, plan
        call.out.index_fill_(0, others, 0)
        for block in blocks:
            positions = block.positions + torch.arange(1 - spec.reach, 1, device=self.device)
            read = self.read(cache, block, positions, positions >= 0)
            x = read["x"]  # [tokens, reach, width]
            logits = read["gates"] if spec.gated else torch.zeros_like(x)
            if call.bias is not None:
                logits += call.bias.float().repeat(1 + spec.overlap, 1)
            logits.masked_fill_(positions[..., None] < 0, -torch.inf)
            pooled = (self._pool(logits).softmax(1) * self._pool(x)).sum(1)
            call.out[block.tokens] = pooled.to(call.out.dtype)

    def _pool(self, window: Tensor) -> Tensor:
        """[tokens, reach, width] -> [tokens, reach, channels]"""
        if not self.spec.overlap:
            return window
        ratio, channels = self.spec.ratio, self.spec.channels
        return torch.cat([window[:, :ratio, :channels], window[:, ratio:, channels:]], 1)
