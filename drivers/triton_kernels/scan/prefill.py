"""Launching the prefill scan, and cutting long rows into segments when the chip would idle."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hal.plugins import Cache, Rows, ScanCall, ScanSpec, Scratch, Setup

from ..common.program import cdiv, checks_of, pointer
from . import tiles
from .host import TritonScan
from .prefill_kernel import Constants, Workspace, prepare, scan_prefill, summarise

LEAST_SPAN = 128  # tokens
MOST_SEGMENTS = 16  # of a row: each reads the summaries of all before it
LONG_ROW = 512  # tokens, from which the tiles for few programs repay their longer start
WHOLE = 2**31 - 1  # the span of rows that are not cut


class Plan(NamedTuple):
    few: bool  # no processor gets more than about one program
    table: tuple[Tensor, int, int]
    chunks: int
    span: int
    segments: int
    summaries: int  # the segments that may belong to a cut row
    linked: int


class TritonScanPrefill(TritonScan):
    name = "triton-scan-prefill"
    roles = ("long",)

    def __init__(self, setup: Setup[ScanSpec]) -> None:
        super().__init__(setup)
        limits = setup.limits
        self._sizes = {
            few: self.constants(
                Constants,
                **tiles.scan_prefill(self.machine, self.spec.scan, setup.dtype, few)._asdict(),
            )
            for few in {False, limits.tokens >= LONG_ROW}
        }
        sizes = self._sizes[False]  # both have the same slices
        self._per_segment = sizes.heads * sizes.slices
        self._fill = self.machine.processors // self._per_segment  # segments that fill the chip
        self._cuts = self._fill > 1 and limits.tokens >= LONG_ROW
        summaries = 2 * self._fill * self._per_segment * self._cuts
        tokens = limits.tokens + limits.rows * max(s.chunk for s in self._sizes.values())
        self._sums = torch.float64 if sizes.exact else torch.float32  # as `summable` gives
        self._scratch = Scratch(
            gates=((tokens * sizes.selective, sizes.heads, 2), self._sums),
            summaries=((summaries, sizes.value_block, sizes.key_block), torch.float32),
            decays=((summaries,), torch.float32),
        )
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        floats = pointer(torch.float32)
        types = self.types(caches) | {"scratch": Workspace(pointer(self._sums), floats, floats)}
        self._prepare, self._scan, self._summarise = {}, {}, {}
        for few, sizes in self._sizes.items():
            if sizes.selective:
                own = replace(sizes, warps=sizes.chunk // 16, stages=1)
                self._prepare[few] = self.compile(prepare, own, **types)
            for layout, gated in self.variants(caches):
                own = replace(sizes, **layout._asdict(), gated=gated)
                self._scan[few, layout, gated] = self.compile(scan_prefill, own, **types)
                if few and self._cuts and not gated:
                    self._summarise[layout] = self.compile(summarise, own, **types)

    def plan(self, rows: Rows) -> Plan:
        span, few = WHOLE, False
        if rows.max_new >= LONG_ROW:
            chunk = self._sizes[True].chunk
            if self._cuts:
                even = max(cdiv(rows.tokens, self._fill), cdiv(rows.max_new, MOST_SEGMENTS))
                even = cdiv(max(even, LEAST_SPAN), chunk) * chunk
                span = even if rows.max_new >= 2 * even else WHOLE
            few = span != WHOLE or rows.count <= self._fill
        whole = rows.tokens // span
        chunks = rows.tokens // self._sizes[few].chunk + rows.count
        # Rows come longest first, so those that are cut own the first segments.
        segments, summaries = whole + rows.count, whole + min(whole, rows.count)
        return Plan(few, rows.table, chunks, span, segments, summaries, int(rows.linked))

    def run(self, plan: Plan, call: ScanCall, cache: Cache, workspace: Tensor) -> None:
        few, table, chunks, span, segments, summaries, linked = plan
        rows = table, checks_of(call.fault, cache, linked)
        q, k, v, z, out = self.activations(call)
        A, (layout, parts) = self.floats(call.A), self.bound[id(cache)]
        scratch = tuple(self._scratch.views(workspace).values())
        if call.dt is not None:
            dt = self.floats(call.dt), self.floats(call.dt_bias)
            self._prepare[few](chunks * cdiv(self._sizes[few].heads, 16), *dt, A, scratch, table)
        if summaries:
            summarise = self._summarise[layout]
            summarise(summaries * self._per_segment, k, v, A, parts, scratch, *rows, span)
        self._scan[few, layout, call.z is not None](
            segments * self._per_segment,
            *(q, k, v, z, out, A, self.floats(call.D), parts, scratch, *rows, span, summaries),
        )
