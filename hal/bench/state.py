"""hal on a state workload: sequences that really advance, and a record of them for the check."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

import hal
from hal.bench.check import STATE_BOUND, Check, sampled_rows, worst_error
from hal.bench.mixers import LAYER, Mixer
from hal.bench.timer import Trial, uses_graphs
from hal.bench.workloads import Workload
from hal.cache.envelope import sealed

GROWTH = 1 << 16  # tokens that a sequence may gain while it is timed


@dataclass(frozen=True)
class Stretch:
    """What one sampled row was given and produced, on the sampled heads."""

    tokens: list[Tensor]
    out: Tensor
    state: Tensor  # at its end


def limits_for(w: Workload) -> hal.Limits:
    drafts = w.new[0] - 1 if w.phase == "verify" else 0
    context = max(w.past) + max(w.new) + GROWTH
    return hal.Limits(rows=len(w.new), tokens=sum(w.new), context=context, drafts=drafts)


def ring_cells(w: Workload, mixer: Mixer, driver: hal.Driver) -> int:
    """How many steps it takes a row to visit every ring position; 1 where nothing is folded."""
    if w.phase == "prefill":
        return 1
    parts = driver.layout(mixer.spec, limits_for(w), torch.bfloat16, None)
    return parts["ring_values"].shape[1] if "ring_values" in parts else 1


class Sequences:
    """A workload's rows in shuffled slots, each starting from a random state."""

    def __init__(
        self, w: Workload, mixer: Mixer, driver: hal.Driver, kernels: Sequence[str] | None = None
    ) -> None:
        rows, limits = len(w.new), limits_for(w)
        self.workload, self.mixer, self.drafts = w, mixer, limits.drafts
        self.runtime = driver.open(
            {LAYER: mixer.spec}, limits, dtype=torch.bfloat16, num_slots=rows + 1, kernels=kernels
        )
        self.bucket = hal.Bucket(rows, sum(w.new), max(w.new))
        if uses_graphs(driver.device) and not self.runtime.can_capture(self.bucket):
            raise hal.HalError(f"the timer replays graphs, and {self.bucket} cannot be captured")
        self.cells = ring_cells(w, mixer, driver)
        self.slots: list[int] = mixer.draw.shuffled(rows).tolist()
        self.past = list(w.past)
        self.out = torch.empty_like(mixer.tokens[0])
        self.finite = torch.ones((), dtype=torch.bool, device=driver.device)
        self._rng = random.Random(0)
        self._record: dict[int, list[list[Tensor]]] = {row: [] for row in sampled_rows(w)}

        states = mixer.states(rows)
        self.first_states = [mixer.sample_state(states[row]) for row in self._record]
        blank = self.runtime.export_sequence(0, slot=0)
        for slot, past, state in zip(self.slots, self.past, states, strict=True):
            entries = {"length": torch.full_like(blank["length"], past), f"{LAYER}/state": state}
            self.runtime.import_sequence(sealed(blank | entries), slot=slot)

    def plan(self, new: Sequence[int], drafts: int = 0) -> None:
        self._new = list(new)
        batch = hal.Batch(list(self.past), self._new, slots=self.slots, drafts=[drafts] * len(new))
        self._step = self.runtime.plan(batch, bucket=self.bucket)
        self.out.fill_(torch.nan)  # so that an earlier result cannot stand in for a missing one

    def call(self) -> None:
        self.mixer.call(self._step, self.out)

    def accept(self, counts: Sequence[int]) -> None:
        """Keep this many of each row's new tokens. The next `past` withdraws the others."""
        starts = list(accumulate(self._new, initial=0))
        self.finite &= self.out[: starts[-1]].isfinite().all()
        for row, record in self._record.items():
            span = slice(starts[row], starts[row] + counts[row])
            out = self.out[span].index_select(1, self.mixer.heads)
            record.append([*self.mixer.sample_tokens(span), out])
        self.past = [past + count for past, count in zip(self.past, counts, strict=True)]

    def advance(self, new: Sequence[int]) -> None:
        self.mixer.redraw()
        self.plan(new)
        self.call()
        self.accept(new)

    def start_decoding(self) -> None:
        """Go on with a token a row, without redrawing and inspecting a prefill's worth of them."""
        rows = len(self.slots)
        self.workload = replace(self.workload, new=(1,) * rows)
        self.bucket = hal.Bucket(rows, rows, 1)
        self.mixer.tokens = [tensor[:rows] for tensor in self.mixer.tokens]
        self.out = self.out[:rows]

    def stagger(self) -> None:
        """An import leaves every ring empty. Spread the rows evenly over its positions."""
        rows = len(self.slots)
        leads = [row * self.cells // min(rows, self.cells) % self.cells for row in range(rows)]
        for step in range(max(leads)):
            self.advance([int(lead > step) for lead in leads])

    def repeating(self) -> Trial:
        """The workload's step again and again, each time from the present state."""
        parts = self.runtime.caches[LAYER]
        saved = {name: part.clone() for name, part in parts.items()}
        past = list(self.past)
        records = {row: list(record) for row, record in self._record.items()}

        def restore() -> None:
            for name, part in parts.items():
                part.copy_(saved[name])
            self.past = list(past)
            self._record = {row: list(record) for row, record in records.items()}
            self.plan(self.workload.new, self.drafts)

        return Trial(self.call, restore, lambda: self.accept(self.workload.new))

    def advancing(self) -> Trial:
        """Consecutive steps on fresh tokens, with a random number of drafts accepted."""
        new = self.workload.new

        def next_step() -> None:
            self.mixer.redraw()
            self.plan(new, self.drafts)

        def accept() -> None:
            self.accept([count - self._rng.randint(0, self.drafts) for count in new])

        return Trial(self.call, next_step, accept)

    def trial(self) -> Trial:
        if self.workload.phase == "prefill":
            return self.repeating()  # advancing would multiply the reference's work
        self.stagger()
        return self.advancing()

    def stretches(self) -> list[Stretch]:
        """Hand over what the sampled rows have done since the last time."""
        found = []
        for row, record in self._record.items():
            *tokens, out = (torch.cat(pieces) for pieces in zip(*record, strict=True))
            data = self.runtime.export_sequence(self.past[row], slot=self.slots[row])
            found.append(Stretch(tokens, out, self.mixer.sample_state(data[f"{LAYER}/state"])))
            record.clear()
        return found

    def check(self) -> Check:
        found = self.stretches()
        expected = [
            self.mixer.reference(stretch.tokens, state)
            for stretch, state in zip(found, self.first_states, strict=True)
        ]
        return self.compare(found, expected)

    def compare(self, found: list[Stretch], expected: list[tuple[Tensor, Tensor]]) -> Check:
        pairs = list(zip(found, expected, strict=True))
        errors = {
            "output": worst_error((got.out, out) for got, (out, _) in pairs),
            "state": worst_error((got.state, state) for got, (_, state) in pairs),
        }
        return Check(errors, STATE_BOUND, bool(self.finite))
