"""y[t] = Σ weight[:, i]·x[t - width + 1 + i], one row at a time.

A slot is a ring of the latest inputs, in which position p has cell p & (cells - 1). It is longer
than the taps by at least the drafts, so a rollback finds its history still there.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, ConvCall, Kernel, Rows, Scratch, Setup

MOST_TAPS = 4


class Row(NamedTuple):
    start: int  # of its tokens, in the call's tensors
    new: int
    past: int
    source: int  # the slot to read,
    slot: int  # and the one to write


class ExampleConv(Kernel[hal.CausalConv]):
    name = "example-conv"
    specs = (hal.CausalConv,)
    roles = ("long", "short")

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        if setup.spec.width > MOST_TAPS:
            return f"it has at most {MOST_TAPS} taps, not {setup.spec.width}"
        return None

    def __init__(self, setup: Setup[hal.CausalConv]) -> None:
        super().__init__(setup)
        self.cells = setup.parts["state"].shape[0]
        shape = self.cells + setup.limits.tokens, self.spec.channels
        self.scratch = Scratch(line=(shape, torch.float32))
        self.workspace = self.scratch.bytes

    def plan(self, rows: Rows) -> list[Row]:
        columns = rows.start, rows.new, rows.past, rows.sources, rows.slots
        return [Row(*map(int, values)) for values in zip(*columns)]

    def run(self, plan: list[Row], call: ConvCall, cache: Cache, workspace: Tensor) -> None:
        rings, cells, width = cache["state"], self.cells, self.spec.width
        for row in plan:
            tokens = slice(row.start, row.start + row.new)
            positions = torch.arange(row.past - cells, row.past)
            # The ring, oldest first, and then the new tokens.
            line = self.scratch.views(workspace)["line"][: cells + row.new]
            line[:cells] = rings[row.source, positions & (cells - 1)]
            line[:cells][positions < 0] = 0  # selected away, since 0 times a stale NaN is NaN
            line[cells:] = call.x[tokens]
            if row.new:  # a row of none only copies its source, for a snapshot
                windows = line[cells - width + 1 :].unfold(0, width, 1)  # [new, channels, width]
                y = (windows * call.weight.float()).sum(-1)
                if call.bias is not None:
                    y += call.bias
                call.out[tokens] = torch.nn.functional.silu(y) if self.spec.activation else y
            rings[row.slot, (positions + row.new) & (cells - 1)] = line[-cells:].to(rings.dtype)
