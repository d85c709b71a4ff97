"""Attention in the operator's batched layout, for what it does not take packed.

That is an int8 cache and heads above 256. All requests of a call have equally many queries. So each
token of a short row is a request, and each long row gets a call of its own.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import AttentionCall, Cache, Rows, Setup

from ..torch_kernels.pages import restored
from . import limits
from .blocks import count_blocks
from .fused import Fused, Result
from .limits import MOST_REQUESTS
from .paged import (
    PagedKernel,
    fitted,
    joined,
    keys_and_values,
    most_rows,
    most_tokens,
    spare_tokens,
    with_sinks,
)
from .requests import Call, Calls, Tokens, paged_requests


class Plan(NamedTuple):
    tokens: int
    calls: list[Call]
    spare: Tensor | None


class AscendBatched(PagedKernel[hal.Attention]):
    name = "ascend-batched"
    specs = (hal.Attention,)
    roles = ("long", "short")

    @classmethod
    def decline(cls, setup: Setup[hal.Attention]) -> str | None:
        if setup.role == "long" and setup.spec.cache_dtype == torch.int8:
            return "the operator reads pages of torch.int8 only for one query a request"
        return (
            limits.batched(setup.spec, setup.dtype)
            or limits.blocks(setup.page_size)
            or limits.one_query(setup.limits.context)
        )

    def __init__(self, setup: Setup[hal.Attention]) -> None:
        super().__init__(setup)
        spec = self.spec
        self._long = setup.role == "long"
        self.capturable = not self._long
        self._fused = Fused(setup.driver, spec.kv_heads, spec.out_dim, spec.softmax_scale)
        self._width, self._calls = count_blocks(setup.limits.context), Calls(cumulative=False)
        requests = most_rows(setup) if self._long else most_tokens(setup)
        self.metadata = requests * self._width + setup.limits.tokens + 8
        self._one = torch.ones(1, dtype=setup.dtype, device=self.device)

    def plan(self, rows: Rows) -> Plan:
        tokens = Tokens.of(rows)
        requests = paged_requests(
            rows,
            tokens,
            origins=np.zeros_like(tokens.position),
            ends=np.cumsum(rows.new) if self._long else np.arange(rows.tokens) + 1,
            page_size=self.setup.page_size,
            width=self._width,
        )
        calls = self._calls.plan(rows, requests, 1 if self._long else MOST_REQUESTS)
        return Plan(rows.tokens, calls, spare_tokens(rows))

    def run(self, plan: Plan, call: AttentionCall, cache: Cache, workspace: Tensor) -> None:
        q, (k, v) = fitted(call.q, plan.tokens, self.spec.heads), keys_and_values(cache)
        options: dict[str, Any] = {"lse": call.lse is not None or call.sinks is not None}
        quantised = k.dtype == torch.int8
        if quantised:  # the operator's scales have 16 bits, so it gets 1, and ours are applied here
            options |= {"dequant_scale_key": self._one, "dequant_scale_value": self._one}
            if isinstance(call.k_scale, Tensor):
                q = restored(q, call.k_scale).to(q.dtype)
            elif call.k_scale is not None:
                options["softmax_scale"] = self.spec.softmax_scale * call.k_scale
        result = joined(
            [
                self._fused(
                    q[part.queries].unflatten(0, (len(part.table), -1)),
                    k,
                    v,
                    part.lengths,
                    causal=True,
                    block_table=part.table,
                    **options,
                )
                for part in plan.calls
            ]
        )
        if quantised:
            result = Result(restored(result.out, call.v_scale), result.lse)
        self.emit(with_sinks(result, call.sinks), plan.spare, call)
