"""The best entries of each token, over groups of rows of similar length.

The entries go by in chunks, and each token keeps only its best so far, so no tensor of scores
grows with the context.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Kernel, Rows, SelectCall, to_device

from .attention import similar_rows
from .entries import read_entries
from .precision import without_autocast

CHUNK_ENTRIES = 1 << 13
BLOCK_SCORES = 1 << 22  # held at once, unless one token of each row has more
UNSEEN = torch.iinfo(torch.int64).min  # the rank below all others
LAST_ENTRY = torch.iinfo(torch.int32).max


class Group(NamedTuple):
    tokens: Tensor  # [rows, queries]; a shorter row repeats its last
    visible: Tensor  # [rows, queries, 1]: entries
    page_tables: Tensor  # [rows, 1]: where each starts in `tables`
    tables: Tensor
    entries: int  # the most that any token sees
    real: Tensor  # the entries of tokens.flatten() that are not padding


class TorchIndexer(Kernel[hal.Indexer]):
    name = "torch-indexer"
    specs = (hal.Indexer,)
    roles = ("long", "short")

    def plan(self, rows: Rows) -> list[Group]:
        groups = []
        for alike in similar_rows(rows.new, self.spec.visible(rows.past + rows.new - 1)):
            which = alike[:, None]
            query = np.arange(rows.new[which].max())
            index = np.minimum(query, rows.new[which] - 1)
            visible = self.spec.visible(rows.past[which] + index)
            groups.append(
                Group(
                    tokens=to_device(rows.start[which] + index, self.device),
                    visible=to_device(visible[..., None], self.device),
                    page_tables=to_device(rows.keys[which], self.device),
                    tables=rows.table[0],
                    entries=int(visible.max()),
                    real=to_device(np.flatnonzero(query < rows.new[which]), self.device),
                )
            )
        return groups

    @without_autocast
    def run(self, plan: list[Group], call: SelectCall, cache: Cache, workspace: Tensor) -> None:
        spec = self.spec
        for group in plan:
            q = spec.decode(spec.encode({"k": call.q[group.tokens]}), self.setup.dtype)["k"]
            weights = call.weights[group.tokens].float()[:, :, None]
            best = group.tokens.new_full((*group.tokens.shape, spec.top_k), UNSEEN)
            for first in range(0, group.entries, CHUNK_ENTRIES):
                last = min(first + CHUNK_ENTRIES, group.entries)
                entries = torch.arange(first, last, device=self.device)
                k = self._keys(cache, group, entries)
                size = max(1, BLOCK_SCORES // (len(k) * spec.heads * len(entries)))
                for at in range(0, q.shape[1], size):
                    some = slice(at, at + size)
                    products = (q[:, some].flatten(1, 2) @ k.mT).unflatten(1, (-1, spec.heads))
                    ranks = _ranks((weights[:, some] @ products.relu_())[:, :, 0], entries)
                    ranks.masked_fill_(entries >= group.visible[:, some], UNSEEN)
                    both = torch.cat([best[:, some], ranks], -1)
                    best[:, some] = both.topk(spec.top_k, sorted=False).values
            chosen = (LAST_ENTRY - (best & LAST_ENTRY)).flatten(0, 1)[group.real].sort().values
            chosen.masked_fill_(chosen == LAST_ENTRY, -1)
            call.out[group.tokens.flatten()[group.real]] = chosen.int()

    def _keys(self, cache: Cache, group: Group, entries: Tensor) -> Tensor:
        """[rows, entries, D]. Past its end a row repeats a cell of its own, which nothing sees."""
        size = self.setup.page_size // self.spec.ratio
        own = torch.minimum(entries, group.visible[:, -1] - 1).clamp(min=0)
        pages = group.tables[group.page_tables + own // size].long()
        return read_entries(self, cache, (pages, own % size))["k"]


def _ranks(scores: Tensor, entries: Tensor) -> Tensor:
    """Distinct integers in the spec's order: the score's bits, and then the earlier entry."""
    bits = scores.view(torch.int32).long()
    ordered = torch.where(bits < 0, -(bits & LAST_ENTRY), bits)  # in which -0.0 is 0.0
    return ordered.masked_fill_(scores.isnan(), LAST_ENTRY) * (1 << 32) + (LAST_ENTRY - entries)
