"""Attention over chosen entries. Each token gathers its own."""

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Rows, SparseCall, spans

from .entries import Block, EntryReader
from .precision import without_autocast


class TorchSparse(EntryReader[hal.SparseAttention]):
    name = "torch-sparse"
    specs = (hal.SparseAttention,)

    def plan(self, rows: Rows) -> list[Block]:
        spec = self.spec
        visible = spec.visible(spans(rows.past, rows.new))
        reads = np.full_like(visible, spec.top_k) if spec.top_k else visible.clip(1, spec.window)
        return list(self.blocks(rows, reads))

    @without_autocast
    def run(self, plan: list[Block], call: SparseCall, cache: Cache, workspace: Tensor) -> None:
        spec = self.spec
        for block in plan:
            visible = spec.visible(block.positions)
            if call.indices is None:
                entries = visible - torch.arange(block.most, 0, -1, device=self.device)
            else:
                entries = call.indices[block.tokens].long()
            valid = (entries >= 0) & (entries < visible)
            read = self.read(cache, block, entries, valid)
            k = read["k"]  # [tokens, entries, Hkv, D]
            v = k[..., : spec.out_dim] if spec.shared_kv else read["v"]

            q = (call.q[block.tokens].float() * spec.softmax_scale).unflatten(
                1, (spec.kv_heads, -1)
            )
            scores = (q @ k.permute(0, 2, 3, 1)).masked_fill_(~valid[:, None, None], -torch.inf)
            lse = scores.logsumexp(-1, keepdim=True)
            if call.sinks is not None:
                lse = torch.logaddexp(lse, call.sinks.float().reshape(spec.kv_heads, -1, 1))
            lse.masked_fill_((entries >= visible).any(1).view(-1, 1, 1, 1), torch.nan)
            weights = scores.sub_(lse.masked_fill(lse == -torch.inf, 0)).exp_()
            call.out[block.tokens] = (weights @ v.transpose(1, 2)).flatten(1, 2).to(call.out.dtype)
            if call.lse is not None:
                call.lse[block.tokens] = lse.flatten(1)
