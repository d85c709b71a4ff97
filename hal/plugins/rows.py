"""The rows that one kernel serves in one launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import IntEnum
from functools import cached_property

import numpy as np
from torch import Tensor

from hal.batch import Live
from hal.limits import Bucket
from hal.plugins.tables import Tables
from hal.utils.fields import Array, largest, starts


class Column(IntEnum):
    """Of the row table on the device. Padding entries come last, with NEW 0 and SLOT -1."""

    START = 0  # the row's first token in the call's tensors
    NEW = 1
    PAST = 2  # for ragged attention, keys - new, which may be negative
    PACKED = 3  # the sum of NEW over the entries before
    DRAFTS = 4
    SLOT = 5
    SOURCE = 6
    # Where the row's page table starts in the buffer. For ragged attention, its keys. For `linked`
    # rows, where their mark is in the buffer.
    KEYS = 7


COLUMNS = len(Column)


class Rows:
    """Host arrays, an entry per row, and the same on the device. They do not change once made.

    `count`, `tokens` and `max_new` bound the rows. They are exact unless the step has a bucket;
    a capturable kernel derives its launches from them and from nothing else.

    State kernels get simple rows. A long one has no drafts: it takes the state of `sources` at
    `past`, runs `new` tokens, possibly none, and leaves a checkpoint and an empty ring in `slots`.
    Long rows come longest first. Snapshots are such rows too. Where one of a batch's rows may be
    several of these, they are `linked`: they share a mark, which is set if any is refused.

    `past`, `slots`, `sources` and `pages` are only for kernels that declare `host_lengths`, and
    `past` also for those that declare `host_past`.
    `pages` is only for attention kernels, and so is `keys` unless the rows are linked. `drafts`,
    `slots` and `sources` are only for state kernels. The other kind may find anything there, here
    and in the table.

    `ahead` is for a kernel with the feature "bidirectional". It has an entry for each of the rows'
    tokens, in their order: how many later tokens of its row it sees. None stands for all 0.

    Where only the device has a value, its host array holds what is to be added to it, and `places`
    says, by column, where it lies in the tables.
    """

    def __init__(
        self,
        tables: Tables,
        *,
        start: Array,
        new: Array,
        past: Array,
        drafts: Array | None = None,
        slots: Array | None = None,
        sources: Array | None = None,
        keys: Array | None = None,
        ahead: Array | None = None,
        places: Mapping[Column, Array] | None = None,
        linked: bool = False,
        bucket: Bucket | None = None,
        whole: Live | None = None,  # if these are all of a step's rows, which it has summed already
    ) -> None:
        zeros = np.zeros(len(new), np.int64)
        self._tables, self._places, self.lane = tables, places, tables.lane
        self.start, self.new, self.past = start, new, past
        self.drafts = zeros if drafts is None else drafts
        self.slots = zeros if slots is None else slots
        self.sources = zeros if sources is None else sources
        self.keys = zeros if keys is None else keys
        self.ahead, self.linked, self.bucket = ahead, linked, bucket
        if whole is None:
            self._packed, longest = starts(new), largest(new)
            self._total = int(self._packed[-1] + new[-1]) if len(new) else 0
        else:
            self._packed, self._total, longest = whole.start, whole.tokens, whole.longest
        self.count = bucket.rows if bucket else len(new)
        self.tokens = bucket.tokens if bucket else self._total
        self.max_new = bucket.max_new if bucket else longest

    @cached_property
    def table(self) -> tuple[Tensor, int, int]:
        """(int32 buffer, offset, count) of a [count, Column] table. Ask for it while planning."""
        tables, live = self._tables, len(self.new)
        at = tables.reserve(self.count * COLUMNS)
        entries = tables.host[at : at + self.count * COLUMNS].reshape(self.count, COLUMNS)
        entries[:live].T[...] = (
            self.start,
            self.new,
            self.past,
            self._packed,
            self.drafts,
            self.slots,
            self.sources,
            self.keys,
        )
        if live < self.count:
            entries[live:] = 0
            entries[live:, Column.SLOT] = -1
            entries[live:, Column.PACKED] = self._total
        if self._places:
            places = np.zeros((live, COLUMNS), np.int64)
            for column, values in self._places.items():
                places[:, column] = values
            tables.add_on_device(at, places.ravel())
        return tables.device, at, self.count

    def pages(self, rows: Array, entries: Array) -> Array:
        """These entries of these rows' page tables, broadcast. Each must be in its row's reach."""
        return np.asarray(self._tables.host[self.keys[rows] + entries], np.int64)

    def upload(self, values: Array) -> Tensor:
        """An int32 copy on the device, sent with the step's tables. Ask for it while planning.

        It takes its size, rounded up to 4, of the kernel's `metadata`. With a bucket its address
        is fixed, as long as the bucket fixes the size of every upload.
        """
        at = self._tables.reserve(values.size)
        self._tables.host[at : at + values.size] = values.ravel()
        return self._tables.view(at, values.size).view(values.shape)

    def then(self, function: Callable[[], object]) -> None:
        """Have `plan` call it once the step's tables are on the device, to derive more there."""
        self._tables.then(function)

    def derive(self, start: Array, new: Array, past: Array, keys: Array) -> Rows:
        """Other attention rows in the same step, for a kernel built from kernels."""
        return Rows(self._tables, start=start, new=new, past=past, keys=keys)

    def renumbered(self, some: slice, tables: Tables | None = None) -> Rows:
        """Some state rows, each with its own slot and source, from 0.

        In the step's tables they keep their bucket. In others they need all values on the host.
        """
        bucket, own = None, np.arange(len(self.new[some]))
        if self.bucket and tables is None:
            bucket = replace(self.bucket, rows=len(range(self.count)[some]))
        past = (self._places or {}).get(Column.PAST)
        return Rows(
            tables or self._tables,
            start=self.start[some],
            new=self.new[some],
            past=self.past[some],
            drafts=self.drafts[some],
            slots=own,
            sources=own,
            places=None if past is None else {Column.PAST: past[some]},
            bucket=bucket,
        )

    def packed(self, alone: bool) -> tuple[Rows, slice | Tensor]:
        """The same rows with adjacent tokens from 0, and where those tokens are in the call.

        Only rows that are alone in their step keep their bucket: its spare tokens are then
        padding, and no other row's.
        """
        start = self._packed
        shift = self.start - start
        rows = Rows(
            self._tables,
            start=start,
            new=self.new,
            past=self.past,
            drafts=self.drafts,
            slots=self.slots,
            sources=self.sources,
            keys=self.keys,
            ahead=self.ahead,
            places=self._places,
            linked=self.linked,
            bucket=self.bucket if alone else None,
        )
        if (shift == shift[:1]).all():
            first = int(shift[0]) if len(shift) else 0
            return rows, slice(first, first + rows.tokens)
        tokens = self._total
        at = self._tables.reserve(tokens)
        self._tables.host[at : at + tokens] = np.arange(tokens) + np.repeat(shift, self.new)
        return rows, self._tables.view(at, tokens)
