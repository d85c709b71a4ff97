"""Launching the convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import hal
from hal import plugins
from hal.plugins import SPAN, Cache, ConvCall, Rows, Setup

from ..common.program import (
    CHECKS,
    ROWS,
    VECTOR,
    Signature,
    TritonKernel,
    by_cache,
    cdiv,
    checks_of,
    floats_type,
    padded,
    pointer,
    view,
    view_type,
)
from . import tiles
from .kernel import (
    Channels,
    Constants,
    Ring,
    Spans,
    Weight,
    conv_decode,
    conv_prefill,
    prepare_conv,
)

WIDEST = 10  # each tap holds a tile of weights and one of inputs in registers


class TritonConv(TritonKernel[hal.CausalConv]):
    name = "triton-conv"
    specs = (hal.CausalConv,)
    roles = ("long", "short")
    checks_spans = True

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        if setup.spec.width > WIDEST:
            return f"the width is {setup.spec.width}, and it takes at most {WIDEST}"
        return None

    def __init__(self, setup: Setup[hal.CausalConv]) -> None:
        super().__init__(setup)
        self._short = short = setup.role == "short"
        spec = self.spec
        found = tiles.conv(short)
        block = max(found.block, plugins.CHANNEL_TILE)  # or two programs would share a span's cell
        found = found._replace(block=min(block, padded(spec.channels)))
        self._sizes = sizes = Constants(
            channels=spec.channels,
            width=spec.width,
            cells=setup.parts["state"].shape[0],
            activation=spec.activation is not None,
            nvidia=self.machine.nvidia,
            blocks=cdiv(spec.channels, found.block),
            **found._asdict(),
        )
        self.workspace = 0 if short else 4 * (spec.width + 1) * sizes.blocks * sizes.block

    def bind(self, caches: Sequence[Cache]) -> None:
        dtype, channels = self.setup.dtype, self.spec.channels
        types: dict[str, Signature] = {
            "x": Channels(*view_type(dtype, channels, 1)),
            "out": Channels(*view_type(dtype, channels, 1)),
            "weight": Weight(*floats_type(2)),
            "bias": VECTOR,
            "table": pointer(torch.float32),
            "state": Ring(*view_type(dtype, channels, 2, (cache["state"] for cache in caches))),
            "spans": Spans(*view_type(torch.int32, 1, 1)),
            "rows": ROWS,
            "checks": CHECKS,
        }
        unused = self.nothing.int()[None]
        self._parts = by_cache(caches, lambda x: (view(x["state"]), view(x.get(SPAN, unused))))
        self._conv = self.compile(
            conv_decode if self._short else conv_prefill, self._sizes, **types
        )
        if not self._short:
            self._prepare = self.compile(prepare_conv, self._sizes, **types)

    def plan(self, rows: Rows) -> tuple[int, Any, int]:
        sizes = self._sizes
        if self._short:
            work = cdiv(rows.count, sizes.runs)
        else:
            work = rows.tokens // (sizes.runs * sizes.run) + rows.count
        return work * sizes.blocks, rows.table, int(rows.linked)

    def run(self, plan: Any, call: ConvCall, cache: Cache, workspace: Tensor) -> None:
        (programs, rows, linked), (state, spans) = plan, self._parts[id(cache)]
        checks = checks_of(call.fault, cache, linked)
        weight, bias = self.floats(call.weight), self.floats(call.bias)
        x, out = view(call.x), view(call.out)
        if self._short:
            self._conv(programs, x, out, weight, bias, state, spans, rows, checks)
            return
        table = workspace.view(torch.float32)
        self._prepare(self._sizes.blocks + 1, weight, bias, table, spans, rows, checks)
        self._conv(programs, x, out, table, state, spans, rows, checks)
