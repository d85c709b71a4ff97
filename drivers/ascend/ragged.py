"""Attention over keys that the caller holds: encoders, and MLA's expanded heads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Kernel, RaggedCall, Rows, Setup, spans

from . import limits
from .fused import Fused
from .graphs import Lengths


class Plan(NamedTuple):
    tokens: int
    keys: int
    lengths: Lengths
    served: Tensor | None  # the queries that the operator gets, if not all
    keyless: bool  # whether some of those have no keys


class AscendRagged(Kernel[hal.RaggedAttention]):
    name = "ascend-ragged"
    specs = (hal.RaggedAttention,)
    roles = ("long",)
    adjacent = True

    @classmethod
    def decline(cls, setup: Setup[hal.RaggedAttention]) -> str | None:
        rows, tokens = setup.limits.rows, setup.limits.tokens
        return limits.packed(setup.spec, setup.dtype) or limits.step(min(rows, tokens), tokens)

    def __init__(self, setup: Setup[hal.RaggedAttention]) -> None:
        super().__init__(setup)
        spec = self.spec
        self._fused = Fused(setup.driver, spec.kv_heads, spec.out_dim, spec.softmax_scale)
        self.metadata = (setup.limits.tokens + 4) * spec.causal

    def plan(self, rows: Rows) -> Plan:
        keys, new, served = rows.past + rows.new, rows.new, None
        if self.spec.causal and (keys < new).any():  # the operator wants a key for every query
            new = np.minimum(new, keys)
            served = rows.upload(spans(rows.start + rows.new - new, new))
        keys, new = keys[new > 0], new[new > 0]
        lengths = Lengths(np.cumsum(new).tolist(), np.cumsum(keys).tolist())
        return Plan(int(rows.new.sum()), int(keys.sum()), lengths, served, not keys.all())

    def run(self, plan: Plan, call: RaggedCall, cache: Cache, workspace: Tensor) -> None:
        everything = slice(plan.tokens)
        if plan.served is not None or not plan.keys:
            call.out[everything] = 0
            if call.lse is not None:
                call.lse[everything] = -torch.inf
        if not plan.keys:  # the operator takes no empty tensor
            return
        served = everything if plan.served is None else plan.served.long()
        out, lse = self._fused(
            call.q[served],
            call.k[: plan.keys],
            call.v[: plan.keys],
            plan.lengths,
            causal=self.spec.causal,
            lse=call.lse is not None or plan.keyless,
        )
        if plan.keyless and lse is not None:
            empty = lse == torch.inf
            out, lse = out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -torch.inf)
        call.out[served] = out
        if call.lse is not None and lse is not None:
            call.lse[served] = lse
