"""vLLM's sparse MLA on an fp8 cache: FlashMLA's kernels, and what vLLM launches before them.

That is its kernel which turns indices into locations, and for a prefill also the one which copies
the context to bfloat16. Timed `bare`, both have already run.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hal.bench.check import PEER_BOUND, Check
from hal.bench.draw import Draw
from hal.bench.floor import LATENT
from hal.bench.peers.attention import Pages
from hal.bench.peers.slots import Contender
from hal.bench.sparse import SparseInputs
from hal.bench.timer import Trial
from hal.bench.workloads import Workload


class _Attention:
    def __init__(self, w: Workload, draw: Draw) -> None:
        self.library: Any = import_module("vllm.third_party.flashmla.flash_mla_interface")
        self.inputs, self.pages = SparseInputs(w, draw), Pages(w, draw)
        self.out = self.inputs.q.new_empty(sum(w.new), w.shape["heads"], LATENT)
        size, records = self.pages.size, []
        for keys in self.inputs.k.split(w.keys):
            packed = self.inputs.spec.encode({"k": keys})["k"]
            records.append(torch.nn.functional.pad(packed, (0, 0, 0, 0, 0, -len(keys) % size)))
        self.cache = records[0].new_zeros(self.pages.count, size, *records[0].shape[1:])
        self.cache[self.pages.flat] = torch.cat(records).unflatten(0, (-1, size))
        self.rows = draw.ints(row for row, new in enumerate(w.new) for _ in range(new))
        utilities = import_module("vllm.v1.attention.backends.mla.sparse_utils")
        self.locate = partial(
            utilities.triton_convert_req_index_to_global_index,
            self.rows,
            self.pages.table,
            self.inputs.indices,
            BLOCK_SIZE=size,
            NUM_TOPK_TOKENS=w.shape["top_k"],
        )

    def contender(
        self, prepare: Callable[[], Any], attend: Callable[[Any], object], bare: bool
    ) -> Contender:
        def check() -> Check:
            finite = bool(self.out.isfinite().all())
            return Check({"output": self.inputs.error(self.out)}, PEER_BOUND, finite)

        call = partial(attend, prepare()) if bare else lambda: attend(prepare())
        return Contender(Trial(call, before=lambda: self.out.fill_(torch.nan)), check)


def decode(w: Workload, draw: Draw, bare: bool = False) -> Contender:
    """Its schedule is made once, since vLLM's layers share it."""
    a = _Attention(w, draw)
    schedule, _ = a.library.get_mla_metadata()

    def attend(locations: Tensor) -> None:
        a.library.flash_mla_with_kvcache(
            q=a.inputs.q[:, None],
            k_cache=a.cache,
            block_table=None,
            cache_seqlens=None,
            head_dim_v=LATENT,
            tile_scheduler_metadata=schedule,
            softmax_scale=a.inputs.spec.softmax_scale,
            is_fp8_kvcache=True,
            indices=locations[:, None],
            out=a.out[:, None],
        )

    return a.contender(a.locate, attend, bare)


def prefill(w: Workload, draw: Draw, bare: bool = False) -> Contender:
    import_module("vllm._C_stable_libtorch")  # registers the operator that copies
    a = _Attention(w, draw)
    keys, firsts = torch.empty_like(a.inputs.k), draw.ints(accumulate(w.keys[:-1], initial=0))

    def prepare() -> Any:
        torch.ops._C_cache_ops.cp_gather_and_upconvert_fp8_kv_cache(
            a.cache[:, :, 0], keys[:, 0], a.pages.table, firsts, len(w.new), None
        )
        return a.locate(
            HAS_PREFILL_WORKSPACE=True,
            prefill_workspace_request_ids=a.rows,
            prefill_workspace_starts=firsts,
            return_valid_counts=True,
        )

    def attend(located: tuple[Tensor, Tensor]) -> None:
        locations, counts = located
        scale = a.inputs.spec.softmax_scale
        a.library.flash_mla_sparse_fwd(
            a.inputs.q, keys, locations[:, None], scale, topk_length=counts, out=a.out
        )

    return a.contender(prepare, attend, bare)
