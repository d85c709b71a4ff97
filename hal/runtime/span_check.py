"""Checking and recording spans on the device, around a kernel that does neither itself.

The host cannot know which rows are refused, so all of their slots are copied before the kernel
runs, and those of refused rows are put back. Everything is read from the row table, so a graph may
replay it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hal.cache.groups import Layer
from hal.ops.span import SPAN, continues, span_after
from hal.plugins.rows import COLUMNS, Column, Rows
from hal.runtime.faults import Faults
from hal.utils.tensors import as_integers, store_where


class SpanCheck:
    """Of the rows of one launch."""

    def __init__(self, rows: Rows) -> None:
        self._buffer, at, count = rows.table
        self._table = self._buffer[at : at + count * COLUMNS].view(count, COLUMNS)
        self._linked = rows.linked
        self.all_padding = not len(rows.new)

    def record(self, layer: Layer) -> None:
        """After a launch whose rows the host has verified."""
        entries, live = self._entries()
        _store_spans(layer.cache[SPAN], entries, live)

    def run(self, layer: Layer, launch: Callable[[], None], out: Tensor, faults: Faults) -> None:
        entries, live = self._entries()
        start, new, past, drafts, slots, sources = (
            entries[Column[name]] for name in ("START", "NEW", "PAST", "DRAFTS", "SLOT", "SOURCE")
        )
        spans = layer.cache[SPAN][sources].flatten(1)[:, 0].long()
        refused = live & ~continues(spans, past, new, drafts)
        first = refused
        if self._linked:
            marks = entries[Column.KEYS]
            marked = live & (self._buffer[marks] != 0)
            first, refused = refused & ~marked, refused | marked
            self._buffer.index_add_(0, marks, first.int())
        faults.report(layer.name, torch.where(first, (past << 32) + sources + 1, 0).max())

        parts = [as_integers(part) for name, part in layer.cache.items() if name != SPAN]
        saved = [part[slots] for part in parts]
        launch()
        for part, before in zip(parts, saved):
            store_where(part, slots, before, refused)
        _store_spans(layer.cache[SPAN], entries, live & ~refused)
        _poison(out, start, new, refused)

    def _entries(self) -> tuple[Tensor, Tensor]:
        """[Column, rows], and which are live. Padding points at the first row's slots."""
        table = self._table.long()
        live = table[:, Column.SLOT] >= 0
        return torch.where(live[:, None], table, table[:1]).T.clamp(min=0), live


def _store_spans(part: Tensor, entries: Tensor, chosen: Tensor) -> None:
    spans = span_after(entries[Column.PAST] + entries[Column.NEW], entries[Column.DRAFTS]).int()
    store_where(part, entries[Column.SLOT], spans.view(-1, *[1] * (part.dim() - 1)), chosen)


def _poison(out: Tensor, start: Tensor, new: Tensor, refused: Tensor) -> None:
    edges, step = start.new_zeros(len(out) + 1), refused.long()
    edges.index_add_(0, start, step).index_add_(0, start + new, -step)
    inside = edges.cumsum(0)[:-1] > 0
    out.masked_fill_(inside.view(-1, *[1] * (out.dim() - 1)), torch.nan)
