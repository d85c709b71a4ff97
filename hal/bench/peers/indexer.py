"""vLLM's indexer: DeepGEMM's scores, and then the top-k operator that vLLM picks on Hopper.

It is timed bare: the queries are already rounded to fp8, a prefill's keys are already gathered
from their pages, and decode's schedule is already made. Its selections come in no order.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from hal.bench.check import PEER_BOUND, Check
from hal.bench.draw import Draw
from hal.bench.peers.attention import Pages
from hal.bench.peers.slots import Contender
from hal.bench.sparse import FP8, IndexerInputs
from hal.bench.timer import Trial
from hal.bench.workloads import Workload
from hal.ops.records import quantise

MOST_SCORES = 128 << 20  # of a prefill's chunk, by vLLM's default
TOP_K_WORKSPACE = 1 << 20  # bytes


class _Selection:
    def __init__(self, w: Workload, draw: Draw) -> None:
        import_module("vllm._C_stable_libtorch")  # registers the top-k operators
        self.library: Any = import_module("vllm.third_party.deep_gemm")
        self.library.set_pdl(True)
        self.inputs = IndexerInputs(w, draw)
        self.q, q_scales = quantise(self.inputs.q, FP8)
        self.k, self.scales = quantise(self.inputs.k, FP8)
        self.weights = self.inputs.weights * q_scales
        self.out = self.q.new_empty(sum(w.new), w.shape["top_k"], dtype=torch.int32)

    def contender(self, call: Callable[[], None]) -> Contender:
        def check() -> Check:
            return Check({"output": self.inputs.error(self.out)}, PEER_BOUND, finite=True)

        return Contender(Trial(call, before=lambda: self.out.fill_(-2)), check)


def _paged(x: Tensor, w: Workload, pages: Pages) -> Tensor:
    """The bytes of each page's entries."""
    rows = [row.view(torch.uint8).view(len(row), -1) for row in x.split(w.keys)]
    whole = [torch.nn.functional.pad(row, (0, 0, 0, -len(row) % pages.size)) for row in rows]
    paged: Tensor = rows[0].new_zeros(pages.count, pages.size * rows[0].shape[1])
    paged[pages.flat] = torch.cat(whole).view(len(pages.flat), -1)
    return paged


def deepgemm_decode(w: Workload, draw: Draw) -> Contender:
    s, pages, longest = _Selection(w, draw), Pages(w, draw), max(w.keys)
    cache = torch.cat([_paged(x, w, pages) for x in (s.k, s.scales)], 1)
    cache = cache.view(pages.count, pages.size, 1, -1)  # a page has its keys, then their scales
    lengths = pages.lengths[:, None]
    schedule = s.library.get_paged_mqa_logits_metadata(lengths, pages.size, s.library.get_num_sms())
    workspace = cache.new_zeros(TOP_K_WORKSPACE)

    def call() -> None:
        scores = s.library.fp8_fp4_paged_mqa_logits(
            (s.q[:, None], None), cache, s.weights, lengths, pages.table, schedule, longest
        )
        top_k = s.out.shape[1]
        torch.ops._C.cooperative_topk(scores, pages.lengths, s.out, workspace, top_k, longest)

    return s.contender(call)


def deepgemm_prefill(w: Workload, draw: Draw) -> Contender:
    """Of one row."""
    s, (new,), (keys,) = _Selection(w, draw), w.new, w.keys
    starts, ends = draw.ints([0] * new), draw.ints(range(keys - new + 1, keys + 1))
    size = MOST_SCORES // keys

    def call() -> None:
        for chunk in (slice(first, first + size) for first in range(0, new, size)):
            bounds = starts[chunk], ends[chunk]
            scores = s.library.fp8_fp4_mqa_logits(
                (s.q[chunk], None), (s.k, s.scales), s.weights[chunk], *bounds, keys
            )
            sizes = len(scores), *scores.stride(), s.out.shape[1]
            torch.ops._C.top_k_per_row_prefill(scores, *bounds, s.out[chunk], *sizes)

    return s.contender(call)
