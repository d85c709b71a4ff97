"""Which entry goes next: the one that has been unused for longest, for its value.

So an entry that is not used again lives for a time in proportion to its value. Values are rounded
into a few ranks, each a queue by last use, and only the queues' heads are compared.
"""

import heapq
import math
from collections import defaultdict
from itertools import count
from typing import Generic, TypeVar

RANKS_PER_DOUBLING = 3
T = TypeVar("T")


def rank_of(value: float) -> int:
    return round(RANKS_PER_DOUBLING * math.log2(value))


class EvictionQueue(Generic[T]):
    def __init__(self) -> None:
        self._heaps: defaultdict[int, list[tuple[int, int, T]]] = defaultdict(list)  # by rank
        self._tickets: dict[T, int] = {}  # of each one's place; its earlier places are stale
        self._issued = count()
        self._places = 0

    def __len__(self) -> int:
        return len(self._tickets)

    def all(self) -> list[T]:
        return list(self._tickets)

    def put(self, item: T, last_used: int, rank: int) -> None:
        """In place of where it was, if it was here."""
        self._tickets[item] = ticket = next(self._issued)
        heapq.heappush(self._heaps[rank], (last_used, ticket, item))
        self._places += 1
        if self._places > 2 * len(self._tickets) + 64:
            for heap in self._heaps.values():
                heap[:] = filter(self._is_current, heap)
                heapq.heapify(heap)
            self._places = len(self._tickets)

    def discard(self, item: T) -> None:
        self._tickets.pop(item, None)

    def pop(self, now: int) -> tuple[T, int]:
        """The next to go, and the rank that it was put with. There must be one."""
        ages = {}
        for rank, heap in self._heaps.items():
            while heap and not self._is_current(heap[0]):
                heapq.heappop(heap)
            if heap:
                ages[rank] = (1 + now - heap[0][0]) / 2 ** (rank / RANKS_PER_DOUBLING)
        rank = max(ages, key=ages.__getitem__)
        item = heapq.heappop(self._heaps[rank])[2]
        del self._tickets[item]
        return item, rank

    def _is_current(self, place: tuple[int, int, T]) -> bool:
        return self._tickets.get(place[2]) == place[1]
