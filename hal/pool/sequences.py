"""A sequence, and the page tables and slots of those that are running."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np

from hal.cache.groups import Group
from hal.errors import HalError
from hal.utils.fields import Array, largest, spans, starts

if TYPE_CHECKING:
    from hal.pool.prefixes import Entry
    from hal.pool.store import Ids
    from hal.pool.tree import Node

Status: TypeAlias = Literal["running", "suspended", "failed", "released"]
RECENT = 1024  # tokens
NEVER = 2**62  # a position that no sequence reaches


class Sequence:
    """A handle that `Pool.admit` and `Pool.fork` return. It holds memory until it is released."""

    __slots__ = ("_record", "__weakref__")  # noqa: RUF023

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def length(self) -> int:
        """Its tokens that are cached or planned, with the drafts that were not withdrawn."""
        return self._record.length

    @property
    def status(self) -> Status:
        """It has "failed" once the pool has found that a step of it will never be finished."""
        return self._record.status

    def __repr__(self) -> str:
        return f"<{self.status} sequence of {self.length} tokens>"

    def __reduce__(self) -> NoReturn:
        raise HalError("a sequence cannot be copied or pickled: fork it, or export it")


class Record:
    """What the pool knows of a sequence, beside its row of the tables."""

    def __init__(self, owner: object, salt: bytes | None, tokens: array[int]) -> None:
        self.owner = owner
        self.salt = salt  # None if nothing of it may be cached
        self.handle = Sequence(self)
        self._tokens = tokens
        self.tables: Tables | None = None  # while it is on the device, like `row`
        self.row = -1
        self.unknown: list[int] = []  # positions of the tokens whose ids are still to come
        self.causal = NEVER  # its first tokens, whose caches depend on no later one
        self.status: Status = "running"
        self.failure = ""  # why some of its bytes are not what its tokens would give
        self.hits = 0  # that its entries start with
        self.stops: list[int] = []  # the positions at which to keep an entry, in order
        self.pin: Node[Entry] | None = None  # keeps its prompt in the tree, for others to fork from
        self.parked: tuple[Ids, int] | None = None  # while on the host: its ids, and settled tokens

    @property
    def tokens(self) -> array[int]:
        if self.tables is not None:
            self._tokens.frombytes(self.tables.take_recent(self.row))
        return self._tokens

    @property
    def length(self) -> int:
        return len(self._tokens) if self.tables is None else self.tables.length.item(self.row)

    def leave_tables(self) -> None:
        self._tokens, self.tables, self.row = self.tokens, None, -1

    @property
    def shareable(self) -> int:
        """How many of its first tokens have caches that their ids describe."""
        return min(self.causal, self.unknown[0] if self.unknown else self.length)


def reach(group: Group, settled: Any, length: Any) -> tuple[Any, Any]:
    """The entries of its table that a sequence needs, which may yet go back to `settled` tokens."""
    if not group.paged:
        return 0, 1
    size = group.virtual_page_size
    return group.first_reached(settled) // size, -(-length // size)


class Table:
    """A row for each running sequence, which holds the units from entry `first` up to `last`.

    A slot is a table of one entry.
    """

    def __init__(self) -> None:
        self.units = np.zeros((0, 1), np.int32)
        self.first = np.zeros(0, np.int64)
        self.last = np.zeros(0, np.int64)

    def held(self, row: int) -> Array:
        return self.units[row, self.first[row] : self.last[row]]

    def widen(self, width: int) -> None:
        rows, old = self.units.shape
        if width > old:
            self.units = _enlarged(self.units, (rows, max(width, 2 * old)))


class Tables:
    """Columns by row, so that a step is planned without a loop over its sequences."""

    def __init__(self, groups: Collection[Group]) -> None:
        self.groups = {group: Table() for group in groups}
        self.length = np.zeros(0, np.int64)
        self.settled = np.zeros(0, np.int64)  # tokens that can no longer be withdrawn
        self.stop = np.zeros(0, np.int64)  # a step that settles so many has something to publish
        self.lanes = np.zeros(0, np.uint64)  # a bit for each lane whose open step has it
        self.records: dict[int, Record] = {}
        # A step's tokens wait here, since adding them to each record would take a loop.
        self._recent = np.zeros((0, RECENT), np.int32)
        self._recent_count = np.zeros(0, np.int64)
        self.running: dict[Sequence, int] = {}  # the rows of those that may be planned
        self._unused: list[int] = []

    def add(self, record: Record, settled: int, units: Ids) -> None:
        """Give it a row, with all the units that it can reach."""
        if not self._unused:
            self._add_rows()
        row, length = self._unused.pop(), record.length
        record.row = self.running[record.handle] = row
        self.records[row], record.tables = record, self
        self.length[row], self.settled[row], self.stop[row] = length, settled, NEVER
        for group, table in self.groups.items():
            table.first[row], table.last[row] = first, last = reach(group, settled, length)
            table.widen(last)
            table.units[row, first:last] = units[group]

    def remove(self, record: Record) -> None:
        row = record.row
        record.leave_tables()
        self.running.pop(record.handle, None)
        del self.records[row]
        for table in self.groups.values():
            table.first[row] = table.last[row] = 0
        self._unused.append(row)

    def append(self, rows: Array, new: Array, tokens: Array) -> None:
        """Add so many of the packed tokens to each row."""
        before = self._recent_count.take(rows)
        if largest(after := before + new) > RECENT:
            first, fit = starts(new), after <= RECENT
            for at in np.flatnonzero(~fit).tolist():
                own = tokens[first[at] : first[at] + new[at]]
                self.records[rows.item(at)].tokens.frombytes(own.tobytes())
            tokens = tokens[fit.repeat(new)]
            rows, new, before, after = rows[fit], new[fit], before[fit], after[fit]
        self._recent[cells(rows, before, new)] = tokens
        self._recent_count[rows] = after

    def take_recent(self, row: int) -> bytes:
        count, self._recent_count[row] = self._recent_count.item(row), 0
        return self._recent[row, :count].tobytes()

    def renumber(self, group: Group, sources: Array, targets: Array) -> None:
        """After units have moved."""
        table, low, high = self.groups[group], sources.min(), sources.max()
        numbers = np.arange(low, high + 1, dtype=np.int32)
        numbers[sources - low] = targets
        used = table.units[:, : table.last.max(initial=0)]
        near = (used >= low) & (used <= high)
        used[near] = numbers[used[near] - low]

    def _add_rows(self) -> None:
        old = len(self.length)
        rows = max(16, 2 * old)
        self._unused += reversed(range(old, rows))
        self.length, self.settled = _enlarged(self.length, rows), _enlarged(self.settled, rows)
        self.stop, self.lanes = _enlarged(self.stop, rows), _enlarged(self.lanes, rows)
        self._recent = _enlarged(self._recent, (rows, RECENT))
        self._recent_count = _enlarged(self._recent_count, rows)
        for table in self.groups.values():
            table.units = _enlarged(table.units, (rows, table.units.shape[1]))
            table.first, table.last = _enlarged(table.first, rows), _enlarged(table.last, rows)


def cells(rows: Array, first: Array, counts: Array) -> tuple[Array, Array]:
    """An index of so many entries of each row of a table."""
    if np.count_nonzero(counts == 1) == len(counts):
        return rows, first
    return rows.repeat(counts), spans(first, counts)


def _enlarged(values: Array, shape: int | tuple[int, int]) -> Array:
    larger = np.zeros(shape, values.dtype)
    larger[tuple(slice(size) for size in values.shape)] = values
    return larger
