"""Launching the delta rule's decode and verify."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, DeltaCall, Rows, Scratch, Setup

from ..common.program import checks_of, pointer, view
from ..common.ring import layout_of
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
        found = {True: tiles.delta_decode(self.machine, self.spec, setup.dtype, self.ring)}
        if limits.short > 1:
            found[False] = tiles.delta_verify(self.machine, setup.dtype, self.ring)
        self._sizes = {
            single: self.constants(Constants, short=limits.short, **each._asdict())
            for single, each in found.items()
        }
        self._probes = self.spec.per_channel and limits.short > 1
        tokens = min(limits.tokens, limits.rows * limits.short) * self._probes
        probes = tokens, self.heads, 2, self._sizes[True].key_block + self.ring
        self._scratch = Scratch(probes=(probes, torch.float32))
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        types = self.types(caches) | {"scratch": pointer(torch.float32)}
        self._probe, self._programs = {}, {}
        for layout in set(map(layout_of, caches)):
            for single, sizes in self._sizes.items():
                kernel = delta_decode if single else delta_verify
                own = replace(sizes, **layout._asdict())
                self._programs[single, layout] = self.compile(kernel, own, **types)
                if self._probes and not single:
                    own = replace(own, **tiles.delta_probe(self.ring)._asdict())
                    self._probe[layout] = self.compile(delta_probe, own, **types)

    def plan(self, rows: Rows) -> tuple[bool, int, Any, int]:
        return rows.max_new == 1, rows.count * self.heads, rows.table, int(rows.linked)

    def run(self, plan: Any, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        (single, heads, table, linked), (layout, parts) = plan, self.bound[id(cache)]
        checks = checks_of(call.fault, cache, linked)
        q, k, (g, beta) = view(call.q), view(call.k), self.gates(call)
        args = q, k, view(call.v), view(call.out), g, beta, parts
        program, programs = self._programs[single, layout], heads * self._sizes[single].slices
        if single:
            program(programs, *args, table, checks)
            return
        scratch = self.nothing
        if self._probes:
            scratch = self._scratch.views(workspace)["probes"]
            self._probe[layout](heads, q, k, g, parts, scratch, table)
        program(programs, *args, scratch, table, checks)
