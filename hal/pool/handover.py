"""The pages and slots that a sequence is exported from, or imported into."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hal.errors import HalError
from hal.pool.sequences import Record, reach
from hal.pool.steps import Steps
from hal.pool.stops import last_stop
from hal.pool.store import Ids, Store, Use
from hal.utils.fields import Array


class Places(NamedTuple):
    """By cache group, as the runtime takes them."""

    pages: dict[str, Array]
    slot: dict[str, int]


def places_of(steps: Steps, record: Record) -> Places:
    ids = steps.memory.reached(record.row, record.length, record.length)
    return _places(steps.memory.store, ids, record.length)


def take_in(steps: Steps, record: Record, tokens: bytes, write: Callable[[Places], None]) -> None:
    """Advance an idle sequence to these tokens, whose caches `write` brings."""
    memory, store = steps.memory, steps.memory.store
    start, length = record.length, len(tokens) // record.tokens.itemsize
    if record.unknown or memory.tables.settled[record.row] < start:
        raise HalError("a sequence that has drafts, or tokens without ids, cannot take an import")
    if not tokens.startswith(record.tokens.tobytes()):
        raise HalError(f"the tokens do not begin with the {start} that the sequence has")

    kept, lacking = {}, {}
    for group, some in memory.reached(record.row, start, start).items():
        first, last = reach(group, length, length)
        kept[group] = some[first - reach(group, start, start)[0] :]
        lacking[group] = last - first - len(kept[group])
    memory.make_room(lacking)
    store.hold(kept, Use.RUNNING)
    ids = {g: np.concatenate([kept[g], store.create(g, count)]) for g, count in lacking.items()}
    try:
        write(_places(store, ids, length))
    except BaseException:
        store.drop(ids, Use.RUNNING)
        raise

    memory.unseat(record)
    record.tokens.frombytes(tokens[start * record.tokens.itemsize :])
    memory.seat(record, ids, settled=length)
    record.stops = [stop for stop in record.stops if stop > length]
    steps.watch(record)
    if memory.prefixes.anywhere:
        end = last_stop(memory.prefixes, record, length)
        steps.publish(record, end, memory.reached(record.row, end, end), Use.CACHED)


def _places(store: Store, ids: Ids, length: int) -> Places:
    places = Places({}, {})
    for group, some in ids.items():
        units = store.units(group, some)
        if group.paged:
            places.pages[group.name] = np.pad(units, (reach(group, length, length)[0], 0))
        else:
            places.slot[group.name] = int(units[0])
    return places
