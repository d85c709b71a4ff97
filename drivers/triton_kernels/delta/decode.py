"""Launching the delta rule's decode and verify."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

import hal
from hal.plugins import Cache, DeltaCall, Rows, Scratch, Setup

from ..common.program import Program, checks_of, padded, pointer, view
from ..common.ring import Layout, layout_of
from . import decode_tiles as tiles
from .decode_kernel import delta_decode
from .host import TritonDelta
from .verify_kernel import delta_probe, delta_verify
from .window import Constants


class TritonDeltaDecode(TritonDelta):
    name = "triton-delta-decode"
    roles = ("short",)

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        limits = setup.limits
        self._probes = self.spec.per_channel and limits.short > 1
        tokens = min(limits.tokens, limits.rows * limits.short) * self._probes
        probes = tokens, self.heads, 2, padded(self.keys) + self.ring
        self._scratch = Scratch(probes=(probes, self.real))
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        machine, dtype, short = self.machine, self.setup.dtype, self.setup.limits.short
        types = self.types(caches) | {"scratch": pointer(self.real)}
        columns = padded(2 * short, 8 if machine.nvidia else 16)  # the matrix unit's least

        def compiled(kernel: Any, found: tiles.RingTiles, layout: Layout) -> tuple[Program, int]:
            """With the number of its programs for a head."""
            sizes = self.constants(Constants, short=short, columns=columns, **found._asdict())
            return self.compile(kernel, replace(sizes, **layout._asdict()), **types), sizes.slices

        self._decode, self._verify, self._probe = {}, {}, {}
        for layout in set(map(layout_of, caches)):
            read = self.bytes_read(layout)
            found = tiles.delta_decode(machine, self.spec, dtype, self.ring, read)
            self._decode[layout] = compiled(delta_decode, found, layout)
            if short > 1:
                found = tiles.delta_verify(machine, dtype, self.ring, read)
                self._verify[layout] = compiled(delta_verify, found, layout)
            if self._probes:
                self._probe[layout], _ = compiled(delta_probe, tiles.delta_probe(self.ring), layout)

    def plan(self, rows: Rows) -> tuple[bool, int, Any, int]:
        return rows.max_new == 1, rows.count * self.heads, rows.table, int(rows.linked)

    def run(self, plan: Any, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        (single, heads, table, linked), (layout, parts) = plan, self.bound[id(cache)]
        checks = checks_of(call.fault, cache, linked)
        q, k, (g, beta) = view(call.q), view(call.k), self.gates(call)
        args = q, k, view(call.v), view(call.out), g, beta, parts
        if single:
            decode, slices = self._decode[layout]
            decode(heads * slices, *args, table, checks)
            return
        scratch = self.nothing
        if self._probes:
            scratch = self._scratch.views(workspace)["probes"]
            self._probe[layout](heads, q, k, g, parts, scratch, table)
        verify, slices = self._verify[layout]
        verify(heads * slices, *args, scratch, table, checks)
