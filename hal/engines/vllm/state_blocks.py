"""Which blocks hold the rows' states under prefix caching, worked out on the device.

The state after n tokens lives in column (n - 1) // block_size of a request's table, and a full
block is what a later request forks from. So a step reads the column of its `past`, writes the
column of its end, and nothing is remembered between steps.

A slot can give any length among its drafts. Where those straddle two blocks, the slot is copied
back into the earlier one after the step. The next step then finds its `past` in either column, and
if the earlier block fills up, it holds the state at its end.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton

from hal.engines.vllm.state import StateLayer

ROWS = 128  # that one program looks up
COPIERS = 8  # programs that share the copy of a slot
WORDS = 2048  # of 8 bytes, that one of them moves at a time


@triton.jit(do_not_specialize=["rows"])
def _find(
    tables: tl.tensor, width: tl.tensor, starts: tl.tensor, ends: tl.tensor,
    logit_starts: tl.tensor, found: tl.tensor, most_rows: tl.tensor, rows: tl.tensor,
    BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some rows of one group. A row has a logit for each draft, and one more."""
    group, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    end = tl.load(ends + row, live, 1)
    new = tl.load(starts + row + 1, live, 1) - tl.load(starts + row, live, 0)
    drafts = tl.load(logit_starts + row + 1, live, 1) - tl.load(logit_starts + row, live, 0) - 1
    table = tl.load(tables + group).to(tl.pointer_type(tl.int32)) + row * width
    own = tl.load(table + (end - 1) // BLOCK_SIZE, live, 0)
    source = tl.load(table + tl.maximum(end - new - 1, 0) // BLOCK_SIZE, live, 0)
    certain = tl.load(table + (end - drafts - 1) // BLOCK_SIZE, live, 0)
    target = found + group * 3 * most_rows + row
    tl.store(target, own, live)
    tl.store(target + most_rows, tl.where(end > new, source, own), live)
    tl.store(target + 2 * most_rows, certain, live)


@triton.jit
def _copy_back(
    layers: tl.tensor, found: tl.tensor, most_rows: tl.tensor,
    COPIERS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a part of one row's slot in one layer."""
    row, layer = tl.program_id(0), layers + tl.program_id(1) * 4
    blocks = found + tl.load(layer) * 3 * most_rows + row
    own, certain = tl.load(blocks), tl.load(blocks + 2 * most_rows)
    if own != certain:
        base = tl.load(layer + 1).to(tl.pointer_type(tl.int64))
        stride, size = tl.load(layer + 2), tl.load(layer + 3)
        low = tl.program_id(2).to(tl.int64) * WORDS
        while low < size:
            word = low + tl.arange(0, WORDS)
            held = tl.load(base + own * stride + word, word < size)
            tl.store(base + certain * stride + word, held, word < size)
            low += COPIERS * WORDS


class StateBlocks:
    def __init__(
        self, tables: Sequence[Tensor], layers: Sequence[Sequence[StateLayer]], block_size: int
    ) -> None:
        """For each state group, vLLM's buffer for a batch's table, and the group's layers."""
        self._block_size, device = block_size, tables[0].device
        self._most_rows, self._width = tables[0].shape
        self._tables = torch.tensor([table.data_ptr() for table in tables], device=device)
        # For each group and row: the block of its end, of its past, and of its last certain token.
        shape = len(tables), 3, self._most_rows
        self._found = torch.zeros(shape, dtype=torch.int32, device=device)
        entries = []  # group, address, and in words the distance between slots and their size
        for group, own in enumerate(layers):
            for words in (layer.slots.view(torch.int64) for layer in own):
                entries.append([group, words.data_ptr(), words.stride(0), words.shape[1]])
        self._layers = torch.tensor(entries, device=device)

    def find(self, scheduled: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Each group's slots and sources, for vLLM's InputBatch."""
        rows = scheduled.num_reqs
        _find[len(self._tables), triton.cdiv(rows, ROWS)](
            self._tables,
            self._width,
            scheduled.query_start_loc,
            scheduled.seq_lens,
            scheduled.cu_num_logits,
            self._found,
            self._most_rows,
            rows,
            BLOCK_SIZE=self._block_size,
            ROWS=ROWS,
        )
        return self._found[:, 0, :rows].unbind(), self._found[:, 1, :rows].unbind()

    def copy_back(self, rows: int) -> None:
        """After the step that `find` was last asked about."""
        _copy_back[rows, len(self._layers), COPIERS](
            self._layers, self._found, self._most_rows, COPIERS=COPIERS, WORDS=WORDS
        )
