"""The engine's books: sequences, the pages and slots they hold, and the batch of a step."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import hal

from .layers import Tokens

JUNK = (-1, 2**30, -77)  # for table entries that a row cannot reach


class FreeList:
    """The pages of one cache group, or its slots when `page_size` is None."""

    def __init__(
        self, layers: list[str], size: int, page_size: int | None, masks: list[Callable[[int], int]]
    ) -> None:
        """Each of `masks` gives the first key that one layer's query at a position sees."""
        self.layers, self.size, self.page_size, self.masks = layers, size, page_size, masks
        # The two ends go first: that is where a clamped or wrapped index lands.
        middle = random.Random(size).sample(range(1, size - 1), max(size - 2, 0))
        self.free = [*middle, 0, size - 1][-size:]

    def grow(self, places: list[int], length: int) -> None:
        wanted = -(-length // self.page_size) if self.page_size else 1
        places.extend(self.free.pop() for _ in range(wanted - len(places)))

    def table(self, places: list[int], past: int, end: int) -> list[int]:
        """A row's page table, with junk behind its window or chunk and after its end."""
        assert self.page_size
        first = min(first_seen(past) for first_seen in self.masks) // self.page_size
        last = -(-end // self.page_size)
        behind = [JUNK[index % len(JUNK)] for index in range(first)]
        return [*behind, *places[first:last], *JUNK[: end % 3]]

    def written(self, places: list[int], past: int, end: int) -> list[int]:
        if not self.page_size:
            return places
        return places[past // self.page_size : -(-end // self.page_size)]


class Sequence:
    """Every input of a sequence so far, by layer and argument, and where its cache is."""

    def __init__(self, seed: int, groups: Iterable[str]) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.history: dict[str, Tokens] = {}
        self.length = 0
        self.settled = 0  # tokens that can no longer be withdrawn
        self.places: dict[str, list[int]] = {group: [] for group in groups}
        self.source: Sequence | None = None  # whose slots the next step starts from

    def prefix(self, length: int) -> dict[str, Tokens]:
        return {
            layer: {name: tensor[:length] for name, tensor in tokens.items()}
            for layer, tokens in self.history.items()
        }

    def become(self, other: "Sequence", length: int) -> None:
        self.history, self.length, self.settled = other.prefix(length), length, length

    def withdraw(self, count: int) -> "Sequence":
        assert self.length - count >= self.settled, "the case withdraws a settled token"
        self.length -= count
        self.history = self.prefix(self.length)
        return self

    def extend(self, tokens: Mapping[str, Tokens], count: int, drafts: int) -> None:
        old = self.history
        self.history = {
            layer: {
                name: torch.cat([old[layer][name], tensor]) if old else tensor
                for name, tensor in arguments.items()
            }
            for layer, arguments in tokens.items()
        }
        self.length += count
        assert self.length - drafts >= self.settled, "the case drafts a settled token"
        self.settled = self.length - drafts


@dataclass(frozen=True)
class Row:
    """`new` more tokens of a sequence. `snapshots` maps a position to the sequence it starts."""

    sequence: Sequence
    new: int
    drafts: int = 0
    snapshots: dict[int, Sequence] = field(default_factory=dict)


PAD = Row(Sequence(0, ()), 0)


def by_group(values: Mapping[str, Any]) -> Any:
    """The short form where there is one group, or none."""
    return values if len(values) > 1 else next(iter(values.values()), None)


def describe(rows: tuple[Row, ...], pools: Mapping[str, FreeList]) -> hal.Batch:
    """The batch for rows whose sequences already hold their new tokens.

    Padding rows get junk: in turn out of range, and equal to the fields of a live row.
    """
    live = [row for row in rows if row.new]

    def column(value: Callable[[Row], Any], junk: Any) -> list[Any]:
        return [
            value(row) if row.new else value(live[0]) if live and index % 2 else junk
            for index, row in enumerate(rows)
        ]

    def past(row: Row) -> int:
        return row.sequence.length - row.new

    def pages(group: str) -> list[list[int]]:
        table = pools[group].table
        return column(
            lambda row: table(row.sequence.places[group], past(row), row.sequence.length), [*JUNK]
        )

    def slots(group: str) -> list[int]:
        return column(lambda row: row.sequence.places[group][0], -1)

    def sources(group: str) -> list[int]:
        return column(lambda row: (row.sequence.source or row.sequence).places[group][0], 2**30)

    def snapshots(group: str) -> list[tuple[int, int, int]]:
        return [
            (index, position, target.places[group][0])
            for index, row in enumerate(rows)
            for position, target in row.snapshots.items()
        ]

    def each(build: Callable[[str], Any], paged: bool = False) -> Any:
        groups = [group for group, pool in pools.items() if bool(pool.page_size) == paged]
        return by_group({group: build(group) for group in groups})

    return hal.Batch(
        past=column(past, -5),
        new=[row.new for row in rows],
        pages=each(pages, paged=True),
        slots=each(slots),
        drafts=column(lambda row: row.drafts, 99) if any(row.drafts for row in live) else None,
        sources=each(sources) if any(row.sequence.source for row in live) else None,
        snapshots=each(snapshots) or (),
    )
