"""From rows of sequences to a batch, and what follows once every layer has run on it.

A step is *open* from its plan until the pool has seen that it is finished, or never will be. Until
then nothing that it wrote is shared, and nothing that it reads is freed or moved.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from hal.batch import Batch
from hal.cache.groups import Group
from hal.errors import HalError, OutOfCache
from hal.limits import Bucket, Limits
from hal.pool.memory import Memory
from hal.pool.prefixes import keeps_all
from hal.pool.sequences import Record, cells, reach
from hal.pool.stops import last_stop, next_stop, stops_within
from hal.pool.store import Ids, Store, Use
from hal.pool.tokens import Rows
from hal.pool.tree import TOKEN
from hal.utils.fields import Array, largest, require_range


class Progress(Protocol):
    """What the pool needs to know of a step."""

    @property
    def layers_left(self) -> list[str]: ...


S = TypeVar("S", bound=Progress)


class Stop(NamedTuple):
    """A position of one of a step's rows, at which an entry is to be kept."""

    row: int  # among the step's rows
    position: int
    slots: Ids  # that get the states there


@dataclass(eq=False)
class OpenStep:
    step: Progress
    lane: int
    rows: Array  # of the tables
    settled: Array  # each row's tokens that cannot be withdrawn after it
    stops: list[Stop]
    before: OpenStep | None = field(repr=False)  # that it was planned after


class Steps:
    def __init__(self, store: Store, limits: Limits, close: Callable[[Any], None]) -> None:
        """`close` ends the calls on a step, and has the pool's later work wait for them."""
        self.memory = Memory(store, self._fixed_units)
        self._store, self._limits, self._close_step = store, limits, close
        self._tables, self._prefixes = self.memory.tables, self.memory.prefixes
        self._paged = {g: table for g, table in self._tables.groups.items() if g.paged}
        self._states = {g: table for g, table in self._tables.groups.items() if not g.paged}
        self.open: dict[int, OpenStep] = {}  # by lane
        self.leaving: list[Record] = []  # released, but an open step has them

    def plan(
        self,
        rows: Array,
        given: Rows,
        submit: Callable[[Batch], S],
        *,
        lane: int,
        after: Progress | None,
        bucket: Bucket | None,
    ) -> S:
        """`submit` plans the batch on the runtime."""
        tables, new = self._tables, given.new
        past = tables.length.take(rows)
        ends = past + new
        settled = self._check(rows, ends, given)
        before = self._require_order(rows, given.numbers, lane, after)

        counts = {
            group: np.maximum(-(-ends // group.virtual_page_size) - table.last.take(rows), 0)
            for group, table in self._paged.items()
        }
        wanted = {group: int(np.add.reduce(each)) for group, each in counts.items()}
        (due,) = (tables.stop.take(rows) <= settled).nonzero()
        records = {at: tables.records[int(rows[at])] for at in due.tolist()}
        places = list(stops_within(self._prefixes, records, past, settled))
        places = self._make_room(wanted, places, bucket)
        stops = [
            Stop(at, position, {group: self._store.create(group, 1) for group in self._states})
            for at, position in places
        ]
        for group, each in counts.items():
            if wanted[group]:
                self._extend(group, rows, each, wanted[group])
        try:
            step = submit(self._batch(rows, past, given, stops))
        except BaseException:
            self._undo(rows, counts, stops)
            raise

        if lane in self.open:  # the runtime has just retired it
            self._close(self.open[lane])
        for at, unknown in given.unknown.items():
            tables.records[rows.item(at)].unknown += [past.item(at) + each for each in unknown]
        for at, start, _ in given.bidirectional or ():
            record = tables.records[rows.item(at)]
            record.causal = min(record.causal, start)
        tables.append(rows, new, given.tokens)
        tables.length[rows], tables.settled[rows] = ends, settled
        tables.lanes[rows] |= np.uint64(1 << lane)
        for at, record in records.items():
            record.stops = [stop for stop in record.stops if stop > settled[at]]
            self.watch(record)
        self.open[lane] = OpenStep(step, lane, rows, settled, stops, before)
        return step

    def watch(self, record: Record) -> None:
        """Note the next position at which a running sequence has something to publish."""
        self._tables.stop[record.row] = next_stop(self._prefixes, record)

    def close_finished(self, lanes: int = -1) -> bool:
        """On the lanes whose bits are set. Returns whether there were any."""
        chosen = [each for each in self.open.values() if lanes >> each.lane & 1]
        finished = [each for each in chosen if not each.step.layers_left]
        for each in finished:
            self._close(each)
        return bool(finished)

    def unfinished(self, record: Record) -> list[OpenStep]:
        """The steps of a sequence that some layer has yet to run."""
        if record.row < 0 or not (lanes := int(self._tables.lanes[record.row])):
            return []
        self.close_finished(lanes)
        lanes = int(self._tables.lanes[record.row])
        return [each for each in self.open.values() if lanes >> each.lane & 1]

    def release(self, record: Record) -> None:
        """Its memory goes when no step has it. A step that nobody is left in is closed."""
        unfinished = self.unfinished(record)
        record.status = "released"
        self._tables.running.pop(record.handle, None)
        self.leaving.append(record)
        for each in unfinished:
            still_open = self.open.get(each.lane) is each
            if still_open and all(other.status == "released" for other in self._records(each)):
                self._close(each)
        self._let_leave()

    def publish(self, record: Record, position: int, ids: Ids, use: Use) -> Ids | None:
        """Keep an entry for the sequence's first tokens, if they may be shared."""
        if record.salt is None or record.failure or not 0 < position <= record.shareable:
            return None
        tokens = record.tokens.tobytes()[: position * TOKEN]
        return self._prefixes.publish(record.salt, tokens, ids, use, hits=record.hits)

    def _check(self, rows: Array, ends: Array, given: Rows) -> Array:
        """Refuse a step past the limits. Returns each row's settled tokens after it."""
        limits, numbers = self._limits, given.numbers
        if (tokens := int(np.add.reduce(given.new))) > limits.tokens:
            raise HalError(f"the step has {tokens} tokens, and limits.tokens is {limits.tokens}")
        require_range("its length", ends, limits.context, "limits.context", numbers)
        if given.drafts is None:
            return ends
        require_range("drafts", given.drafts, limits.drafts, "limits.drafts", numbers)
        settled, earlier = ends - given.drafts, self._tables.settled.take(rows)
        if (wrong := settled < earlier).any():
            at = wrong.argmax()
            raise HalError(
                f"row {numbers[at]}: drafts is {given.drafts[at]}, and only "
                f"{ends[at] - earlier[at]} of its tokens are new or were drafts"
            )
        return np.asarray(settled)

    def _require_order(
        self, rows: Array, numbers: Array, lane: int, after: Progress | None
    ) -> OpenStep | None:
        """A sequence's earlier step must be finished, or on another lane and ordered by `after`."""
        if not self.open:
            return None
        self.close_finished(1 << lane)
        if not self.open:
            return None
        self.close_finished(int(np.bitwise_or.reduce(self._tables.lanes.take(rows))))
        before = next((each for each in self.open.values() if each.step is after), None)
        ordered, each = 0, before
        while each is not None and self.open.get(each.lane) is each and each.lane != lane:
            ordered, each = ordered | 1 << each.lane, each.before
        waiting = self._tables.lanes.take(rows) & ~np.uint64(ordered)
        if waiting.any():
            at = int(waiting.argmax())
            last = self.open[int(waiting[at]).bit_length() - 1]
            raise HalError(f"row {numbers[at]}: {unfinished_reason(last)}")
        return before

    def _make_room(
        self, pages: dict[Group, int], places: list[tuple[int, int]], bucket: Bucket | None
    ) -> list[tuple[int, int]]:
        """For the pages, and for as many of the stops as there can be slots for."""
        if self._states:
            if bucket is not None:  # each row's first, since a fork serves more prompts than an end
                places = sorted(dict(reversed(places)).items())
            places = places[: self._limits.tokens if bucket is None else bucket.snapshots]
            while places:
                try:
                    slots = dict.fromkeys(self._states, len(places))
                    self.memory.make_room(pages | slots, unblock=self.close_finished)
                    return places
                except OutOfCache:
                    places.pop()
        self.memory.make_room(pages, unblock=self.close_finished)
        return places

    def _extend(self, group: Group, rows: Array, counts: Array, total: int) -> None:
        table, (growing,) = self._paged[group], counts.nonzero()
        rows, counts = rows.take(growing), counts.take(growing)
        last = table.last.take(rows)
        table.last[rows] = ends = last + counts
        table.widen(largest(ends))
        units = self._store.units(group, self._store.create(group, total))
        table.units[cells(rows, last, counts)] = units

    def _undo(self, rows: Array, counts: dict[Group, Array], stops: list[Stop]) -> None:
        for group, each in counts.items():
            table = self._paged[group]
            table.last[rows] -= each
            units = table.units[cells(rows, table.last[rows], each)]
            self._store.drop({group: self._store.ids(group, units)}, Use.RUNNING)
        for stop in stops:
            self._store.drop(stop.slots, Use.RUNNING)

    def _batch(self, rows: Array, past: Array, given: Rows, stops: list[Stop]) -> Batch:
        if not len(rows):
            return Batch(past=[0], new=[0])
        longest = largest(past + given.new)
        pages = {
            group.name: table.units[rows, : -(-longest // group.virtual_page_size)]
            for group, table in self._paged.items()
        }
        slots = {group.name: table.units[:, 0].take(rows) for group, table in self._states.items()}
        snapshots = {
            group.name: [
                (stop.row, stop.position, int(self._store.units(group, stop.slots[group])[0]))
                for stop in stops
            ]
            for group in (self._states if stops else ())
        }
        return Batch(
            past=past,
            new=given.new,
            pages=pages or None,
            slots=slots or None,
            drafts=given.drafts,
            snapshots=snapshots or (),
            bidirectional=given.bidirectional,
        )

    def _records(self, opened: OpenStep) -> list[Record]:
        return [self._tables.records[row] for row in opened.rows.tolist()]

    def _close(self, opened: OpenStep) -> None:
        if self.open.get(opened.lane) is not opened:
            return
        if opened.before is not None and not opened.before.step.layers_left:
            self._close(opened.before)
        del self.open[opened.lane]
        opened.before = None
        self._close_step(opened.step)
        self._tables.lanes[opened.rows] &= ~np.uint64(1 << opened.lane)
        if left := opened.step.layers_left:
            for record in self._records(opened):
                record.failure = record.failure or f"layer {left[0]!r} never ran one of its steps"
                if record.status == "running":
                    record.status = "failed"
                    del self._tables.running[record.handle]
        for stop in opened.stops:
            self._keep(self._tables.records[int(opened.rows[stop.row])], stop)
        for group in self._paged:
            if not keeps_all(group) and not left:
                self._trim(group, opened.rows, opened.settled)
        if self.leaving:
            self._let_leave()

    def _keep(self, record: Record, stop: Stop) -> None:
        store, row = self._store, record.row
        own = self.memory.reached(row, stop.position, stop.position)
        kept = self.publish(record, stop.position, own | dict(stop.slots), Use.CACHED)
        store.drop(stop.slots, Use.RUNNING)
        if kept is None or self._tables.lanes[row]:
            return
        for group in filter(keeps_all, own):  # it gives up its pages for the cache's equal ones
            (entries,) = (kept[group] != own[group]).nonzero()
            if len(entries):
                store.hold({group: kept[group][entries]}, Use.RUNNING)
                store.drop({group: own[group][entries]}, Use.RUNNING)
                self._paged[group].units[row, entries] = store.units(group, kept[group][entries])

    def _trim(self, group: Group, rows: Array, settled: Array) -> None:
        """Free the pages that these rows can never reach again."""
        table = self._paged[group]
        first = table.first.take(rows)
        counts = reach(group, settled, settled)[0] - first
        (passed,) = (counts > 0).nonzero()
        if len(passed):
            rows, first, counts = rows.take(passed), first.take(passed), counts.take(passed)
            table.first[rows] = first + counts
            units = table.units[cells(rows, first, counts)]
            self._store.drop_repeated(group, self._store.ids(group, units))

    def _let_leave(self) -> None:
        leaving, self.leaving = self.leaving, []
        for record in leaving:
            if self._tables.lanes[record.row]:
                self.leaving.append(record)
                continue
            end = last_stop(self._prefixes, record, int(self._tables.settled[record.row]))
            self.publish(record, end, self.memory.reached(record.row, end, end), Use.CACHED)
            self.memory.unseat(record)

    def _fixed_units(self, group: Group) -> Array:
        table, found = self._tables.groups[group], [np.zeros(0, np.int32)]
        for each in self.open.values():
            first = table.first[each.rows]
            counts = table.last[each.rows] - first
            found.append(table.units[cells(each.rows, first, counts)])
            if not group.paged:
                found += [self._store.units(group, stop.slots[group]) for stop in each.stops]
        return np.concatenate(found)


def unfinished_reason(opened: OpenStep) -> str:
    return (
        f"layer {(opened.step.layers_left or ['?'])[0]!r} has not run the sequence's step on lane "
        f"{opened.lane}. Run every layer first, or plan after= that step on another "
        "lane, or release the sequence"
    )
