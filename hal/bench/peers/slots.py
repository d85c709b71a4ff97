"""A peer's states in shuffled slots, and the check of what its kernel makes of them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from hal.bench.check import PEER_BOUND, Check, sampled_rows, worst_error
from hal.bench.mixers import Mixer
from hal.bench.timer import Trial
from hal.bench.workloads import Workload

ACCEPTED = 2  # tokens of the step before, for the verify kernels that keep a slot for each token


@dataclass(frozen=True)
class Contender:
    """A peer's kernel, ready to be timed and then checked."""

    trial: Trial
    check: Callable[[], Check] | None = None
    window: int | None = None  # steps from one fold to the next, if it keeps a ring of its own


class Slots:
    """`pool` is what the peer reads and writes, and `slots` has `per_row` entries for each row."""

    def __init__(
        self, w: Workload, mixer: Mixer, *, transposed: bool = False, per_row: int = 1
    ) -> None:
        self.workload, self.mixer, self._transposed = w, mixer, transposed
        self.slots = mixer.draw.shuffled(len(w.new) * per_row)
        self._first = mixer.states(len(self.slots) + 1)
        self.pool = self._flipped(self._first).clone(memory_format=torch.contiguous_format)
        self._sources = self.slots.view(-1, per_row)[:, min(ACCEPTED, per_row) - 1].tolist()
        self._record: dict[int, list[list[Tensor]]] = {row: [] for row in sampled_rows(w)}

    def _flipped(self, states: Tensor) -> Tensor:
        return states.mT if self._transposed else states

    def repeating(
        self, call: Callable[[], Tensor | list[Tensor]], then: Callable[[], object] | None = None
    ) -> Contender:
        """The same step again and again. `call` gives the output, whole or row by row, and `then`
        stores the states if `call` does not."""
        inputs = self.mixer.tokens[0]
        given = inputs.clone()  # some kernels write their output over it

        def check() -> Check:
            self.pool.copy_(self._flipped(self._first))
            inputs.copy_(given)
            out = call()
            out = (torch.cat(out) if isinstance(out, list) else out.clone()).reshape(given.shape)
            if then:
                then()
            inputs.copy_(given)
            self.keep(out, self.workload.new)
            return self.check(out, states=self.workload.phase != "verify")

        return Contender(Trial(call), check)

    def keep(self, out: Tensor, counts: tuple[int, ...] | list[int]) -> None:
        """Record this many tokens of each sampled row."""
        starts = list(accumulate(self.workload.new, initial=0))
        for row, record in self._record.items():
            span = slice(starts[row], starts[row] + counts[row])
            sample = out[span].index_select(1, self.mixer.heads)
            record.append([*self.mixer.sample_tokens(span), sample])

    def check(self, out: Tensor, *, states: bool) -> Check:
        """All that was recorded, and with `states` what the slots hold after it."""
        mixer, outputs, finals = self.mixer, [], []
        for row, record in self._record.items():
            *tokens, got = (torch.cat(pieces) for pieces in zip(*record, strict=True))
            slot = self._sources[row]
            want, state = mixer.reference(tokens, mixer.sample_state(self._first[slot]))
            outputs.append((got, want))
            finals.append((mixer.sample_state(self._flipped(self.pool[slot])), state))
        errors = {"output": worst_error(outputs)}
        if states:
            errors["state"] = worst_error(finals)
        return Check(errors, PEER_BOUND, bool(out.isfinite().all()))
