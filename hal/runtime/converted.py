"""Kernels for the standard layout, on a cache that has a driver's own.

Each lane has a small cache in the standard layout. The rows go through it in groups: their pages
or slots are converted into it, the kernel runs there, and slots are converted back.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hal.ops.base import Cache, SlotCopy, Spec
from hal.ops.paged import PagedSpec
from hal.ops.shard import shard_of
from hal.ops.span import SPAN
from hal.plugins.kernel import Kernel
from hal.plugins.rows import COLUMNS, Column, Rows
from hal.plugins.tables import TABLE_ALIGN, Tables
from hal.runtime.conversion import Converter
from hal.runtime.wrappers import Wrapper
from hal.utils.fields import Array, spans, starts
from hal.utils.tensors import store_where

GROUP_BYTES = 1 << 25  # of a lane's copy, unless one row needs more


class _Converted(Wrapper):
    def __init__(
        self, inner: Kernel[Spec], helpers: Sequence[Kernel[Spec]], converter: Converter
    ) -> None:
        """`helpers` are the kernels that the inner one is built from."""
        self._helpers, self._converter = helpers, converter
        self._copies: list[Cache] = []  # by lane; none while the caches are bare states
        self._room = 0  # pages or slots in each
        self._metadata = sum(kernel.metadata for kernel in (inner, *helpers))
        super().__init__(inner)

    def follow(self, inner: Kernel[Spec]) -> None:
        super().follow(inner)
        self.bare_state, self.second_stream, self.metadata = True, False, self._metadata
        if not self._is_direct:
            self.capturable, self.host_lengths, self.checks_spans = False, True, False

    @property
    def _is_direct(self) -> bool:
        """Whether the caches are bare states, which need no copy."""
        return self._room > 0 and not self._copies

    def decline_caches(self, caches: Sequence[Cache]) -> str | None:
        return self.inner.decline_caches(caches) if self._are_bare(caches) else None

    def _are_bare(self, caches: Sequence[Cache]) -> bool:
        """A bare state is a standard one, so the kernel runs on it directly."""
        return not set(self._converter.gather.setup.parts) - {SPAN} <= set(caches[0])

    def bind(self, caches: Sequence[Cache]) -> None:
        unit = sum(part.bytes for part in self._converter.standard.values())
        bound = max(len(next(iter(cache.values()))) for cache in caches)
        self._room = self._room_for(bound, GROUP_BYTES // unit)
        bare = self._are_bare(caches)
        lanes = 0 if bare else self.setup.limits.lanes
        self._copies = [self._converter.empty(self._room) for _ in range(lanes)]
        used = self._copies or caches
        for helper in self._helpers:
            helper.bind(used if helper.spec == self.spec else [])
        super().bind(used)
        if not bare:
            size = lanes * self._room * unit
            self.note = f"runs on a copy in the standard layout, which takes {size} more bytes"

    @abstractmethod
    def _room_for(self, bound: int, affordable: int) -> int:
        """The pages or slots of a copy, if the cache has `bound`."""

    def _tables(self, rows: Rows, count: int, lists: int) -> Tables:
        """For `count` of the rows. They are uploaded with the step's."""
        size = count * COLUMNS + TABLE_ALIGN + self._metadata
        tables = Tables(self.device, rows.lane, tables=size, lists=lists)
        rows.then(tables.upload)
        return tables


class _PageGroup(NamedTuple):
    copy: Cache
    pages: int
    read: Any  # the plan of the conversion
    plan: Any
    tables: tuple[Tables, ...]  # which the plans point into


class ConvertedPages(_Converted):
    @property
    def _virtual_page_size(self) -> int:
        shard = shard_of(self.spec)
        return self.setup.page_size * (shard.ranks if shard else 1)

    def _room_for(self, bound: int, affordable: int) -> int:
        assert isinstance(self.spec, PagedSpec)
        limits, size = self.setup.limits, self._virtual_page_size
        reached = min(limits.context, (self.spec.reach or limits.context) + limits.tokens)
        of_a_row = -(-reached // size) + 1
        return min(bound, limits.rows * of_a_row, max(of_a_row, affordable))

    def plan(self, rows: Rows) -> list[_PageGroup]:
        assert isinstance(self.spec, PagedSpec)
        size = self._virtual_page_size
        first = self.spec.first_reached(rows.past) // size
        counts = -(-(rows.past + rows.new) // size) - first
        return [
            self._plan_group(rows, which, first[which], counts[which])
            for which in _groups(counts, self._room)
        ]

    def _plan_group(self, rows: Rows, which: Array, first: Array, counts: Array) -> _PageGroup:
        listed = rows.pages(np.repeat(which, counts), spans(first, counts))
        pages, renumbered = np.unique(listed, return_inverse=True)
        assert isinstance(self.spec, PagedSpec)
        entries = len(pages) * self.setup.page_size // self.spec.tokens_per_entry
        read_tables, read = self._converter.plan_read(rows.lane, pages, 0, entries)
        rows.then(read_tables.upload)
        tables = self._tables(rows, len(which), len(listed))
        own_tokens = slice(rows.new[: which[0]].sum(), rows.new[: which[-1] + 1].sum())
        some = Rows(
            tables,
            start=rows.start[which],
            new=rows.new[which],
            past=rows.past[which],
            keys=tables.add_list(renumbered) + starts(counts) - first,
            ahead=None if rows.ahead is None else rows.ahead[own_tokens],
        )
        copy, plan = self._copies[rows.lane], self.inner.plan(some)
        return _PageGroup(copy, len(pages), read, plan, (read_tables, tables))

    def run(self, plan: list[_PageGroup], call: Any, cache: Cache, workspace: Tensor) -> None:
        for group in plan:
            tokens = {name: part[: group.pages].flatten(0, 1) for name, part in group.copy.items()}
            self._converter.run_read(group.read, cache, tokens)
            self.inner.run(group.plan, call, group.copy, workspace)


class _SlotPlan(NamedTuple):
    copy: Cache
    table: Tensor  # [rows, Column]
    groups: list[tuple[slice, Any]]  # rows, and the kernel's plan for them
    padded: bool
    tables: list[Tables]  # which those plans point into


class ConvertedSlots(_Converted):
    def follow(self, inner: Kernel[Spec]) -> None:
        super().follow(inner)
        # A kernel that needs only its row table can have that in the step's own tables.
        self._in_step = not (inner.host_lengths or self._metadata)
        if self._in_step:
            limits = self.setup.limits
            self.host_lengths, self.metadata = False, (2 * limits.rows + limits.tokens) * COLUMNS
            # A step of padding alone writes slot 0 back as it was, which another lane may be using.
            self.capturable = inner.capturable and (limits.lanes == 1 or self._is_direct)

    def _room_for(self, bound: int, affordable: int) -> int:
        return max(1, min(bound, self.setup.limits.rows, affordable))

    def plan(self, rows: Rows) -> Any:
        if self._is_direct:
            return self.inner.plan(rows)
        padded = self.capturable and rows.bucket is not None
        count = rows.count if padded else len(rows.new)
        buffer, at, _ = rows.table
        table = buffer[at : at + count * COLUMNS].view(count, COLUMNS)
        plan = _SlotPlan(self._copies[rows.lane], table, [], padded, [])
        for first in range(0, count, self._room):
            some = slice(first, min(first + self._room, count))
            if self._in_step:
                renumbered = rows.renumbered(some)
            else:
                plan.tables.append(self._tables(rows, self._room, 0))
                renumbered = rows.renumbered(some, plan.tables[-1])
            plan.groups.append((some, self.inner.plan(renumbered)))
        return plan

    def run(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None:
        if self._is_direct:
            self.inner.run(plan, call, cache, workspace)
            return
        slots, sources = (plan.table[:, column].long() for column in (Column.SLOT, Column.SOURCE))
        live = slots >= 0
        if plan.padded:  # padding rows store the first row's slot again
            first = slots[:1].clamp(min=0)
            slots, sources = torch.where(live, slots, first), torch.where(live, sources, first)
            before = {name: part[first] for name, part in cache.items()}
        for some, own_plan in plan.groups:
            parts = {name: part[: some.stop - some.start] for name, part in plan.copy.items()}
            self._converter.read_slots(cache, SlotCopy(sources[some], parts))
            self.inner.run(own_plan, call, plan.copy, workspace)
            if plan.padded and not some.start:  # as that row has just left it
                rows = torch.arange(some.stop, device=self.device) * live[some]
                parts = {name: part[rows] for name, part in parts.items()}
            self._converter.write_slots(cache, SlotCopy(slots[some], parts))
        if plan.padded:  # a conversion need not give back the very bits, as of a NaN
            for name, part in cache.items():
                store_where(part, first, before[name], ~live[:1])


def _groups(sizes: Array, room: int) -> Iterator[Array]:
    """Runs of rows whose sizes add up to at most `room`. A larger row, which repeats pages, is
    alone."""
    first, used = 0, 0
    for row, size in enumerate(sizes.tolist()):
        if row > first and used + size > room:
            yield np.arange(first, row)
            first, used = row, 0
        used += size
    if len(sizes):
        yield np.arange(first, len(sizes))
