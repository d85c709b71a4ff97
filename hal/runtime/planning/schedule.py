"""Sorting a step's rows into launches of short and long rows, without moving tokens."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from hal.batch import Live
from hal.cache.groups import Group
from hal.limits import Bucket, Limits
from hal.ops.base import Role
from hal.ops.shard import Shard
from hal.plugins.rows import COLUMNS, Column, Rows
from hal.plugins.tables import Tables
from hal.runtime.planning.admission import Pages, Slots
from hal.runtime.planning.pieces import Pieces, cut_rows, slot_numbers
from hal.utils.fields import Array, spans, starts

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


def wave_bounds(bucket: Bucket, limits: Limits) -> list[Bucket]:
    """What each launch of a state layer's long pieces can amount to.

    A snapshot gives a short row one long piece, and a long row a second.
    """
    by_role, snapshots = bounds(bucket, limits), bucket.snapshots
    long, short = by_role.get("long"), by_role["short"]
    if not snapshots:
        return [long] if long else []
    if long is None:
        return [Bucket(snapshots, min(short.tokens, snapshots * short.max_new), short.max_new)]
    return [
        Bucket(min(short.rows, long.rows + snapshots), long.tokens, long.max_new),
        Bucket(min(long.rows, snapshots), long.tokens, long.max_new),
    ]


def table_ints(limits: Limits, paged: bool) -> int:
    """The most that one group's schedule takes of a lane."""
    entries = 2 * limits.rows + (0 if paged else limits.tokens)  # a snapshot adds one
    return entries * COLUMNS + (limits.tokens if paged else limits.rows) + 4  # locations, or marks


class Scheduler:
    def __init__(self, tables: Tables, live: Live, limits: Limits, bucket: Bucket | None) -> None:
        self._tables, self._live, self._limits, self._bucket = tables, live, limits, bucket
        self._bounds = bounds(bucket, limits) if bucket else {}
        self._all_short = live.longest <= limits.short and "long" not in self._bounds

    def schedule(
        self, pages: Mapping[Group, Pages], slots: Mapping[Group, Slots]
    ) -> dict[Group | None, Schedule]:
        bases = {group: self._list(found) for group, found in pages.items()}
        launches: dict[Group | None, Launches] = {}
        if self._all_short:
            saving = self._bucket is not None and self._bucket.snapshots
            plain = [] if saving else [g for g, found in slots.items() if not len(found.snapshots)]
            # A paged group and a group of states fill different columns, so they share a table.
            for paged, state in zip_longest(bases, plain):
                launches[paged] = launches[state] = self._whole(bases.get(paged), slots.get(state))
        schedules: dict[Group | None, Schedule] = {}
        for group, base in bases.items():
            own = launches[group] if group in launches else self._by_length(base)
            schedules[group] = Schedule(own, self._locations(pages[group], base, group))
        for group, found in slots.items():
            own = launches[group] if group in launches else self._in_pieces(found)
            schedules[group] = Schedule(own)
        return schedules

    def ragged(self, keys: Array) -> Schedule:
        live = self._live
        rows = Rows(
            self._tables,
            start=live.start,
            new=live.new,
            past=keys - live.new,
            keys=starts(keys),
            bucket=self._bucket,
        )
        return Schedule([("long", rows)] if rows.count else [])

    def _list(self, pages: Pages) -> Array:
        """Put the rows' pages in the tables. Returns where each row's entry 0 would be."""
        if pages.listed is None:
            return pages.base
        return np.add(pages.base, self._tables.add_list(pages.listed))

    def _past_places(self, rows: Array | slice) -> dict[Column, Array]:
        places = self._live.past_places
        return {} if places is None else {Column.PAST: places[rows]}

    def _whole(self, base: Array | None, slots: Slots | None) -> Launches:
        """One launch of all rows, which are short."""
        live, places = self._live, self._past_places(slice(None))
        if not (self._bucket or live.tokens):
            return []
        if slots is not None and slots.own_places is not None:
            places[Column.SLOT] = slots.own_places
        if slots is not None and slots.source_places is not None:
            places[Column.SOURCE] = slots.source_places
        rows = Rows(
            self._tables,
            start=live.start,
            new=live.new,
            past=live.past,
            drafts=live.drafts,
            slots=None if slots is None else slots.own,
            sources=None if slots is None else slots.sources,
            keys=base,
            places=places,
            bucket=self._bounds.get("short"),
            ahead=live.ahead,
            whole=live,
        )
        return [("short", rows)]

    def _by_length(self, base: Array) -> Launches:
        """A paged group's long rows, and its short ones."""
        live, launches = self._live, []
        long = live.new > self._limits.short
        kinds: dict[Role, Array] = {"long": long, "short": ~long}
        for role, chosen in kinds.items():
            if role in self._bounds if self._bucket else chosen.any():
                rows = Rows(
                    self._tables,
                    start=live.start[chosen],
                    new=live.new[chosen],
                    past=live.past[chosen],
                    keys=base[chosen],
                    ahead=None if live.ahead is None else live.ahead[chosen.repeat(live.new)],
                    places=self._past_places(chosen),
                    bucket=self._bounds.get(role),
                )
                launches.append((role, rows))
        return launches

    def _in_pieces(self, slots: Slots) -> Launches:
        """A state group's waves of long pieces, and then its short ones."""
        live, tables = self._live, self._tables
        waves, short = cut_rows(live, slots, self._limits.short)
        numbers, number_places = slot_numbers(slots)
        # Each row has a mark: a 0 in the tables, which a refused piece sets for those after it.
        first_mark = tables.reserve(self._bucket.rows if self._bucket else len(live.new))
        tables.host[first_mark : first_mark + len(live.new)] = 0

        def launch(role: Role, pieces: Pieces, bucket: Bucket | None) -> tuple[Role, Rows]:
            places = self._past_places(pieces.rows)
            if number_places is not None:
                places[Column.SLOT] = number_places[pieces.slots]
                places[Column.SOURCE] = number_places[pieces.sources]
            return role, Rows(
                tables,
                start=live.start[pieces.rows] + pieces.offsets,
                new=pieces.new,
                past=live.past[pieces.rows] + pieces.offsets,
                drafts=live.drafts[pieces.rows] if role == "short" else None,
                slots=numbers[pieces.slots],
                sources=numbers[pieces.sources],
                keys=first_mark + pieces.rows,
                places=places,
                linked=True,
                bucket=bucket,
            )

        most = wave_bounds(self._bucket, self._limits) if self._bucket else []
        launches = [
            launch("long", Pieces.none() if wave is None else wave, bucket)
            for wave, bucket in zip_longest(waves, most)
        ]
        if self._bucket or len(short.rows):
            launches.append(launch("short", short, self._bounds.get("short")))
        return launches

    def _locations(self, pages: Pages, base: Array, group: Group) -> Tensor:
        """Where each new token goes: page * page_size + offset, or -1 for a bucket's padding and
        for another rank's token."""
        live, tables, page_size = self._live, self._tables, group.page_size
        size = self._bucket.tokens if self._bucket else live.tokens
        at = tables.reserve(size)
        positions = live.past
        if live.longest > 1:
            positions, base = spans(live.past, live.new), np.repeat(base, live.new)
        if group.shard is not None:
            self._locate_in_shard(at, positions, base, page_size, group.shard, pages.listed is None)
        elif pages.listed is None:
            self._locate_on_device(at, positions, base, page_size)
        else:
            shifts = pages.shifts
            if shifts is None or live.longest > 1:
                entry = positions // page_size
                shifts = tables.host.take(base + entry) - entry
            tables.host[at : at + live.tokens] = positions + shifts * page_size
        if live.tokens < size:
            tables.host[at + live.tokens : at + size] = -1
        return tables.view(at, size)

    def _locate_on_device(self, at: int, positions: Array, base: Array, page_size: int) -> None:
        """Leave the tokens' locations at `at`, given where their page tables start."""
        live, tables, tokens = self._live, self._tables, len(positions)
        locate: Callable[[Tensor, Tensor, Tensor, int], None]
        if live.past_places is not None and live.past_places.any():
            tables.host[at : at + tokens] = positions
            tables.add_on_device(at, np.repeat(live.past_places, live.new))
            locate, places = _locate, tables.add_list(base)
        else:
            entries, tables.host[at : at + tokens] = np.divmod(positions, page_size)
            locate, places = _add_pages, tables.add_list(base + entries)
        locations, listed = tables.view(at, tokens), tables.view(places, tokens)
        tables.then(partial(locate, tables.device, locations, listed, page_size))

    def _locate_in_shard(
        self, at: int, positions: Array, base: Array, page_size: int, shard: Shard, on_device: bool
    ) -> None:
        live, tables, tokens = self._live, self._tables, len(positions)
        if not on_device:
            found = _shard_locations(tables.host, positions, base, page_size, shard)
            tables.host[at : at + tokens] = found
            return
        tables.host[at : at + tokens] = positions
        if live.past_places is not None:
            tables.add_on_device(at, np.repeat(live.past_places, live.new))
        cells, places = tables.view(at, tokens), tables.view(tables.add_list(base), tokens)
        locate = partial(_shard_locations, tables.device, cells, places, page_size, shard)
        tables.then(lambda: cells.copy_(locate()))


def _shard_locations(tables: Any, positions: Any, base: Any, page_size: int, shard: Shard) -> Any:
    """Of tokens at these positions, whose page tables start at `base`. For arrays and tensors."""
    covered = page_size * shard.ranks
    locations = tables[base + positions // covered] * page_size + shard.held(positions % covered)
    return (locations + 1) * shard.owns(positions) - 1


def _locate(tables: Tensor, positions: Tensor, base: Tensor, page_size: int) -> None:
    """Turn tokens' positions into their locations, from the places of their page tables."""
    places = base + positions // page_size
    _add_pages(tables, positions.remainder_(page_size), places, page_size)


def _add_pages(tables: Tensor, offsets: Tensor, places: Tensor, page_size: int) -> None:
    """Turn tokens' offsets in their pages into locations, from the places of the pages' numbers."""
    offsets.add_(tables.index_select(0, places), alpha=page_size)
