"""y[t] = Σ weight[:, i]·x[t - width + 1 + i]

A program owns some channels of several runs of tokens, and slides along them with the last inputs
in registers. In prefill the runs follow each other in one row; in decode each is a row. Only a
row's first run reads its ring, and the same run writes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

import hal
from hal.plugins import Cache, ConvCall, Rows, Setup

from . import tiles
from .language import (
    NEW,
    PAST,
    SLOT,
    SOURCE,
    START,
    Args,
    entry_of,
    find_row,
    inline,
    load_floats,
    narrow,
    silu,
    steps,
    when,
)
from .program import ROWS, Program, TritonKernel, cdiv, floats_type, padded, view, view_type

WIDEST = 9  # each tap holds a tile of weights and one of inputs in registers


@dataclass(frozen=True)
class Constants:
    channels: int
    width: int
    cells: int
    activation: bool
    short: bool
    blocks: int  # of channels
    block: int
    runs: int
    run: int  # tokens, in prefill; at least width - 1
    unroll: int  # tokens that are loaded before any is used
    warps: int
    stages: int = 1


@inline
def _input(
    x: tl.tensor, stride: tl.tensor, ring: tl.tensor, cell_stride: tl.tensor, index: tl.tensor,
    past: tl.tensor, channel: tl.tensor, mask: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each run's token `index` of this step; a negative one is in the ring, or is zero."""
    cell = (tl.maximum(past + index, 0) % S.cells).to(tl.int64)
    base = tl.where(index >= 0, x + index.to(tl.int64) * stride, ring + cell * cell_stride)
    return tl.load(base + channel, mask & (past + index >= 0), 0.0)


@triton.jit
def conv(
    x: Args, out: Args, weight: Args, bias: Args, state: Args, rows: Args, S: tl.constexpr
) -> None:
    work, run = tl.program_id(0) // S.blocks, tl.arange(0, S.runs)[:, None]
    if S.short:
        entry = entry_of(rows, tl.minimum(work * S.runs + run, rows[2] - 1))
        new = tl.where(work * S.runs + run < rows[2], tl.load(entry + NEW), 0)
        first, count, saves = run * 0, new, new > 0
    else:
        entry, tile = find_row(rows, work, 1, S.runs * S.run)
        new = tl.load(entry + NEW)
        first = (tile * S.runs + run) * S.run
        count, saves = tl.minimum(new - first, S.run), when(tl.load(entry + SLOT) >= 0, first == 0)
    start, past = tl.load(entry + START).to(tl.int64), tl.load(entry + PAST)
    slot, source = tl.load(entry + SLOT).to(tl.int64), tl.load(entry + SOURCE).to(tl.int64)
    channel = tl.program_id(0) % S.blocks * S.block + tl.arange(0, S.block)[None, :]
    exists = channel < S.channels
    inputs, ring = x[0] + start * x[1], state[0] + source * state[1]

    taps, history = (), ()
    for tap in tl.static_range(S.width - 1):
        index = first + (tap + 1 - S.width)
        loaded = _input(inputs, x[1], ring, state[2], index, past, channel, exists & (count > 0), S)
        history += (loaded.to(tl.float32),)
    for tap in tl.static_range(S.width):
        taps += (load_floats(weight, channel.to(tl.int64) * weight[2] + tap * weight[3], exists),)
    offset = load_floats(bias, channel.to(tl.int64) * bias[2], exists)

    for low in steps(0, tl.max(count), S.unroll):
        ahead = ()
        for i in tl.static_range(S.unroll):
            at = inputs + (first + low + i).to(tl.int64) * x[1] + channel
            ahead += (tl.load(at, exists & (low + i < count), 0.0),)
        for i in tl.static_range(S.unroll):
            window = history + (ahead[i].to(tl.float32),)  # noqa: RUF005
            y = offset + window[0] * taps[0]
            for tap in tl.static_range(1, S.width):
                y += window[tap] * taps[tap]
            if S.activation:
                y = silu(y)
            at = out[0] + (start + first + low + i) * out[1] + channel
            tl.store(at, narrow(y, out[0].dtype.element_ty), exists & (low + i < count))
            history = window[1:]

    # A fork copies every cell; a row in its own slot writes only its new tokens.
    saved = tl.where(saves, tl.where(slot == source, tl.minimum(new, S.cells), S.cells), 0)
    tl.debug_barrier()
    for age in steps(0, tl.max(saved)):
        last = first * 0 + new - 1 - age
        mask = exists & (age < saved) & (past + last >= 0)
        kept = _input(inputs, x[1], ring, state[2], last, past, channel, mask, S)
        cell = (tl.maximum(past + last, 0) % S.cells).to(tl.int64)
        tl.store(state[0] + slot * state[1] + cell * state[2] + channel, kept, mask)


class TritonConv(TritonKernel[hal.CausalConv]):
    name = "triton-conv"
    specs = (hal.CausalConv,)
    roles = ("long", "short")

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        if setup.spec.width > WIDEST:
            return f"the width is {setup.spec.width}, and it takes at most {WIDEST}"
        return None

    def bind(self, caches: Sequence[Cache]) -> None:
        spec, dtype, short = self.spec, self.setup.dtype, self.setup.role == "short"
        found = tiles.conv(self.machine, short)
        found = found._replace(block=min(found.block, padded(spec.channels)))
        self._sizes = Constants(
            *(spec.channels, spec.width, self.setup.parts["state"].shape[0]),
            *(spec.activation is not None, short, cdiv(spec.channels, found.block)),
            **found._asdict(),
        )
        flat = view_type(dtype, spec.channels, 1)
        self._conv = Program(
            *(self.device, conv, self._sizes),
            x=flat,
            out=flat,
            weight=floats_type(2),
            bias=floats_type(1),
            state=view_type(dtype, spec.channels, 2, (cache["state"] for cache in caches)),
            rows=ROWS,
        )

    def plan(self, rows: Rows) -> tuple[int, Any]:
        sizes = self._sizes
        if sizes.short:
            return cdiv(rows.count, sizes.runs) * sizes.blocks, rows.table
        return (rows.tokens // (sizes.runs * sizes.run) + rows.count) * sizes.blocks, rows.table

    def run(self, plan: Any, call: ConvCall, cache: Cache, workspace: Tensor) -> None:
        programs, table = plan
        parameters = self.floats(call.weight), self.floats(call.bias)
        self._conv(programs, view(call.x), view(call.out), *parameters, view(cache["state"]), table)
