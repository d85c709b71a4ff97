"""A rig's steps as plain data, which can be played again, and made smaller."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .layers import Layer
from .rig import Rig
from .sequences import PAD, Row, Sequence

# The options of a rig that are plain data. One that fails only with others is not played again.
_KEPT = ("limits", "page_size", "num_pages", "num_slots", "context_chunk", "home", "kernels")


@dataclass(frozen=True)
class Move:
    """A row. Counts that the steps before it no longer allow are cut down when it is played."""

    sequence: int
    new: int
    back: int = 0  # tokens withdrawn first
    drafts: int = 0
    source: int | None = None
    snapshots: tuple[int, ...] = ()  # after this many of the new tokens


Moves = tuple[Move, ...]


@dataclass(frozen=True)
class Scenario:
    layers: Mapping[str, Layer]
    options: Mapping[str, Any]
    steps: tuple[Moves, ...] = ()
    spare: int = 0  # tokens of padding after each step's inputs
    export: bool = True  # whether to check what the caches hold at the end

    def play(self, rig: Rig) -> None:
        sequences: dict[int | None, Sequence] = {}
        saved: list[Sequence] = []
        for moves in self.steps:
            rows = [_row(rig, sequences, move) if move.new else PAD for move in moves]
            rig.run(*rows, spare=self.spare)
            saved += [target for row in rows for target in row.snapshots.values()]
        for sequence in [*sequences.values(), *saved] if self.export else ():
            if sequence.length:
                rig.export(sequence)

    def smaller(self) -> Iterator["Scenario"]:
        """Scenarios with something less, the boldest first."""
        if self.export:
            yield replace(self, export=False)
        for name in self.layers if len(self.layers) > 1 else ():
            yield replace(self, layers={name: self.layers[name]})
        for steps in _fewer(self.steps):
            if (kept := tuple(filter(None, steps))) and kept != self.steps:
                yield replace(self, steps=kept)
        for spare in sorted({0, 1} if self.spare > 1 else range(self.spare)):
            yield replace(self, spare=spare)


def _row(rig: Rig, sequences: dict[int | None, Sequence], move: Move) -> Row:
    own, parent = sequences.get(move.sequence), sequences.get(move.source)
    if own:
        own.withdraw(min(move.back, own.length - own.settled))
    elif parent:
        own = rig.fork(parent, min(move.back, parent.length - parent.settled))
    own = sequences[move.sequence] = own or rig.sequence()
    snapshots = {own.length + at: rig.sequence() for at in move.snapshots if at <= move.new}
    return Row(own, move.new, min(move.drafts, own.length - own.settled + move.new), snapshots)


def _fewer(steps: tuple[Moves, ...]) -> Iterator[tuple[Moves, ...]]:
    yield steps[-1:]
    for number in dict.fromkeys(move.sequence for moves in steps[::-1] for move in moves):
        yield tuple(tuple(move for move in moves if move.sequence == number) for moves in steps)
    yield steps[len(steps) // 2 :]
    for index in range(len(steps)):
        yield (*steps[:index], *steps[index + 1 :])
    for index, moves in enumerate(steps):
        for at, move in enumerate(moves):
            for others in [(), *((less,) for less in _less(move))]:
                changed = (*moves[:at], *others, *moves[at + 1 :])
                yield (*steps[:index], changed, *steps[index + 1 :])


def _less(move: Move) -> Iterator[Move]:
    for new in sorted({1, move.new // 2, move.new * 3 // 4, move.new - 1}):
        if 0 < new < move.new:
            yield replace(move, new=new, snapshots=tuple(min(at, new) for at in move.snapshots))
    yield from (replace(move, drafts=drafts) for drafts in range(move.drafts))
    yield from (replace(move, back=back) for back in range(move.back))
    if move.snapshots:
        yield replace(move, snapshots=move.snapshots[1:])


class Journal:
    """Turns a rig's steps into scenarios, one by one."""

    def __init__(self, layers: Mapping[str, Layer], options: Mapping[str, Any]) -> None:
        kept = {k: v for k, v in options.items() if k in _KEPT and not isinstance(v, dict)}
        self._scenario = Scenario(layers, kept)
        self._numbers: dict[Sequence, int] = {}
        self._lengths: dict[Sequence, int] = {}

    def add(self, rows: tuple[Row, ...], spare: int) -> Scenario:
        """What a step adds. Its sequences do not hold its tokens yet."""
        gaps: list[Moves] = []
        moves = []
        for row in rows:
            own, past = row.sequence, row.sequence.length
            number = self._numbers.setdefault(own, len(self._numbers))
            origin = own.source if own.source in self._lengths and past else own
            assert origin is not None
            back = self._lengths.get(origin, 0) - past
            if back < 0:  # it was imported or copied, and a prefill stands in for that
                gaps.append((Move(number, -back),))
            source = None if origin is own else self._numbers[origin]
            saved = tuple(position - past for position in row.snapshots)
            moves.append(Move(number, row.new, max(back, 0), row.drafts, source, saved))
            self._lengths[own] = past + row.new
        return replace(self._scenario, steps=(*gaps, tuple(moves)), spare=spare)
