"""Launching the delta rule's prefill."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, DeltaCall, Rows, Scratch, Setup

from ..common.program import INT, STRIDE, Program, Signature, cdiv, checks_of, pointer, view
from ..common.ring import layout_of
from . import prefill_tiles as tiles
from .host import TritonDelta
from .prefill_kernel import delta_prefill
from .prefill_language import Constants, PrefillShape, Prepared
from .prefill_prepare import delta_prepare
from .prefill_segments import CHAIN_BLOCK, WHOLE, Cuts, delta_chain, most_segments, span_for


class Plan(NamedTuple):
    table: tuple[Tensor, int, int]
    rows: int
    tokens: int
    longest: int
    span: int  # tokens of a segment
    linked: int


class Scan(NamedTuple):
    """A compiled scan, and how many of its programs cover one head."""

    program: Program
    slices: int  # of the values
    key_slices: int  # of the rows of a segment's map


class Launch(NamedTuple):
    """What a scan takes from one call."""

    arguments: tuple[Any, ...]  # those before `cuts`
    summaries: Tensor
    checks: tuple[Any, ...]


class SegmentedPrefill(TritonDelta):
    """Runs a scan over whole rows, or over their segments where the chip would idle."""

    roles = ("long",)

    def allow_cuts(self, sizes: PrefillShape) -> tuple[tuple[int, ...], torch.dtype]:
        """Settle how finely rows are cut for a scan of these sizes, and describe the summaries."""
        self._values_padded = sizes.slices * sizes.value_block
        key_slices, remainder = divmod(sizes.key_block, sizes.value_block)
        # `most_segments` takes a map to cost what a state does.
        self._room = 0 if remainder else 2 * self.machine.processors
        self._room //= self.heads * (sizes.slices + key_slices)
        tokens = self.setup.limits.tokens
        self._cuts = most_segments(self._room) >= 3  # two would save nothing
        self._chain_sizes = replace(sizes, warps=4, stages=1)
        # A cut row has more than one span of tokens, so at most two segments for each.
        segments = 2 * min(most_segments(self._room), cdiv(tokens, 64)) * self._cuts
        shape = segments, self.heads, self._values_padded + sizes.key_block, sizes.key_block
        return shape, torch.float32

    def types(self, caches: Sequence[Cache]) -> dict[str, Signature]:
        summaries = pointer(torch.float32)
        cuts = Cuts(summaries, span=INT, width=INT, resumes=INT)
        return super().types(caches) | {"summaries": summaries, "cuts": cuts}

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        if self._cuts:
            self._chain = self.compile(delta_chain, self._chain_sizes, **self.types(caches))

    def segmented(self, rows: Rows) -> Plan:
        span = span_for(rows.tokens, rows.max_new, self._room) if self._cuts else WHOLE.value
        return Plan(rows.table, rows.count, rows.tokens, rows.max_new, span, int(rows.linked))

    def scan_whole(
        self, plan: Plan, scan: Scan, launch: Launch, heads_per_program: int = 1
    ) -> None:
        programs = plan.rows * self.heads // heads_per_program * scan.slices
        cuts = launch.summaries, plan.span, scan.slices, 0
        scan.program(programs, *launch.arguments, cuts, plan.table, launch.checks)

    def scan_segments(self, plan: Plan, first: Scan, second: Scan, launch: Launch) -> None:
        """`second` runs only the later segments of the rows that are cut."""
        table, span, heads = plan.table, plan.span, self.heads
        arguments, summaries, checks = launch
        spans = plan.tokens // span
        of_cut_rows, width = spans + min(spans, plan.rows), first.slices + first.key_slices
        cuts = summaries, span, width, 0
        first.program((spans + plan.rows) * heads * width, *arguments, cuts, table, checks)
        blocks = self._values_padded // CHAIN_BLOCK.value
        self._chain(of_cut_rows * heads * blocks, summaries, table, span)
        cuts = summaries, span, second.slices, 1
        second.program(of_cut_rows * heads * second.slices, *arguments, cuts, table, checks)


class TritonDeltaPrefill(SegmentedPrefill):
    name = "triton-delta-prefill"

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        limits, found = setup.limits, tiles.delta_prefill(self.machine, self.spec, setup.dtype)
        pieced, per_channel = setup.dtype == torch.bfloat16, self.spec.per_channel
        self._sizes = sizes = self.constants(
            Constants,
            levels=found.chunk.bit_length() - 1,
            solved_places=5 if pieced else 2,
            decayed_places=(6 if pieced else 3) * per_channel,
            **found._asdict(),
        )
        self._operands = torch.bfloat16 if pieced else self.real
        tokens = self.heads, limits.tokens
        chunks = limits.tokens // sizes.chunk + limits.rows, self.heads
        self._scratch = Scratch(
            solved=((*tokens, sizes.solved_places * sizes.chunk), self._operands),
            decayed=((*tokens, sizes.decayed_places * sizes.key_block), self._operands),
            scales=((*chunks, 2 * sizes.chunk), self.real),
            carries=((*chunks, sizes.key_block if per_channel else 1), self.real),
            summaries=self.allow_cuts(sizes),
        )
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        operands, reals, sizes = pointer(self._operands), pointer(self.real), self._sizes
        prepared = Prepared(operands, operands, scales=reals, carries=reals, tokens=STRIDE)
        types = self.types(caches) | {"prepared": prepared}
        found = tiles.delta_prepare(self.spec, self.setup.dtype)
        own = replace(sizes, **found._asdict(), stages=1, descriptors=False)
        self._prepare, self._scans = self.compile(delta_prepare, own, **types), {}
        for layout in set(map(layout_of, caches)):
            program = self.compile(delta_prefill, replace(sizes, **layout._asdict()), **types)
            self._scans[layout] = Scan(program, sizes.slices, sizes.key_block // sizes.value_block)

    def plan(self, rows: Rows) -> Plan:
        return self.segmented(rows)

    def run(self, plan: Plan, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        layout, parts = self.bound[id(cache)]
        q, k, v, out = map(view, (call.q, call.k, call.v, call.out))
        *scratch, summaries = self._scratch.views(workspace).values()
        prepared = *scratch, self.setup.limits.tokens
        chunks = plan.tokens // self._sizes.chunk + plan.rows
        self._prepare(chunks * self.heads, q, k, *self.gates(call), prepared, plan.table)
        scan, checks = self._scans[layout], checks_of(call.fault, cache, plan.linked)
        launch = Launch((q, k, v, out, parts, prepared), summaries, checks)
        if plan.span == WHOLE.value:
            self.scan_whole(plan, scan, launch)
        else:
            self.scan_segments(plan, scan, scan, launch)
