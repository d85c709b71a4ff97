"""Getting memory for a sequence: from what is free, by evicting, and by moving."""

from collections.abc import Callable

import numpy as np

from hal.cache.groups import Group
from hal.errors import OutOfCache
from hal.pool.allocator import Move
from hal.pool.layout import Counts
from hal.pool.prefixes import Prefixes
from hal.pool.sequences import Record, Tables, reach
from hal.pool.store import Ids, Store, Use, added
from hal.utils.fields import Array

AHEAD_SHARE = 16  # at most one part in so many of the budget is evicted before it is needed


class Memory:
    def __init__(self, store: Store, fixed: Callable[[Group], Array]) -> None:
        """`fixed` gives the units that a step may still be called on, which must not move."""
        self.store, self.layout, self._fixed = store, store.layout, fixed
        self.prefixes = Prefixes(store)
        self.tables = Tables(self.layout.grids)
        self.bytes_moved = 0

    def could_hold(self, more: Counts) -> bool:
        """Whether so many more units fit beside those of the running sequences."""
        return self.layout.fits(added(self.store.running, more))

    def require(self, more: Counts) -> None:
        if not self.could_hold(more):
            raise self._out_of_cache(more, "suspend or release a sequence")

    def make_room(self, more: Counts, unblock: Callable[[], bool] = lambda: False) -> None:
        """Have so many free units. Nothing is evicted for a request that cannot fit.

        `unblock` closes the steps that are finished, and says whether there were any.
        """
        store = self.store
        if all(count <= store.frames.free[group].count for group, count in more.items()):
            return
        if not self.could_hold(more):
            unblock()  # which frees the pages behind their windows
        self.require(more)
        self._evict_for(more)
        while not store.frames.provide(more, self._fixed, self._move):
            if unblock():
                self._evict_for(more)
            elif not self.prefixes.evict(self.layout.grids, self.layout.bytes(more)):
                raise self._out_of_cache(
                    more, "an unfinished step holds pages that would have to move, so run it first"
                )

    def evict_ahead(self, more: Counts) -> None:
        """Start the copies to the host that would make room for so many, before they are needed."""
        share = min(1.0, self.layout.memory / AHEAD_SHARE / self.layout.bytes(more))
        more = {group: int(count * share) for group, count in more.items()}
        if self.could_hold(more):
            self._evict_for(more)

    def acquire(self, ids: Ids) -> None:
        """Hold these for a running sequence, and load those that are only on the host."""
        store = self.store
        self.require(store.lacking(ids, Use.RUNNING))
        here = {group: store.on_device(group, some) for group, some in ids.items()}
        present = {group: some[here[group]] for group, some in ids.items()}
        absent = {group: some[~here[group]] for group, some in ids.items() if not here[group].all()}
        store.hold(present, Use.RUNNING)
        try:
            self.make_room({group: len(some) for group, some in absent.items()})
        except OutOfCache:
            store.drop(present, Use.RUNNING)
            raise
        store.hold(absent, Use.RUNNING)

    def unshare(self, ids: Ids, settled: int) -> Ids:
        """Exchange for copies the ids that a sequence will write after `settled` tokens."""
        store, kept = self.store, {}
        for group in ids:
            first = reach(group, settled, settled)[0]
            kept[group] = settled // group.virtual_page_size - first if group.paged else 0
        written = {group: some[kept[group] :] for group, some in ids.items()}
        written = {group: some for group, some in written.items() if len(some)}
        self.make_room({group: len(some) for group, some in written.items()})
        own = dict(ids)
        for group, some in written.items():
            own[group] = np.concatenate([ids[group][: kept[group]], store.duplicate(group, some)])
        store.drop(written, Use.RUNNING)
        return own

    def seat(self, record: Record, ids: Ids, settled: int) -> None:
        """Give a row of the tables to a sequence that holds these ids."""
        units = {group: self.store.units(group, some) for group, some in ids.items()}
        self.tables.add(record, settled, units)

    def unseat(self, record: Record) -> None:
        """Take its row away, and all that it holds on the device."""
        tables = self.tables.groups.items()
        held = {group: self.store.ids(group, table.held(record.row)) for group, table in tables}
        self.store.drop(held, Use.RUNNING)
        self.tables.remove(record)

    def reached(self, row: int, settled: int, length: int) -> dict[Group, Array]:
        """The ids of a row that a sequence of that length needs."""
        return {
            group: self.store.ids(group, table.units[row, slice(*reach(group, settled, length))])
            for group, table in self.tables.groups.items()
        }

    def _evict_for(self, more: Counts) -> None:
        layout, store = self.layout, self.store
        while not layout.fits(counts := added(store.resident, more)):
            short = [g for g, n in counts.items() if layout.frames or not layout.fits({g: n})]
            if not self.prefixes.evict(short, layout.bytes(counts) - layout.memory):
                return

    def _move(self, move: Move) -> None:
        self.store.move(move)
        self.tables.renumber(*move)
        self.bytes_moved += self.layout.bytes({move.group: len(move.sources)})

    def _out_of_cache(self, more: Counts, advice: str) -> OutOfCache:
        wanted = " and ".join(
            f"{count} more {group.unit}{'s' * (count > 1)} of {group.name!r}"
            for group, count in more.items()
            if count
        )
        return OutOfCache(
            f"the pool has no room for {wanted}: running sequences hold "
            f"{self.layout.bytes(self.store.running)} of its {self.layout.memory} bytes; {advice}"
        )
