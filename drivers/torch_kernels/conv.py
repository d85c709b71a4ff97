"""y[t] = Σ weight[:, i]·x[t - width + 1 + i], for all rows at once.

Long rows are laid end to end, each after its history, and the taps slide over the whole line. Short
rows lie side by side, in a shape that a bucket fixes.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Array, Cache, ConvCall, Rows, Setup, spans, starts, to_device

from .precision import without_autocast
from .rows import Group, Groups, StateKernel


class Line(NamedTuple):
    sources: Tensor
    slots: Tensor
    fresh: Tensor  # [rows, cells, 1]: cells that stand before the sequence's start
    tokens: Tensor
    line: Tensor  # into the rows' rings, then the new tokens
    outputs: Tensor  # where each token's first tap is on the line
    kept: Tensor  # [rows, cells], indexed as the line is: the rings after the step


class TorchConv(StateKernel[hal.CausalConv]):
    name = "torch-conv"
    specs = (hal.CausalConv,)

    def __init__(self, setup: Setup[hal.CausalConv]) -> None:
        super().__init__(setup)
        self.host_lengths |= setup.role == "long"

    def plan(self, rows: Rows) -> Line | Groups:
        if self.setup.role == "long":
            return self._plan_line(rows)
        return Groups(rows, size=rows.count, chunk=self.setup.limits.short, fixed=True)

    def _plan_line(self, rows: Rows) -> Line:
        cells, history = self.setup.parts["state"].shape[0], self.spec.width - 1
        row, cell = np.arange(len(rows.new)), np.arange(cells)
        first = len(row) * cells + starts(rows.new) - rows.past

        def index(row: Array, position: Array) -> Any:
            cached = position < rows.past[row]
            return np.where(cached, row * cells + position % cells, first[row] + position)

        lengths, last = rows.new + history, (rows.past + rows.new - 1)[:, None]
        upload = partial(to_device, device=self.device)
        return Line(
            sources=upload(rows.sources),
            slots=upload(rows.slots),
            fresh=upload((cell >= rows.past[:, None])[..., None]),
            tokens=upload(spans(rows.start, rows.new)),
            line=upload(index(np.repeat(row, lengths), spans(rows.past - history, lengths))),
            outputs=upload(spans(starts(lengths), rows.new)),
            kept=upload(index(row[:, None], last - (last - cell) % cells)),
        )

    @without_autocast
    def run(self, plan: Line | Groups, call: ConvCall, cache: Cache, workspace: Tensor) -> None:
        if isinstance(plan, Line):
            self._run_line(plan, call, cache)
        else:
            for group in plan.of(call):
                self._run_group(group, call, cache)

    def _run_line(self, plan: Line, call: ConvCall, cache: Cache) -> None:
        rings = cache["state"][plan.sources].masked_fill_(plan.fresh, 0)
        inputs = torch.cat([rings.flatten(0, 1), call.x[plan.tokens]])
        y = self._slide(inputs[plan.line], call)[plan.outputs]
        call.out[plan.tokens] = self._activate(y, call).to(call.out.dtype)
        cache["state"][plan.slots] = inputs[plan.kept]

    def _run_group(self, group: Group, call: ConvCall, cache: Cache) -> None:
        [chunk], rings = group.chunks, cache["state"][group.sources]
        rows, cells = (torch.arange(size, device=self.device) for size in rings.shape[:2])
        rings.masked_fill_((cells >= group.past[:, None])[..., None], 0)  # before the start
        before = group.past[:, None] - self.spec.width + 1 + cells[: self.spec.width - 1]
        history = torch.where(before[..., None] < 0, 0, rings[rows[:, None], before % len(cells)])
        x = call.x[chunk.tokens]
        chunk.store(call.out, self._activate(self._slide(torch.cat([history, x], 1), call), call))
        group.store(cache["state"], group.ring_after(rings, x))

    def _slide(self, line: Tensor, call: ConvCall) -> Tensor:
        """[..., width - 1 + n, C] -> [..., n, C]"""
        line, weight = line.float(), call.weight.float().T.contiguous()
        length = line.shape[-2] - self.spec.width + 1
        y = line[..., :length, :] * weight[0]
        for tap in range(1, self.spec.width):
            y.addcmul_(line[..., tap : tap + length, :], weight[tap])
        return y

    def _activate(self, y: Tensor, call: ConvCall) -> Tensor:
        y = y if call.bias is None else y + call.bias
        return torch.nn.functional.silu(y) if self.spec.activation else y
