"""Launching the scans' decode and verify."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from torch import Tensor

from hal.plugins import Cache, Rows, ScanCall

from ..common.program import checks_of
from . import tiles
from .decode_kernel import Constants, scan_decode
from .host import TritonScan


class TritonScanDecode(TritonScan):
    name = "triton-scan-decode"
    roles = ("short",)

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        short, dtype, types = self.setup.limits.short, self.setup.dtype, self.types(caches)
        self._programs = {}  # each with its number for a row
        for single, (layout, gated) in product({True, short == 1}, self.variants(caches)):
            step = tiles.DecodeStep(dtype, self.ring, single, planes=layout.plane_stride > 0)
            found = tiles.scan_decode(self.machine, self.spec.scan, step)
            sizes = self.constants(Constants, short=short, single=single, **found._asdict())
            sizes = replace(sizes, **layout._asdict(), gated=gated)
            program = self.compile(scan_decode, sizes, **types)
            self._programs[single, layout, gated] = program, sizes.heads * sizes.slices

    def plan(self, rows: Rows) -> tuple[bool, int, Any, int]:
        return rows.max_new == 1, rows.count, rows.table, int(rows.linked)

    def run(self, plan: Any, call: ScanCall, cache: Cache, workspace: Tensor) -> None:
        single, count, table, linked = plan
        (layout, parts), floats = self.bound[id(cache)], self.floats
        numbers = floats(call.dt, 2), floats(call.dt_bias), floats(call.A), floats(call.D)
        program, per_row = self._programs[single, layout, call.z is not None]
        checks = checks_of(call.fault, cache, linked)
        program(count * per_row, *self.activations(call), *numbers, parts, table, checks)
