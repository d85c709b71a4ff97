"""How a result is compared with the float64 reference."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from hal.bench.workloads import Workload

STATE_BOUND = 5e-3
ATTENTION_BOUND = 1e-2  # probabilities, and MLA's absorbed queries, are rounded to bfloat16 too
PEER_BOUND = 2e-2  # loose: it shows that a peer's time is for the same work


@dataclass(frozen=True)
class Check:
    errors: dict[str, float]  # relative, by what was compared
    bound: float
    finite: bool  # the whole output, not only the sample

    @property
    def faults(self) -> list[str]:
        faults = [] if self.finite else ["the output is not finite"]
        return faults + [
            f"{name} error {error:.1e} is not under {self.bound:.0e}"
            for name, error in self.errors.items()
            if not error < self.bound
        ]


def worst_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The largest |got - want| / |want| in the 2-norm. NaN counts as infinite: max() drops it."""
    errors = [float((got.to(want) - want).norm() / want.norm()) for got, want in pairs]
    return max(math.inf if math.isnan(error) else error for error in errors)


def sampled_rows(w: Workload) -> list[int]:
    """The first, a middle and the last row, and the longest and the shortest."""
    rows = range(len(w.new))
    lengths = [new + past for new, past in zip(w.new, w.past, strict=True)]
    extremes = (pick(rows, key=lengths.__getitem__) for pick in (min, max))
    return sorted({0, len(rows) // 3, rows[-1], *extremes})
