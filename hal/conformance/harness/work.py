"""A prepared step, and the check of its outputs against one pass over each row's history."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import hal

from .compare import assert_close, assert_lse_close
from .layers import Arguments, Layer, Result, Tokens
from .memory import MemoryImage
from .sequences import Row


@dataclass
class Work:
    """One prepared step: what to run, and what to hold the result to."""

    rows: tuple[Row, ...]
    batch: hal.Batch
    inputs: dict[str, Tokens]  # layer -> argument -> packed tokens, on the device
    histories: list[dict[str, Tokens]]  # per row, every input up to the end of this step
    image: MemoryImage
    owned: dict[str, list[int]]  # layer -> the pages or slots that may change

    @property
    def spans(self) -> list[slice]:
        ends = list(itertools.accumulate((row.new for row in self.rows), initial=0))
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    @property
    def tokens(self) -> int:
        return sum(row.new for row in self.rows)

    def check(
        self, name: str, layer: Layer, parameters: Arguments, out: Tensor, lse: Tensor | None
    ) -> None:
        assert len(out) == len(next(iter(self.inputs[name].values()))), f"{name}: wrong length"
        assert (out[self.tokens :] == 0).all(), f"{name}: padded outputs are not zero"
        if lse is not None:
            assert lse[self.tokens :].isneginf().all(), f"{name}: padded LSEs are not -inf"
        precision = layer.precision(out.dtype)
        for index, (row, span) in enumerate(zip(self.rows, self.spans)):
            if row.new:
                past = len(next(iter(self.histories[index][name].values()))) - row.new
                what = f"{name}, row {index} (past {past}, new {row.new})"
                want, want_lse = layer.expected(self.histories[index][name], parameters, row.new)
                assert_close(out[span], want[-row.new :], precision, what, peers=want)
                if lse is not None:
                    assert_lse_close(lse[span], want_lse, precision, f"LSE of {what}")

    def by_row(self, outputs: Mapping[str, Result]) -> list[dict[str, Any]]:
        """Each row's {layer: (output, LSE)}."""
        return [
            {
                name: (out[span], None if lse is None else lse[span])
                for name, (out, lse) in outputs.items()
                if row.new
            }
            for row, span in zip(self.rows, self.spans)
        ]
