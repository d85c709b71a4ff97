"""Launching the Hopper kernel. Importing this module does not load Gluon."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, DeltaCall, Rows, Scratch, Setup

from ...common.program import VECTOR_BYTES, cdiv, checks_of, view, without_hopper_gluon
from ...common.ring import layout_of
from ..prefill import Launch, Plan, Scan, SegmentedPrefill
from ..prefill_segments import LEAST_SAVING, WHOLE

HEAD_SIZE = 128
START_COST = 200  # of a program: the tokens that it could have run in the time it takes to start
HALVED_TIME = 0.65  # of a program with half of a head's values, against one with all


class Tiles(NamedTuple):
    value_block: int
    warps: int  # of the carrier
    chunk: int
    solvers: int
    slots: int
    tiles: int
    solver_registers: int
    other_registers: int = 40


WHOLE_HEADS = Tiles(128, warps=8, chunk=32, solvers=1, slots=2, tiles=4, solver_registers=120)
HALF_HEADS = Tiles(64, warps=4, chunk=32, solvers=2, slots=3, tiles=2, solver_registers=136)
PER_CHANNEL = Tiles(
    128, warps=8, chunk=16, solvers=1, slots=2, tiles=4, solver_registers=168, other_registers=56
)


class HopperDeltaPrefill(SegmentedPrefill):
    name = "triton-delta-prefill-hopper"

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        if reason := without_hopper_gluon(setup):
            return reason
        sizes = setup.spec.key_dim, setup.spec.value_dim
        if setup.dtype != torch.bfloat16 or sizes != (HEAD_SIZE, HEAD_SIZE):
            return f"it takes only bfloat16, and {HEAD_SIZE} keys and values"
        return super()._decline(setup)

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        from .buffers import Constants

        super().__init__(setup)
        found = [PER_CHANNEL] if self.spec.per_channel else [WHOLE_HEADS, HALF_HEADS]
        self._sizes = [
            self.constants(Constants, stages=1, state_turns=0, **tiles._asdict()) for tiles in found
        ]
        self._scratch = Scratch(summaries=self.allow_cuts(self._sizes[0]))
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        from .kernel import delta_prefill_hopper

        super().bind(caches)
        types = self.types(caches)
        # The copy engine takes no other checkpoints.
        aligned = self.parts_type(caches).state.base.multiple == VECTOR_BYTES
        state_bytes = HEAD_SIZE * self.spec.checkpoint().dtype.itemsize  # for each value
        self._scans: dict[Any, list[Scan]] = {}
        for layout in set(map(layout_of, caches)):
            self._scans[layout] = []
            for sizes in self._sizes:
                tile_bytes = 2 * sizes.chunk * self.setup.dtype.itemsize  # for each value
                turns = state_bytes // tile_bytes if aligned else 0
                own = replace(sizes, state_turns=turns, **layout._asdict())
                program = self.compile(delta_prefill_hopper, own, **types)
                self._scans[layout].append(Scan(program, sizes.slices, key_slices=sizes.slices))

    def _heads_per_program(self, plan: Plan) -> int:
        """More start the pipeline less often, but share the work out less evenly."""
        processors, length = self.machine.processors, cdiv(plan.tokens, max(plan.rows, 1))

        def duration(heads: int) -> int:
            waves = cdiv(plan.rows * self.heads // heads, processors)
            return max(waves * (heads * length + START_COST), heads * plan.longest + START_COST)

        return min((n for n in (1, 2, 4, 8) if self.heads % n == 0), key=duration)

    def plan(self, rows: Rows) -> tuple[Plan, bool, int]:
        """Heads are halved, which quickens them, where processors would else idle."""
        plan, processors = self.segmented(rows), self.machine.processors
        if plan.span != WHOLE.value:
            halved = 2 * ((plan.tokens - 1) // plan.span) * self.heads <= processors
            uncut = 1 if self.spec.per_channel else HALVED_TIME  # the time of a token
            resumed = uncut if halved else 1
            if plan.longest * uncut - plan.span * (1 + resumed) >= LEAST_SAVING:
                return plan, halved, 1
            plan = plan._replace(span=WHOLE.value)
        halved = plan.longest * processors > 1.25 * plan.tokens * self.heads
        return plan, halved, 1 if halved else self._heads_per_program(plan)

    def run(self, plan: Any, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        (plan, halved, heads), (layout, parts) = plan, self.bound[id(cache)]
        scans = self._scans[layout]
        tokens = map(view, (call.q, call.k, call.v, call.out))
        launch = Launch(
            arguments=(*tokens, *self.gates(call), parts, heads),
            summaries=self._scratch.views(workspace)["summaries"],
            checks=checks_of(call.fault, cache, plan.linked),
        )
        last = scans[-1] if halved else scans[0]
        if plan.span == WHOLE.value:
            self.scan_whole(plan, last, launch, heads)
        else:
            self.scan_segments(plan, scans[0], last, launch)
