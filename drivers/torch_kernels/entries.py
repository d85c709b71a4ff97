"""Pages of entries: storing them, and finding a token's own."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import (
    Array,
    Cache,
    EntrySpec,
    Kernel,
    Rows,
    Write,
    as_bits,
    spans,
    to_device,
)

from .pages import store

S = TypeVar("S", bound=EntrySpec)

BLOCK_VALUES = 1 << 22  # read at once, unless one token needs more


class TorchEntryWrite(Kernel[EntrySpec]):
    name = "torch-entry-write"
    specs = (hal.Indexer, hal.SparseAttention, hal.Compressor)
    roles = ("write",)

    def run(self, plan: None, call: Write, cache: Cache, workspace: Tensor) -> None:
        ratio = self.spec.tokens_per_entry
        tokens = min(len(call.locations), *map(len, call.values.values()))
        where = call.locations[:tokens].long()
        if ratio > 1:
            where = torch.where(where % ratio == ratio - 1, where // ratio, -1)
        parts = self.spec.encode({name: x[:tokens] for name, x in call.values.items()})
        bits = {name: as_bits(part) for name, part in parts.items()}
        store(cache, bits, where, dense=call.dense and ratio == 1)


class Block(NamedTuple):
    """Some tokens, of any rows."""

    tokens: Tensor  # [n]: where they are in the call
    positions: Tensor  # [n, 1]
    page_tables: Tensor  # [n, 1]: where each one's starts in `tables`
    tables: Tensor
    most: int  # entries that any of them reads


class EntryReader(Kernel[S]):
    """A kernel that reads entries by their numbers, which may be known only on the device."""

    roles = ("long", "short")

    def blocks(self, rows: Rows, reads: Array) -> Iterator[Block]:
        """Of the tokens that read any. `reads` has a count of entries for each of the rows'."""
        tokens, positions = spans(rows.start, rows.new), spans(rows.past, rows.new)
        page_tables = rows.keys.repeat(rows.new)
        width = sum(int(np.prod(shape)) for shape in self.spec.vectors().values())
        order = np.argsort(-reads, kind="stable")[: np.count_nonzero(reads)]
        while len(order):
            most = int(reads[order[0]])
            some, order = np.split(order, [max(1, BLOCK_VALUES // (most * width))])
            yield Block(
                tokens=to_device(tokens[some], self.device),
                positions=to_device(positions[some, None], self.device),
                page_tables=to_device(page_tables[some, None], self.device),
                tables=rows.table[0],
                most=most,
            )

    def read(self, cache: Cache, block: Block, entries: Tensor, valid: Tensor) -> dict[str, Tensor]:
        """The float32 vectors [n, entries, ...] of each token's sequence, and 0 where not valid."""
        size, ratio = self.setup.page_size, self.spec.tokens_per_entry
        entries = torch.where(valid, entries, block.positions // ratio)  # in its own last page
        pages = block.tables[block.page_tables + entries // (size // ratio)].long()
        vectors = read_entries(self, cache, (pages, entries % (size // ratio)))
        return {
            name: x.masked_fill_(~valid.view(*valid.shape, *[1] * (x.dim() - 2)), 0)
            for name, x in vectors.items()
        }


def read_entries(
    kernel: Kernel[EntrySpec], cache: Cache, cells: tuple[Tensor, ...]
) -> dict[str, Tensor]:
    """The float32 vectors at these pages and rows."""
    parts = {name: as_bits(part)[cells].view(part.dtype) for name, part in cache.items()}
    return kernel.spec.decode(parts, kernel.setup.dtype)
