"""Which units of the device's buffer and which chunks of the host's are free."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hal.cache.groups import Group
from hal.pool.layout import Counts, Layout
from hal.utils.fields import Array

NOBODY = -1
LARGEST_CHUNK = 4 << 20  # bytes


class FreeList:
    """A stack of numbers. Those that were put back together come out in the same order."""

    def __init__(self, capacity: int, numbers: range) -> None:
        self._numbers = np.empty(capacity, np.int32)
        self.count = 0
        self.put(np.arange(numbers.start, numbers.stop, dtype=np.int32))

    @property
    def numbers(self) -> Array:
        return self._numbers[: self.count]

    def put(self, numbers: Array) -> None:
        self._numbers[self.count : self.count + len(numbers)] = numbers[::-1]
        self.count += len(numbers)

    def put_last(self, numbers: Array) -> None:
        """To be taken only after all the others."""
        self._numbers[: self.count + len(numbers)] = np.concatenate([numbers[::-1], self.numbers])
        self.count += len(numbers)

    def take(self, count: int) -> Array:
        assert count <= self.count, "room is made before it is taken"
        self.count -= count
        return self._numbers[self.count : self.count + count][::-1].copy()


class Move(NamedTuple):
    group: Group
    sources: Array
    targets: Array


class Frames:
    """The device's memory. A group keeps a frame until another is short of one."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.free = {group: FreeList(grid.count, grid.own) for group, grid in layout.grids.items()}
        self._numbers = {group: number for number, group in enumerate(layout.grids)}
        self.owners = np.full(layout.frames, NOBODY)  # each frame's group, by its number
        self._unowned = FreeList(layout.frames, range(layout.frames))

    def provide(
        self, wanted: Counts, fixed: Callable[[Group], Array], move: Callable[[Move], None]
    ) -> bool:
        """Have so many free units in each group, if moving some other than the `fixed` will do."""
        grids, frames = self._layout.grids, {}
        for group, count in wanted.items():
            if (short := count - self.free[group].count) > 0:
                if not grids[group].per_frame:
                    return False
                frames[group] = -(-short // grids[group].per_frame)
        total = sum(frames.values())
        for group, grid in grids.items():
            if total <= self._unowned.count:
                break
            spare = (self.free[group].count - wanted.get(group, 0)) // grid.per_frame
            if spare > 0:
                least = min(spare, total - self._unowned.count)
                self._vacate(group, least=least, most=spare, fixed=fixed(group), move=move)
        if total > self._unowned.count:
            return False
        for group, count in frames.items():
            taken = self._unowned.take(count)
            self.owners[taken] = self._numbers[group]
            self.free[group].put(self.units(group, taken))
        return True

    def _vacate(
        self, group: Group, least: int, most: int, fixed: Array, move: Callable[[Move], None]
    ) -> None:
        """Give up the emptiest frames: `least` of them, and up to `most` that need no move."""
        layout, free = self._layout, self.free[group]
        units = free.take(free.count)
        frame_of = layout.frame_of(group, units.astype(np.int64))
        free_in = np.bincount(frame_of, minlength=layout.frames + 1)
        movable = np.append(self.owners == self._numbers[group], False)
        movable[layout.frame_of(group, fixed.astype(np.int64))] = False
        frames = np.flatnonzero(movable)
        frames = frames[np.argsort(-free_in[frames], kind="stable")]
        empty = np.count_nonzero(free_in[frames] == layout.grids[group].per_frame)
        frames = frames[: max(least, min(int(empty), most))]

        leaving = np.isin(frame_of, frames)
        free.put(units[~leaving])
        used = np.setdiff1d(self.units(group, frames), units[leaving], assume_unique=True)
        if len(used):
            move(Move(group, sources=used, targets=free.take(len(used))))
        self.owners[frames] = NOBODY
        self._unowned.put(frames)

    def units(self, group: Group, frames: Array) -> Array:
        first = self._layout.first_unit(group, frames.astype(np.int64))
        units: Array = first[:, None] + np.arange(self._layout.grids[group].per_frame)
        return units.ravel().astype(np.int32)


class Chunks:
    """The host's memory. A unit there is a list of equal chunks, so nothing ever has to move.

    The memory comes in slabs whose sizes are powers of two, as torch rounds pinned memory up.
    """

    def __init__(self, memory: int, layout: Layout) -> None:
        sizes = {group: grid.extent or grid.size for group, grid in layout.grids.items()}
        self.memory = memory
        self.size = _chunk_size(list(sizes.values()))
        self.per_unit = {group: -(-size // self.size) for group, size in sizes.items()}
        whole, rest = divmod(memory, 1 << 30)
        slabs = [1 << 30] * whole + [1 << bit for bit in reversed(range(30)) if rest >> bit & 1]
        self.slabs = [slab // self.size for slab in slabs if slab >= self.size]  # in chunks
        self.count = sum(self.slabs)
        self.free = FreeList(self.count, range(self.count))

    def needed(self, counts: Counts) -> int:
        return sum(self.per_unit[group] * count for group, count in counts.items())


def _chunk_size(sizes: list[int]) -> int:
    """A large one, of which no unit leaves much unused."""
    fewest = -(-min(sizes) // LARGEST_CHUNK)
    candidates = [-(-min(sizes) // pieces) for pieces in range(fewest, fewest + 16)]
    return min(candidates, key=lambda chunk: max(0.03, *(-size % chunk / size for size in sizes)))
