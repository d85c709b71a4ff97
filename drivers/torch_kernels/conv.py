"""y[t] = Σ weight[:, i]·x[t - width + 1 + i], for all rows at once.

Each row's history and new tokens are laid end to end, and the taps slide over the whole line.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Array, Cache, ConvCall, Kernel, Rows, spans, starts, to_device

from .precision import without_autocast


class Plan(NamedTuple):
    sources: Tensor
    slots: Tensor
    fresh: Tensor  # [rows, cells, 1]: cells that stand before the sequence's start
    tokens: Tensor
    line: Tensor  # into the rows' rings, then the new tokens
    outputs: Tensor  # where each token's first tap is on the line
    kept: Tensor  # [rows, cells], indexed as the line is: the rings after the step


class TorchConv(Kernel[hal.CausalConv]):
    name = "torch-conv"
    specs = (hal.CausalConv,)
    roles = ("long", "short")

    def plan(self, rows: Rows) -> Plan:
        cells, history = self.setup.parts["state"].shape[0], self.spec.width - 1
        row, cell = np.arange(len(rows.new)), np.arange(cells)
        first = len(row) * cells + starts(rows.new) - rows.past

        def index(row: Array, position: Array) -> Any:
            cached = position < rows.past[row]
            return np.where(cached, row * cells + position % cells, first[row] + position)

        lengths, last = rows.new + history, (rows.past + rows.new - 1)[:, None]
        arrays = (
            rows.sources,
            rows.slots,
            (cell >= rows.past[:, None])[..., None],
            spans(rows.start, rows.new),
            index(np.repeat(row, lengths), spans(rows.past - history, lengths)),
            spans(starts(lengths), rows.new),
            index(row[:, None], last - (last - cell) % cells),
        )
        return Plan(*(to_device(array, self.device) for array in arrays))

    @without_autocast
    def run(self, plan: Plan, call: ConvCall, cache: Cache, workspace: Tensor) -> None:
        rings = cache["state"][plan.sources].masked_fill_(plan.fresh, 0)
        inputs = torch.cat([rings.flatten(0, 1), call.x[plan.tokens]])
        line, weight = inputs[plan.line].float(), call.weight.float().T.contiguous()
        length = len(line) - self.spec.width + 1
        y = line[:length] * weight[0]
        for tap in range(1, self.spec.width):
            y.addcmul_(line[tap : tap + length], weight[tap])
        y = y[plan.outputs] if call.bias is None else y[plan.outputs] + call.bias
        if self.spec.activation:
            y = torch.nn.functional.silu(y)
        call.out[plan.tokens] = y.to(call.out.dtype)
        cache["state"][plan.slots] = inputs[plan.kept]
