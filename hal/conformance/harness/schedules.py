"""Schedules: a fixed tour, and random ones of everything that an engine may legally do."""

import random

from .lanes import run_split
from .rig import Rig
from .sequences import PAD, Row, Sequence

_LONGEST = 110  # tokens, after which a sequence is no longer scheduled
_MOST_SEQUENCES = 12


def tour(rig: Rig) -> tuple[Sequence, Sequence]:
    """A short fixed schedule that takes the long and the short kernels, fresh and with history."""
    a, b, drafts = rig.sequence(), rig.sequence(), min(rig.limits.drafts, 2)
    rig.run(Row(a, 18, drafts), Row(b, 1))
    rig.run(Row(a.withdraw(drafts // 2), 2), PAD, Row(b, 7))
    return a, b


class Schedule:
    """Plays steps on a rig. Exports travel through `other`."""

    def __init__(self, rig: Rig, other: Rig, rng: random.Random) -> None:
        self.rig, self.other, self.rng = rig, other, rng
        self.sequences = [rig.sequence(), rig.sequence()]

    def _chance(self, percent: int) -> bool:
        return self.rng.randrange(100) < percent

    def _has_room(self) -> bool:
        return len(self.sequences) < _MOST_SEQUENCES

    def _keep(self, sequence: Sequence) -> Sequence:
        self.sequences.append(sequence)
        return sequence

    def _back(self, sequence: Sequence) -> int:
        return self.rng.randint(0, sequence.length - sequence.settled)

    def _branch(self, parent: Sequence) -> Sequence:
        """A new sequence to schedule, most often grown from `parent`."""
        kind = self.rng.choice(["fresh", "fork", "clone", "move"]) if parent.length else "fresh"
        if kind == "fork":
            return self.rig.fork(parent, self._back(parent))
        if kind == "clone":
            return self.rig.clone(parent)
        if kind == "move" and parent.settled:
            visitor = self.other.receive(self.rig.export(parent, self._back(parent)), parent)
            return self.rig.receive(self.other.export(visitor), visitor)
        return self.rig.sequence()

    def _row(self, sequence: Sequence) -> Row:
        rng, most = self.rng, self.rig.limits.drafts
        past = sequence.withdraw(self._back(sequence)).length
        new = rng.choice([1, rng.randint(1, 1 + most), 1 + most, rng.randint(2 + most, 40)])
        drafts = rng.choice([0, *range(min(most, past - sequence.settled + new) + 1)])
        snapshots = {}
        if self._chance(25) and self._has_room():
            snapshots[rng.randint(past, past + new)] = self._keep(self.rig.sequence())
        return Row(sequence, new, drafts, snapshots)

    def step(self) -> None:
        rng = self.rng
        waiting = [sequence for sequence in self.sequences if sequence.length < _LONGEST]
        # Older sequences are favoured, so that some histories grow deep.
        chosen = [sequence for sequence in waiting[:2] if self._chance(80)]
        chosen += [sequence for sequence in waiting[2:] if self._chance(40)][-2:]
        if self._chance(50) and self._has_room():
            child = self._keep(self._branch(rng.choice(self.sequences)))
            chosen = [child, *(sequence for sequence in chosen if sequence is not child.source)]
        rows = [*map(self._row, chosen), *[PAD] * rng.choice([0, 0, 1, 3])]
        rng.shuffle(rows)
        if chosen and self._chance(25):
            run_split(self.rig, rng.randint(2, 3), *rows)
        else:
            self.rig.run(*rows, spare=rng.choice([0, 0, 5]), lse=self._chance(50))

    def play(self, steps: int) -> None:
        for _ in range(steps):
            self.step()
        for sequence in self.sequences:
            if sequence.length:
                self.rig.export(sequence)
