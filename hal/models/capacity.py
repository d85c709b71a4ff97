"""How many sequences of what length a budget holds, by the arithmetic of `open` and of the pool."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from hal.cache.budget import Alignment, lay_out, most_units, share_memory
from hal.cache.groups import Group
from hal.errors import INT32_MAX, HalError
from hal.limits import MOST_ROWS, Limits
from hal.pool import layout as pool_layout


@dataclass(frozen=True)
class Capacity:
    groups: Mapping[str, Group]
    align: Alignment
    drafts: int

    @property
    def widest(self) -> Group | None:
        """The paged group that reaches furthest back. It gets the memory that is left over."""
        paged = [group for group in self.groups.values() if group.paged]
        return max(paged, key=lambda group: group.window or math.inf, default=None)

    def units(self, group: Group, context: int) -> int:
        return group.held_by_a_sequence(context, self.drafts)

    def counts(self, sequences: int, context: int, memory: int | None = None) -> dict[str, int]:
        pages = self._wanted(sequences, context)
        for name, group in self.groups.items():
            if pages[name] > most_units(group):
                raise HalError(
                    f"{sequences} sequences of {context} tokens need {pages[name]} {group.unit}s "
                    f"in {name!r}, and a group has at most {most_units(group)}"
                )
        if memory is None:
            return pages
        slots = {name: pages[name] for name, group in self.groups.items() if not group.paged}
        return share_memory(self.groups, slots, pages, memory, self.align)

    def require(self, memory: int, sequences: int, context: int) -> None:
        least = lay_out(self.groups, self.counts(sequences, context), self.align).allocation
        if least > memory:
            load = f"{sequences} sequence{'s' * (sequences > 1)}"
            if self.widest:
                load += f" of {context} token{'s' * (context > 1)}"
            longest = self.longest(memory, sequences, context)
            raise HalError(
                f"memory is {memory} bytes, and the least is {least} "
                f"({-(-least * 10 // 2**20) / 10} MiB), for {load}"
                + (f"; a context of {longest} would fit" if longest else "")
            )

    def longest(self, memory: int, sequences: int, most: int) -> int:
        return _largest(most, lambda context: self._fits(memory, sequences, context))

    def most_sequences(self, memory: int, context: int) -> int:
        return _largest(INT32_MAX, lambda sequences: self._fits(memory, sequences, context))

    def pool(
        self, limits: Limits, *, contiguous: bool, memory: int | None, sequences: int, context: int
    ) -> dict[str, int] | None:
        """What a `hal.Pool` holds in `memory`, or without that what it needs for the sequences."""

        def units(count: int) -> dict[Group, int]:
            return {group: count * self.units(group, context) for group in self.groups.values()}

        limits = replace(limits, rows=min(sequences, MOST_ROWS), context=context)
        try:
            if memory is None:
                memory = pool_layout.least_memory(self.groups, limits, units(sequences), contiguous)
            else:
                layout = pool_layout.lay_out(self.groups, limits, memory, contiguous)
                sequences = _largest(INT32_MAX, lambda count: layout.fits(units(count)))
        except HalError:  # The budget is too small for a pool, or the load too large.
            return None
        return {"memory": memory, "sequences": sequences} if sequences else None

    def _wanted(self, sequences: int, context: int) -> dict[str, int]:
        return {name: sequences * self.units(group, context) for name, group in self.groups.items()}

    def _fits(self, memory: int, sequences: int, context: int) -> bool:
        counts = self._wanted(sequences, context)
        addressable = all(counts[name] <= most_units(g) for name, g in self.groups.items())
        return addressable and lay_out(self.groups, counts, self.align).allocation <= memory


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `most` that fits, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not fits(number))
