"""A library's attention over keys that the caller holds: encoders, and MLA's expanded heads.

The libraries load whole tiles of values, so a row's last tile reaches into what follows it, and
0·NaN is NaN. They get k and v cut to the step's keys, which is why no graph can serve other steps.
They do not agree on a query without keys, so they get none.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Array, Cache, RaggedCall, Rows, Setup, spans

from .library import LibraryKernel, most_rows, readable

ROW_INTS = 12  # the most that `_schedule` uploads for a row, with the rounding of each upload


class Plan(NamedTuple):
    tokens: int
    keys: int
    served: Tensor | None  # the queries that have keys, if not all
    schedule: Any


def bounds(counts: Array) -> Array:
    """Cumulative counts from 0."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)


def chunks_of_a_row(setup: Setup[hal.RaggedAttention]) -> int:
    """How many of a step's plans may hold one row. A job with cache parts is a part of MLA."""
    chunked = setup.parts and not setup.spec.causal
    return setup.limits.context // setup.context_chunk + 2 if chunked else 1


class RaggedKernel(LibraryKernel[hal.RaggedAttention]):
    specs = (hal.RaggedAttention,)
    roles = ("long",)

    def __init__(self, setup: Setup[hal.RaggedAttention]) -> None:
        super().__init__(setup)
        self.metadata = chunks_of_a_row(setup) * (setup.limits.tokens + ROW_INTS * most_rows(setup))

    def plan(self, rows: Rows) -> Plan:
        tokens, keys = int(rows.new.sum()), rows.past + rows.new
        if not keys.any():
            return Plan(tokens, 0, None, None)
        seeing = np.minimum(rows.new, keys) if self.spec.causal else rows.new * (keys > 0)
        served = None
        if seeing.sum() < tokens:
            served = rows.upload(spans(rows.start + rows.new - seeing, seeing))
        schedule = self._schedule(rows, seeing[keys > 0], keys[keys > 0])
        return Plan(tokens, int(keys.sum()), served, schedule)

    def run(self, plan: Plan, call: RaggedCall, cache: Cache, workspace: Tensor) -> None:
        served, target = plan.served, call.out[: plan.tokens]
        lse = target_lse = None if call.lse is None else call.lse[: plan.tokens]
        if served is not None or not plan.keys:
            target.zero_()
            if target_lse is not None:
                target_lse.fill_(-torch.inf)
        if not plan.keys:
            return
        q = readable(call.q, plan.tokens) if served is None else call.q[served]
        out = target
        if served is not None or not target.is_contiguous():
            out = target.new_empty((len(q), *target.shape[1:]))
        if served is not None and lse is not None:
            lse = lse.new_empty(out.shape[:2])
        k, v = readable(call.k, plan.keys), readable(call.v, plan.keys)
        self._attend(plan.schedule, q, k, v, out, lse, workspace)
        for whole, part in (target, out), (target_lse, lse):
            if whole is not None and part is not None and part is not whole:
                whole[slice(None) if served is None else served] = part

    @abstractmethod
    def _schedule(self, rows: Rows, queries: Array, keys: Array) -> Any:
        """For adjacent rows with these counts, of which none is 0."""

    @abstractmethod
    def _attend(
        self, schedule: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None,
        workspace: Tensor,
    ) -> None:  # fmt: skip
        """Fill `out`, and `lse` in base e. Both are contiguous."""
