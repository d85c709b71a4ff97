"""Checking and recording spans on the device, around a kernel that does neither itself.

The host cannot know which rows are refused, so all of their slots are copied before the kernel
runs, and those of refused rows are put back. Everything is read from the row table, so a graph may
replay it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hal.cache.groups import Layer
from hal.history.faults import Faults
from hal.ops.span import SPAN, continues, span_after
from hal.planning.rows import COLUMNS, Column, Rows


class Guard:
    """Of the rows of one launch."""

    def __init__(self, rows: Rows) -> None:
        self._buffer, at, count = rows.table
        self._table = self._buffer[at : at + count * COLUMNS].view(count, COLUMNS)
        self._linked = rows.linked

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

        saved = {name: part[slots] for name, part in layer.cache.items() if name != SPAN}
        launch()
        for name, before in saved.items():
            part, which = layer.cache[name], refused.view(-1, *[1] * (before.dim() - 1))
            part[slots] = torch.where(which, before, part[slots], out=before)
        _store_spans(layer.cache[SPAN], entries, live & ~refused)
        _poison(out, start, new, refused)

    def _entries(self) -> tuple[Tensor, Tensor]:
        """[Column, rows], and which are live. Padding repeats the first row, so that what is
        written for it is written for that row too."""
        table = self._table.long()
        table = torch.where(table[:, Column.SLOT, None] < 0, table[:1], table).T
        return table.clamp(min=0), table[Column.SLOT] >= 0


def _store_spans(part: Tensor, entries: Tensor, stored: Tensor) -> None:
    slots, shape = entries[Column.SLOT], (-1, *[1] * (part.dim() - 1))
    spans = span_after(entries[Column.PAST] + entries[Column.NEW], entries[Column.DRAFTS]).int()
    part[slots] = torch.where(stored.view(shape), spans.view(shape), part[slots])


def _poison(out: Tensor, start: Tensor, new: Tensor, refused: Tensor) -> None:
    edges, step = start.new_zeros(len(out) + 1), refused.long()
    edges.index_add_(0, start, step).index_add_(0, start + new, -step)
    inside = edges.cumsum(0)[:-1] > 0
    out.masked_fill_(inside.view(-1, *[1] * (out.dim() - 1)), torch.nan)
