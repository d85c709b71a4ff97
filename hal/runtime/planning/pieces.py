"""Cutting a state layer's rows into pieces that kernels know.

A long piece ends in a checkpoint. A row's long pieces go from its source through each snapshot's
slot, and its own on the way, so they run in waves, each of which starts from the wave before. Last
comes a short piece, which holds the drafts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hal.batch import Live
from hal.runtime.planning.admission import Slots
from hal.utils.fields import Array


class Pieces(NamedTuple):
    rows: Array  # among the live ones
    offsets: Array  # from the row's first new token
    new: Array
    slots: Array  # these two are indices into `slot_numbers`
    sources: Array

    @staticmethod
    def none() -> "Pieces":
        return Pieces(*np.zeros((len(Pieces._fields), 0), np.int64))


def slot_numbers(slots: Slots) -> tuple[Array, Array | None]:
    """The rows' own slots, their sources and the snapshots' slots, end to end. And if the device
    has some of them, the places of all."""
    fields = slots.own, slots.sources, slots.snapshots[:, 2]
    numbers = np.concatenate(fields)
    if slots.own_places is None and slots.source_places is None:
        return numbers, None
    given = zip(fields, (slots.own_places, slots.source_places, None))
    return numbers, np.concatenate([np.zeros_like(f) if at is None else at for f, at in given])


def cut_rows(live: Live, slots: Slots, short: int) -> tuple[list[Pieces], Pieces]:
    """The waves of long pieces, each longest first, and the short pieces."""
    count = len(live.new)
    long = live.new > short
    body = np.where(long, live.new - live.drafts, 0)  # tokens before the short piece
    plain = long.copy()
    plain[slots.snapshots[:, 0]] = False
    (rows,) = plain.nonzero()
    first = np.array([rows, np.zeros_like(rows), body[rows], rows, count + rows]).T
    waves = [[first]] if len(rows) else []
    for row in np.unique(slots.snapshots[:, 0]).tolist():
        for wave, piece in enumerate(_through_snapshots(row, int(body[row]), live, slots)):
            if wave == len(waves):
                waves.append([])
            waves[wave].append(np.array([piece]))
    (rest,) = (live.new > body).nonzero()
    short_pieces = Pieces(
        rows=rest,
        offsets=body[rest],
        new=(live.new - body)[rest],
        slots=rest,
        sources=np.where(long[rest], rest, count + rest),
    )
    return [_longest_first(np.concatenate(wave)) for wave in waves], short_pieces


def _longest_first(table: Array) -> Pieces:
    order = np.argsort(-Pieces(*table.T).new, kind="stable")
    return Pieces(*table[order].T)


def _through_snapshots(row: int, body: int, live: Live, slots: Slots) -> Iterator[tuple[int, ...]]:
    """A row's long pieces. Tokens between the body and a later snapshot also run in the short."""
    count, past = len(live.new), int(live.past[row])
    stops = [(body, row)] if body else []
    for at in np.flatnonzero(slots.snapshots[:, 0] == row).tolist():
        stops.append((int(slots.snapshots[at, 1]) - past, 2 * count + at))
    offset, source = 0, count + row
    for end, slot in sorted(stops):
        yield row, offset, end - offset, slot, source
        offset, source = end, slot
