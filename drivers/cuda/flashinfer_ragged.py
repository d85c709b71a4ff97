"""FlashInfer's attention over ragged keys."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.plugins import Array, Cache, Rows, Setup

from . import flashinfer_library as flashinfer
from .library import MOST_OFFSET, PerPlan, most_rows, sizes_unserved
from .ragged import RaggedKernel, bounds, chunks_of_a_row

READY_CHUNKS = 32  # of MLA's context, whose wrappers `bind` makes; a step with more makes those


class FlashInferRagged(RaggedKernel):
    name = "flashinfer-ragged"

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        spec, limits = setup.spec, setup.limits
        keys = most_rows(setup) * limits.context
        if setup.parts:  # a part of MLA
            keys = min(keys, max(setup.context_chunk, limits.tokens))
        size = keys * spec.kv_heads * spec.head_dim
        if flashinfer.backend(setup) == "fa2" and size > MOST_OFFSET:
            return f"a step's keys may have {size} elements, and the most is {MOST_OFFSET}"
        return sizes_unserved(spec, flashinfer.HEAD_SIZES)

    @classmethod
    def _unusable(cls) -> str | None:
        return flashinfer.unusable()

    def __init__(self, setup: Setup[hal.RaggedAttention]) -> None:
        super().__init__(setup)
        self._scratch = flashinfer.scratch_by_lane(setup, flashinfer.partial_bytes(setup))
        self._wrappers: PerPlan[Any] = PerPlan()

    def bind(self, caches: Sequence[Cache]) -> None:
        chunks = chunks_of_a_row(self.setup)
        ready = min((chunks - 1) * most_rows(self.setup), READY_CHUNKS) or 1
        for lane in range(self.setup.limits.lanes):
            for nth in range(ready):
                self._wrappers.get(lane, None, nth, partial(self._wrapper, lane))

    def _wrapper(self, lane: int) -> Any:
        kind = "BatchPrefillWithRaggedKVCacheWrapper"
        return flashinfer.prefill_wrapper(kind, self.setup, self._scratch[lane])

    def _schedule(self, rows: Rows, queries: Array, keys: Array) -> Any:
        spec, schedule = self.spec, SimpleNamespace()

        def plan(wrapper: Any) -> None:
            schedule.wrapper = wrapper
            wrapper.plan(
                qo_indptr=torch.from_numpy(bounds(queries)),
                kv_indptr=torch.from_numpy(bounds(keys)),
                num_qo_heads=spec.heads,
                num_kv_heads=spec.kv_heads,
                head_dim_qk=spec.head_dim,
                head_dim_vo=spec.out_dim,
                causal=spec.causal,
                sm_scale=spec.softmax_scale,
                q_data_type=self.setup.dtype,
            )

        self._wrappers.fill(rows, None, partial(self._wrapper, rows.lane), plan)
        return schedule

    def _attend(
        self, schedule: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None,
        workspace: Tensor,
    ) -> None:  # fmt: skip
        schedule.wrapper.run(q, k, v, out=out, lse=lse, return_lse=lse is not None, lse_base="ln")


class FlashInferContext(FlashInferRagged):
    """The same without a mask, as MLA's context chunks have it, so that it can rank apart."""

    name = "flashinfer-context"

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        return "it is not causal" if setup.spec.causal else super()._unserved(setup)
