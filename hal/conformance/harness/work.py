"""A prepared step, and the check of its outputs against one pass over each row's history."""

import itertools
from dataclasses import dataclass

import hal

from .compare import assert_close, assert_lse_close
from .memory import MemoryImage


@dataclass
class Work:
    """One prepared step: what to run, and what to hold the result to."""

    rows: tuple
    batch: hal.Batch
    inputs: dict  # layer -> argument -> packed tokens, on the device
    histories: list  # per row, every input of its sequence up to the end of this step
    image: MemoryImage
    owned: dict  # layer -> the pages or slots that may change

    @property
    def spans(self):
        ends = list(itertools.accumulate((row.new for row in self.rows), initial=0))
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    @property
    def tokens(self):
        return sum(row.new for row in self.rows)

    def check(self, name, layer, parameters, out, lse):
        assert len(out) == len(next(iter(self.inputs[name].values()))), f"{name}: wrong length"
        assert (out[self.tokens :] == 0).all(), f"{name}: padded outputs are not zero"
        if lse is not None:
            assert lse[self.tokens :].isneginf().all(), f"{name}: padded LSEs are not -inf"
        precision = layer.precision(out.dtype)
        for index, (row, span) in enumerate(zip(self.rows, self.spans)):
            if row.new:
                what = f"{name}, row {index} of {self.batch}"
                want, want_lse = layer.expected(self.histories[index][name], parameters, row.new)
                assert_close(out[span], want[-row.new :], precision, what, peers=want)
                if lse is not None:
                    assert_lse_close(lse[span], want_lse, precision, f"LSE of {what}")

    def by_row(self, outputs):
        """Each row's {layer: (output, LSE)}."""
        return [
            {
                name: (out[span], None if lse is None else lse[span])
                for name, (out, lse) in outputs.items()
                if row.new
            }
            for row, span in zip(self.rows, self.spans)
        ]
