"""Where a sequence leaves entries in the prefix cache. Such a position is a *stop*."""

from collections.abc import Iterator, Mapping

from hal.pool.prefixes import Entry, Prefixes
from hal.pool.sequences import NEVER, Record
from hal.pool.tree import TOKEN, Node
from hal.utils.fields import Array


def choose_stops(prefixes: Prefixes, record: Record, salt: bytes, usable: bytes, seen: int) -> None:
    """At the prompt's last block, and where it leaves those that were `seen` before.

    `usable` is the prompt without its last token.
    """
    block, length = prefixes.block, record.length
    if prefixes.anywhere:
        record.stops = [len(usable) // TOKEN + 1]
    elif end := len(usable) // TOKEN // block * block:
        # A prompt that goes on from another's end is seen for a block more than it hits.
        forks = [seen] if seen > length + block * (length > 0) else []
        record.stops = sorted(stop for stop in {*forks, end} if stop > length)
        record.pin = prefixes.tree.insert(salt, usable[: end * TOKEN])
        record.pin.pins += 1


def next_stop(prefixes: Prefixes, record: Record) -> int:
    """A step that settles so many of its tokens may have a stop."""
    if not record.stops:
        return NEVER
    return 0 if prefixes.anywhere else record.stops[0]


def stops_within(
    prefixes: Prefixes, records: Mapping[int, Record], past: Array, settled: Array
) -> Iterator[tuple[int, int]]:
    """(row, position) in a step, for some of its rows. Only one row stops at the same fork."""
    forks: set[Node[Entry]] = set()
    for row, record in records.items():
        if prefixes.anywhere:  # after every step of the prompt
            yield row, settled.item(row) // prefixes.block * prefixes.block
            continue
        for position in record.stops:
            if not past[row] <= position <= settled[row]:
                continue
            if (fork := _fork_at(record, position)) is not None:
                if fork.entry is not None or fork in forks:
                    continue
                forks.add(fork)
            yield row, position


def last_stop(prefixes: Prefixes, record: Record, settled: int) -> int:
    """The stop of a sequence that goes no further."""
    if not prefixes.anywhere:
        return settled
    return min(settled, record.shareable) // prefixes.block * prefixes.block


def _fork_at(record: Record, position: int) -> Node[Entry] | None:
    if record.pin is None or position == record.pin.end:
        return None
    return next((node for node in record.pin.upwards() if node.end == position), None)
