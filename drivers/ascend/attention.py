"""Packed queries over the paged caches: every phase of `Attention`, and MLA's short rows."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import hal
from hal.plugins import AbsorbedCall, Array, AttentionCall, Cache, Rows, Setup

from . import limits
from .blocks import count_blocks
from .fused import Fused
from .limits import BLOCK, MOST_LATENT_QUERIES, MOST_REQUESTS
from .paged import (
    PagedKernel,
    S,
    fitted,
    keys_and_values,
    most_new,
    most_rows,
    most_tokens,
    spare_tokens,
    with_sinks,
)
from .requests import Call, Calls, Tokens, count_requests, paged_requests, request_ends
from .window import Edge, EdgePlan


class Plan(NamedTuple):
    tokens: int
    call: Call
    spare: Tensor | None
    edge: EdgePlan | None = None


def _window(setup: Setup[Any]) -> int | None:
    """The layer's window, if a sequence can outgrow it."""
    window: int | None = getattr(setup.spec, "window", None)
    return window if window is not None and window < setup.limits.context else None


def _most_cuts(setup: Setup[Any]) -> int:
    """Of one short row into requests: at a chunk's end, or where it leaves a window's edge."""
    if chunk := getattr(setup.spec, "chunk", None):
        return int(-(-(setup.limits.short - 1) // chunk))
    window = _window(setup)
    return 1 if window is not None and window < BLOCK else 0


def _most_requests(setup: Setup[Any]) -> int:
    rows, tokens = most_rows(setup), most_tokens(setup)
    if setup.role != "long":
        return count_requests(rows, tokens, _most_cuts(setup))
    if chunk := getattr(setup.spec, "chunk", None):
        return min(tokens, 2 * rows + int(tokens // chunk))
    return min(tokens, rows * (1 + _most_cuts(setup)))


def _decline_steps(setup: Setup[Any]) -> str | None:
    return limits.blocks(setup.page_size) or limits.step(_most_requests(setup), setup.limits.tokens)


class _Packed(PagedKernel[S]):
    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        context = setup.limits.context
        self._width = count_blocks(min(context, (self.spec.reach or context) + most_new(setup)))
        self._cuts, self._calls = _most_cuts(setup), Calls(cumulative=True)
        self.metadata = _most_requests(setup) * self._width + setup.limits.tokens + 8

    def plan_from(self, rows: Rows, tokens: Tokens, origins: Array) -> Plan:
        ends = request_ends(rows, tokens, origins, self._cuts)
        requests = paged_requests(
            rows, tokens, origins, ends, page_size=self.setup.page_size, width=self._width
        )
        [call] = self._calls.plan(rows, requests, MOST_REQUESTS)
        return Plan(rows.tokens, call, spare_tokens(rows))


class AscendAttention(_Packed[hal.Attention]):
    name = "ascend-attention"
    specs = (hal.Attention,)
    roles = ("long", "short")
    features = ("chunk",)

    @classmethod
    def decline(cls, setup: Setup[hal.Attention]) -> str | None:
        return limits.paged(setup.spec, setup.dtype) or _decline_steps(setup)

    def __init__(self, setup: Setup[hal.Attention]) -> None:
        super().__init__(setup)
        spec = self.spec
        self._fused = Fused(setup.driver, spec.kv_heads, spec.out_dim, spec.softmax_scale)
        self._window = _window(setup)
        self._edge = None if self._window is None else Edge(setup, self._window, self._fused)
        self.metadata += self._edge.metadata if self._edge else 0

    def plan(self, rows: Rows) -> Plan:
        tokens = Tokens.of(rows)
        if self._edge is None:
            return self.plan_from(rows, tokens, self.spec.first_reached(tokens.position))
        origins = self._edge.origins(rows)[tokens.row]
        plan = self.plan_from(rows, tokens, origins)
        return plan._replace(edge=self._edge.plan(rows, tokens, origins))

    def run(self, plan: Plan, call: AttentionCall, cache: Cache, workspace: Tensor) -> None:
        q, (k, v) = fitted(call.q, plan.tokens, self.spec.heads), keys_and_values(cache)
        result = self._fused(
            q,
            k,
            v,
            plan.call.lengths,
            causal=True,
            window=self._window,
            lse=call.lse is not None or call.sinks is not None or plan.edge is not None,
            block_table=plan.call.table,
        )
        if self._edge is not None and plan.edge is not None:
            result = self._edge.add(plan.edge, q, k, v, result)
        self.emit(with_sinks(result, call.sinks), plan.spare, call)


class AscendAbsorbed(_Packed[hal.LatentAttention]):
    name = "ascend-absorbed"
    specs = (hal.LatentAttention,)
    roles = ("absorbed",)

    @classmethod
    def decline(cls, setup: Setup[hal.LatentAttention]) -> str | None:
        if (queries := setup.limits.short) > MOST_LATENT_QUERIES:
            return f"a row may verify {queries} tokens, and the most is {MOST_LATENT_QUERIES}"
        return limits.absorbed(setup.spec, setup.dtype) or _decline_steps(setup)

    def __init__(self, setup: Setup[hal.LatentAttention]) -> None:
        super().__init__(setup)
        self._heads = 1 << (self.spec.heads - 1).bit_length()  # the operator takes powers of two
        self._fused = Fused(setup.driver, 1, self.spec.latent_dim, self.spec.softmax_scale)

    def plan(self, rows: Rows) -> Plan:
        tokens = Tokens.of(rows)
        return self.plan_from(rows, tokens, np.zeros_like(tokens.position))

    def run(self, plan: Plan, call: AbsorbedCall, cache: Cache, workspace: Tensor) -> None:
        latent, rope = (
            part.view(-1, 1, BLOCK, part.shape[-1]) for part in (cache["latent"], cache["rope"])
        )
        result = self._fused(
            fitted(call.q_latent, plan.tokens, self._heads),
            latent,
            latent,
            plan.call.lengths,
            causal=True,
            lse=call.lse is not None,
            query_rope=fitted(call.q_rope, plan.tokens, self._heads),
            key_rope=rope,
            block_table=plan.call.table,
        )
        self.emit(result, plan.spare, call)
