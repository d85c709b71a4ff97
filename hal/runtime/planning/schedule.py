"""Sorting a step's rows into launches of short and long rows, without moving tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from hal.batch import Live
from hal.limits import Bucket, Limits
from hal.ops.base import Role
from hal.plugins.rows import COLUMNS, Rows
from hal.runtime.planning.admission import Pages, Slots
from hal.runtime.planning.lane import PLACE_SHIFT, Lane
from hal.utils.fields import Array, largest, spans, starts

Launches: TypeAlias = list[tuple[Role, Rows]]


class Schedule(NamedTuple):
    launches: Launches  # in order
    locations: Tensor | None = None  # of a paged group's new tokens


def bounds(bucket: Bucket, limits: Limits) -> dict[Role, Bucket]:
    """What the bucket's long rows and its short rows can amount to."""
    longest = min(bucket.max_new, bucket.tokens)
    short, rows = min(longest, limits.short), min(bucket.rows, bucket.tokens)
    found: dict[Role, Bucket] = {}
    if longest > short:
        found["long"] = Bucket(min(rows, bucket.tokens // (short + 1)), bucket.tokens, longest)
    return found | {"short": Bucket(rows, min(bucket.tokens, rows * short), short)}


def table_ints(limits: Limits, paged: bool) -> int:
    """The most that one group's schedule takes of a lane."""
    entries = 2 * limits.rows + (0 if paged else limits.tokens)  # a snapshot adds one
    return entries * COLUMNS + (limits.tokens if paged else limits.rows) + 4  # locations, or marks


class Scheduler:
    def __init__(self, lane: Lane, live: Live, limits: Limits, bucket: Bucket | None) -> None:
        self._lane, self._live, self._bucket = lane, live, bucket
        self._bounds = bounds(bucket, limits) if bucket else {}
        self._short = limits.short
        self._all_short = live.longest <= limits.short and "long" not in self._bounds
        self._unshared: dict[bool, Launches] = {}  # by whether its group is paged

    def ragged(self, keys: Array) -> Schedule:
        live = self._live
        rows = Rows(
            *(self._lane, live.start, live.new, keys - live.new),
            keys=starts(keys),
            bucket=self._bucket,
        )
        return Schedule([("long", rows)] if rows.count else [])

    def paged(self, pages: Pages, page_size: int) -> Schedule:
        live, lane = self._live, self._lane
        base = pages.base if pages.listed is None else pages.base + lane.add_list(pages.listed)
        if self._all_short:
            launches = self._all(True, keys=base)
        else:
            launches, long = [], live.new > self._short
            kinds: dict[Role, Array] = {"long": long, "short": ~long}
            for role, chosen in kinds.items():
                columns = live.start[chosen], live.new[chosen], live.past[chosen]
                launches += self._launch(role, *columns, keys=base[chosen])
        size = self._bucket.tokens if self._bucket else live.tokens
        at = lane.reserve(size)
        positions = live.past
        if live.longest > 1:
            positions, base = spans(live.past, live.new), np.repeat(base, live.new)
        if pages.listed is None:
            self._locate_on_device(at, positions, base, page_size)
        else:
            shifts = pages.shifts
            if shifts is None or live.longest > 1:
                entry = positions // page_size
                shifts = lane.host.take(base + entry) - entry
            lane.host[at : at + live.tokens] = positions + shifts * page_size
        if live.tokens < size:
            lane.host[at + live.tokens : at + size] = -1
        return Schedule(launches, lane.span(at, size))

    def _locate_on_device(self, at: int, positions: Array, tables: Array, page_size: int) -> None:
        """Leave the tokens' locations at `at`, given where their page tables start in the lane."""
        lane, tokens = self._lane, len(positions)
        locate: Callable[[Tensor, Tensor, Tensor, int], None]
        if largest(positions) >> PLACE_SHIFT:  # some are stand-ins
            lane.write(at, positions)
            locate, places = _locate, lane.add_list(tables)
        else:
            entries, lane.host[at : at + tokens] = np.divmod(positions, page_size)
            locate, places = _add_pages, lane.add_list(tables + entries)
        locations = lane.span(at, tokens)
        lane.then(partial(locate, lane.device, locations, lane.span(places, tokens), page_size))

    def state(self, slots: Slots) -> Schedule:
        """Cut each row into pieces that kernels know: long ones that end in a checkpoint, in
        waves that each start from the wave before, and then a short one that holds the drafts."""
        live = self._live
        if self._all_short and not len(slots.snapshots):
            launches = self._all(False, drafts=live.drafts, slots=slots.own, sources=slots.sources)
            return Schedule(launches)
        long = live.new > self._short
        body = np.where(long, live.new - live.drafts, 0)  # tokens before the short piece
        plain = long.copy()
        plain[slots.snapshots[:, 0]] = False
        marks = self._marks()
        columns = live.start, body, live.past, slots.own, slots.sources, marks
        waves = [[np.stack(columns, 1)[plain]]]
        for at in np.unique(slots.snapshots[:, 0]):
            for wave, piece in enumerate(self._pieces(at, int(body[at]), slots)):
                if wave == len(waves):
                    waves.append([])
                waves[wave].append(np.array([[*piece, marks[at]]]))

        launches = []
        for pieces in map(np.concatenate, waves):
            longest_first = pieces[np.argsort(-pieces[:, 1], kind="stable")]
            start, new, past, own, sources, mark = longest_first.T
            launches += self._launch(
                "long", start, new, past, slots=own, sources=sources, keys=mark, linked=True
            )
        rest = live.new > body
        launches += self._launch(
            *("short", (live.start + body)[rest], (live.new - body)[rest]),
            (live.past + body)[rest],
            drafts=live.drafts[rest],
            slots=slots.own[rest],
            sources=np.where(long, slots.own, slots.sources)[rest],
            keys=marks[rest],
            linked=True,
        )
        return Schedule(launches)

    def _marks(self) -> Array:
        """For each row, the place in the lane of a 0 that a refused piece sets for those after."""
        rows = len(self._live.new)
        at = self._lane.reserve(self._bucket.rows if self._bucket else rows)
        self._lane.host[at : at + rows] = 0
        return at + np.arange(rows)

    def _pieces(self, at: int, body: int, slots: Slots) -> Iterator[tuple[int, ...]]:
        """A row's long pieces: from slot to slot through its snapshots, and its own on the way.

        Tokens between the body and a later snapshot run again in the short piece.
        """
        past, source = int(self._live.past[at]), int(slots.sources[at])
        shift = int(self._live.start[at]) - past
        stops = slots.snapshots[slots.snapshots[:, 0] == at, 1:].tolist()
        if body:
            stops.insert(0, [past + body, int(slots.own[at])])
        for position, slot in sorted(stops, key=lambda stop: stop[0]):
            yield shift + past, position - past, past, slot, source
            past, source = position, slot

    def _all(self, paged: bool, **columns: Array) -> Launches:
        """A paged group and a group of states fill different columns, so they share a table."""
        live = self._live
        if shared := self._unshared.pop(not paged, None):
            fields = vars(shared[0][1])
            assert "table" not in fields, "a kernel planned before the step's last schedule"
            fields.update(columns)
            return shared
        launches = self._launch("short", live.start, live.new, live.past, whole=live, **columns)
        self._unshared[paged] = launches
        return launches

    def _launch(self, role: Role, start: Array, new: Array, past: Array, **more: Any) -> Launches:
        if not (role in self._bounds if self._bucket else len(new)):
            return []
        return [(role, Rows(self._lane, start, new, past, bucket=self._bounds.get(role), **more))]


def _locate(lane: Tensor, positions: Tensor, tables: Tensor, page_size: int) -> None:
    """Turn tokens' positions into their locations, from the places of their page tables."""
    places = tables + positions // page_size
    _add_pages(lane, positions.remainder_(page_size), places, page_size)


def _add_pages(lane: Tensor, offsets: Tensor, places: Tensor, page_size: int) -> None:
    """Turn tokens' offsets in their pages into locations, from the places of the pages' numbers."""
    offsets.add_(lane.index_select(0, places), alpha=page_size)
