"""Launching the delta rule's prefill."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, DeltaCall, Rows, Scratch, Setup

from ..common.program import STRIDE, checks_of, pointer, view
from ..common.ring import layout_of
from . import prefill_kernel as delta_prefill_kernel
from . import prefill_tiles as tiles
from .host import TritonDelta
from .prefill_kernel import delta_prefill, delta_prepare


class TritonDeltaPrefill(TritonDelta):
    name = "triton-delta-prefill"
    roles = ("long",)

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        limits, found = setup.limits, tiles.delta_prefill(self.machine, self.spec, setup.dtype)
        self._sizes = sizes = self.constants(
            delta_prefill_kernel.Constants, levels=found.chunk.bit_length() - 1, **found._asdict()
        )
        self._operands = torch.float32 if sizes.wide else torch.bfloat16
        tokens = self.heads, limits.tokens
        pieces = limits.tokens // sizes.chunk + limits.rows, self.heads
        decayed = (*tokens, sizes.key_block * sizes.per_channel), self._operands
        self._scratch = Scratch(
            mixes=((*tokens, sizes.chunk), self._operands),
            writes=((*tokens, sizes.key_block), self._operands),
            queries=decayed,
            keys=decayed,
            scales=((*pieces, 2 * sizes.chunk * (not sizes.per_channel)), torch.float32),
            carries=((*pieces, sizes.key_block if sizes.per_channel else 1), torch.float32),
        )
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        scratch = (pointer(self._operands),) * 4 + (pointer(torch.float32),) * 2 + (STRIDE,)
        types = self.types(caches) | {"scratch": scratch}
        found = tiles.delta_prepare(self.spec, self.setup.dtype)
        own = replace(self._sizes, **found._asdict(), stages=1, descriptors=False)
        self._prepare, self._scan = self.compile(delta_prepare, own, **types), {}
        for layout in set(map(layout_of, caches)):
            own = replace(self._sizes, **layout._asdict())
            self._scan[layout] = self.compile(delta_prefill, own, **types)

    def plan(self, rows: Rows) -> tuple[int, int, Any, int]:
        chunks = rows.tokens // self._sizes.chunk + rows.count
        programs = rows.count * self.heads * self._sizes.slices
        return chunks * self.heads, programs, rows.table, int(rows.linked)

    def run(self, plan: Any, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        (chunks, programs, table, linked), (layout, parts) = plan, self.bound[id(cache)]
        checks = checks_of(call.fault, cache, linked)
        q, k, v, out = map(view, (call.q, call.k, call.v, call.out))
        scratch = *self._scratch.views(workspace).values(), self.setup.limits.tokens
        self._prepare(chunks, q, k, *self.gates(call), scratch, table)
        self._scan[layout](programs, q, k, v, out, parts, scratch, table, checks)
