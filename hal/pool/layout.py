"""Where every page and slot would lie in one buffer. This is arithmetic only.

A *unit* is a page or a slot of one cache group, with the parts of all its layers side by side.
Every group numbers its units over the whole buffer, so the groups' units overlap. The buffer is cut
into *frames*, and a frame serves one group at a time, with the units that lie wholly inside it.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hal.cache import budget
from hal.cache.budget import Alignment, most_units, round_up
from hal.cache.groups import Group
from hal.errors import HalError
from hal.limits import Limits
from hal.utils.fields import Array, spans

Counts: TypeAlias = Mapping[Group, int]  # of units

GOOD_FILL = 0.98  # of a frame, by each group's units
FEWEST_FRAMES = 32  # below this, a larger frame wastes more at the ends than it saves inside
MOST_FRAMES = 2048  # frames that are smaller than needed for this change hands too often
LARGE_FRAME = 64 << 20  # bytes, beyond which only a unit's size enlarges a frame
SCRATCHES = 3  # equal buffers that copies pass through
SCRATCH_SHARE, MOST_SCRATCH = 512, 16 << 20  # one part in so many of the budget for each; bytes
SLOTS_PER_ROW = 4  # in a fixed split: its own, and cached states


class Place(NamedTuple):
    """Of one part of one layer, in bytes."""

    offset: int  # of unit 0
    stride: int  # from one unit to the next


@dataclass(frozen=True)
class Grid:
    """The units of one group."""

    size: int  # bytes of a unit's parts
    count: int  # units that have a number
    places: Mapping[tuple[str, str], Place]  # by layer and part
    own: range  # units outside the frames, which no other group can take
    stride: int = 0  # from one unit to the next, if its parts lie side by side
    extent: int = 0  # from the start of a unit's first part to the end of its last, if so
    per_frame: int = 0


@dataclass(frozen=True)
class Layout:
    memory: int  # the budget
    allocation: int  # bytes to allocate, with room to find an aligned start
    align: int
    grids: Mapping[Group, Grid]
    frame: int = 0  # bytes
    frames: int = 0  # none where the split is fixed
    scratch: int = 0  # bytes to allocate apart

    def fits(self, counts: Counts) -> bool:
        """Whether so many units of each group can be in memory together."""
        frames = 0
        for group, count in counts.items():
            grid = self.grids[group]
            if (beyond := count - len(grid.own)) > 0:
                if not grid.per_frame:
                    return False
                frames += -(-beyond // grid.per_frame)
        return frames <= self.frames

    def bytes(self, counts: Counts) -> int:
        return sum(self.grids[group].size * count for group, count in counts.items())

    def explain(self) -> str:
        if self.frames:
            cuts = [named(g, grid.per_frame) for g, grid in self.grids.items()]
            return (
                f"pool: {self.frames} frames of {self.frame} bytes, each of which holds, as the "
                f"load needs, {' or '.join(cuts)}"
            )
        counts = [named(g, grid.count) for g, grid in self.grids.items()]
        if len(counts) == 1:
            return f"pool: {counts[0]}"
        return f"pool: a fixed split, as the driver's parts must be contiguous: {', '.join(counts)}"

    def first_unit(self, group: Group, frames: Any) -> Any:
        """Of a frame, or of each in an int64 array."""
        return -(-frames * self.frame // self.grids[group].stride)

    def overlapping(self, group: Group, units: Array, other: Group) -> Array:
        """The units of another group that have bytes in common with these."""
        if other is group or not self.frames:
            return units if other is group else units[:0]
        size, theirs = self.grids[group].stride, self.grids[other]
        starts = units.astype(np.int64) * size
        first, last = starts // theirs.stride, -(-(starts + size) // theirs.stride)
        return spans(first, last.clip(max=theirs.count) - first)

    def frame_of(self, group: Group, units: Any) -> Any:
        """For an int64 array. A group's own units give `frames`."""
        return units * self.grids[group].stride // self.frame


def lay_out(
    groups: Mapping[str, Group],
    limits: Limits,
    memory: int,
    contiguous: bool,
    num_slots: int | None = None,
) -> Layout:
    """`contiguous` drivers get a fixed split, with `num_slots` slots."""
    if num_slots is not None and (not contiguous or all(g.paged for g in groups.values())):
        raise HalError(
            "num_slots is for a model with states on a driver whose split is fixed; "
            "here memory goes where it is needed"
        )
    if (layout := _lay_out(groups, limits, memory, contiguous, num_slots)) is None:
        counts = {group: 1 if group.paged else num_slots or 1 for group in groups.values()}
        least = least_memory(groups, limits, counts, contiguous, num_slots)
        each = " and ".join(named(g, n) for g, n in counts.items())
        raise HalError(f"memory is {memory} bytes, and the least is about {least}, for {each}")
    return layout


def least_memory(
    groups: Mapping[str, Group],
    limits: Limits,
    counts: Counts,
    contiguous: bool,
    num_slots: int | None = None,
) -> int:
    """A budget that holds so many units, within about 1% of the least."""
    memory = needed = sum(unit_bytes(group) * max(count, 1) for group, count in counts.items())
    while memory < 2**63:
        layout = _lay_out(groups, limits, memory, contiguous, num_slots)
        if layout is not None and layout.fits(counts):
            return memory
        memory += memory // 100 + 256
    raise HalError(f"no pool holds these {needed} bytes: a group would have too many units")


def _lay_out(
    groups: Mapping[str, Group],
    limits: Limits,
    memory: int,
    contiguous: bool,
    num_slots: int | None,
) -> Layout | None:
    """None if the budget does not hold a unit of each group."""
    if not groups:
        raise HalError("a pool needs a layer with a cache, and these layers have none")
    scratch = SCRATCHES * (min(memory // SCRATCH_SHARE, MOST_SCRATCH) // 256 * 256)
    [first, *others] = groups.values()
    if contiguous or (first.paged and not others):  # a lone group has nobody to trade with
        layout = _split(groups, limits, memory - scratch, num_slots)
    else:
        layout = _framed([first, *others], memory - scratch)
    return layout and replace(layout, memory=memory, scratch=scratch)


def named(group: Group, count: int) -> str:
    return f"{count} {group.unit}{'s' * (count != 1)} of {group.name!r}"


def unit_bytes(group: Group) -> int:
    return sum(part.bytes for layer in group.owners for part in layer.parts.values())


def _split(
    groups: Mapping[str, Group], limits: Limits, memory: int, num_slots: int | None
) -> Layout | None:
    """Each part is one contiguous tensor, as when `Driver.open` allocates."""
    unaligned = Alignment(whole=1, part=1)
    states = [group for group in groups.values() if not group.paged]
    if states and num_slots is None:
        one_each = budget.lay_out(groups, dict.fromkeys(groups, 1), unaligned).allocation
        slot = sum(map(unit_bytes, states))
        padding = sum(part.align for g in states for x in g.owners for part in x.parts.values())
        num_slots = min(1 + (memory - one_each - padding) // slot, most_units(states[0]))
        if len(states) < len(groups):
            num_slots = min(num_slots, SLOTS_PER_ROW * limits.rows, memory // 2 // slot)
        num_slots = max(num_slots, 1)
    try:
        counts = budget.count_units(groups, limits, None, num_slots, memory, unaligned)
    except HalError:
        return None
    whole = budget.lay_out(groups, counts, unaligned)
    grids = {}
    for name, group in groups.items():
        places = {
            (layer.name, part_name): Place(whole.offsets[layer.name, part_name], part.bytes)
            for layer in group.owners
            for part_name, part in layer.parts.items()
        }
        grids[group] = Grid(unit_bytes(group), counts[name], places, own=range(counts[name]))
    return Layout(memory, whole.allocation, whole.align, grids)


def _framed(groups: list[Group], memory: int) -> Layout | None:
    parts = [part for group in groups for layer in group.owners for part in layer.parts.values()]
    align = math.lcm(*(part.align for part in parts), *(part.dtype.itemsize for part in parts))
    offsets, sizes = {}, {}
    for group in groups:
        offsets[group], end = _side_by_side(group)
        sizes[group] = round_up(end, align)
    usable = min(memory - align, *(most_units(group) * size for group, size in sizes.items()))
    frame = _choose_frame(list(sizes.values()), usable, align)
    frames = max(usable, 0) // frame
    # What is left after the last frame goes to the smallest pages.
    last = min(groups, key=lambda group: (not group.paged, group.window is not None, sizes[group]))

    grids = {}
    for group, size in sizes.items():
        stride, per_frame = _cut(frame, size, align)
        count = max(usable, 0) // stride
        grids[group] = Grid(
            size=unit_bytes(group),
            count=count,
            places={key: Place(offset, stride) for key, offset in offsets[group].items()},
            own=range(-(-frames * frame // stride), count) if group is last else range(0),
            stride=stride,
            extent=size,
            per_frame=per_frame,
        )
    layout = Layout(memory, usable + align, align, grids, frame, frames)
    return layout if layout.fits(dict.fromkeys(groups, 1)) else None


def _side_by_side(group: Group) -> tuple[dict[tuple[str, str], int], int]:
    """Each part's offset in a unit, and the unit's end."""
    offsets, end = {}, 0
    for layer in group.owners:
        for name, part in layer.parts.items():
            offsets[layer.name, name] = round_up(end, math.lcm(part.align, part.dtype.itemsize))
            end = offsets[layer.name, name] + part.bytes
    return offsets, end


def _cut(frame: int, size: int, align: int) -> tuple[int, int]:
    """The stride of units of this size, and how many of them every frame holds."""
    count = frame // size
    if frame % (count * align) == 0:
        return frame // count, count
    return size, (frame - size + math.gcd(frame, size)) // size  # some straddle two frames


def _choose_frame(sizes: list[int], usable: int, align: int) -> int:
    """The smallest that every group fills well, or else the one that is filled best."""

    def fill(frame: int) -> float:
        return min(GOOD_FILL, *(_cut(frame, size, align)[1] * size / frame for size in sizes))

    return max(sorted(set(_frame_sizes(sizes, usable))), key=fill)


def _frame_sizes(sizes: list[int], usable: int) -> Iterator[int]:
    largest = max(sizes)
    fewest = max(1, min(usable // MOST_FRAMES, LARGE_FRAME) // largest)
    most = min(fewest + 64, max(fewest, usable // FEWEST_FRAMES // largest))
    others = math.lcm(*(size for size in sizes if size < largest))
    for count in range(fewest, most + 1):
        for multiple in (*sizes, others):
            if multiple <= count * largest:
                yield round_up(count * largest, multiple)
