"""Launching the prefill scan, and cutting long rows into segments when the chip would idle."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hal.plugins import Cache, Rows, ScanCall, ScanSpec, Scratch, Setup

from . import tiles
from .program import Program, cdiv, pointer
from .scan import TritonScan
from .scan_prefill_kernel import Constants, prepare, scan_prefill, summarise

WAVES = 1
LEAST_SPAN = 128  # tokens
MOST_SEGMENTS = 16  # each reads the summaries of all before it
WHOLE = 2**31 - 1  # the span of rows that are not cut


class Plan(NamedTuple):
    table: tuple[Tensor, int, int]
    chunks: int
    span: int
    segments: int
    summaries: int


class TritonScanPrefill(TritonScan):
    name = "triton-scan-prefill"
    roles = ("long",)

    def __init__(self, setup: Setup[ScanSpec]) -> None:
        super().__init__(setup)
        found = tiles.scan_prefill(self.machine, self.spec.scan, setup.dtype)
        sizes = self._sizes = self.constants(Constants, **found._asdict())
        self._per_segment = sizes.heads * sizes.slices
        self._fill = WAVES * self.machine.processors // self._per_segment  # segments that fill the chip
        limits = setup.limits
        # A snapshot can run a row's drafts in a piece of their own, but never adds a row to a wave.
        chunks = (limits.tokens // sizes.chunk + limits.rows) * sizes.selective
        summaries = 2 * self._fill * self._per_segment * (self._fill > 1)
        groups = sizes.heads // sizes.group * sizes.shared
        self._scratch = Scratch(
            gates=((chunks, sizes.heads, 2, sizes.chunk), torch.float32),
            scores=((chunks, groups, sizes.chunk, sizes.chunk), torch.bfloat16),
            summaries=((summaries, sizes.value_block, sizes.key_block), torch.float32),
            decays=((summaries,), torch.float32),
        )
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        floats = pointer(torch.float32)
        types = self.types(caches) | {"scratch": (floats, pointer(torch.bfloat16), floats, floats)}
        if self._sizes.selective:
            sizes = replace(self._sizes, warps=4, stages=1, registers=0)
            self._prepare = Program(self.device, prepare, sizes, **types)
        self._scan, self._summarise = {}, {}
        for bare, gated in self.variants(caches):
            sizes = replace(self._sizes, bare=bare, gated=gated)
            self._scan[bare, gated] = Program(self.device, scan_prefill, sizes, **types)
            if self._fill > 1 and not gated:
                self._summarise[bare] = Program(self.device, summarise, sizes, **types)

    def plan(self, rows: Rows) -> Plan:
        chunk = self._sizes.chunk
        chunks = rows.tokens // chunk + rows.count
        span = max(cdiv(rows.tokens, self._fill or 1), cdiv(rows.max_new, MOST_SEGMENTS), LEAST_SPAN)
        span = cdiv(span, chunk) * chunk
        if rows.max_new < 2 * span:
            return Plan(rows.table, chunks, WHOLE, rows.count, 0)
        segments = rows.tokens // span + rows.count
        # Rows come longest first, so those that are cut own the first segments.
        return Plan(rows.table, chunks, span, segments, min(segments, 2 * (rows.tokens // span)))

    def run(self, plan: Plan, call: ScanCall, cache: Cache, workspace: Tensor) -> None:
        table, chunks, span, segments, summaries = plan
        sizes, bare = self._sizes, "position" not in cache
        q, k, v, z, out = self.activations(call)
        A, parts = self.floats(call.A), self.parts(cache)
        scratch = tuple(self._scratch.views(workspace).values())
        if sizes.selective:
            dt = self.floats(call.dt), self.floats(call.dt_bias)
            self._prepare(chunks * (sizes.heads // sizes.group), q, k, *dt, A, scratch, table)
        if summaries:
            self._summarise[bare](summaries * self._per_segment, k, v, A, parts, scratch, table, span)
        self._scan[bare, call.z is not None](
            *(segments * self._per_segment, q, k, v, z, out, A, self.floats(call.D)),
            *(parts, scratch, table, span, summaries),
        )
