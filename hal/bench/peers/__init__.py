"""What a user would pick instead of hal. Peers are optional, and imported only when called."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hal.bench.draw import Draw
from hal.bench.peers import attention, delta, flashmla, indexer, rings, state
from hal.bench.peers.slots import Contender
from hal.bench.timer import Trial
from hal.bench.workloads import Workload


@dataclass(frozen=True)
class Peer:
    package: str
    setup: Callable[[Workload, Draw], state.Call | Contender]
    compiles: bool = True  # at first use

    def contender(self, w: Workload, draw: Draw) -> Contender:
        found = self.setup(w, draw)
        return found if isinstance(found, Contender) else Contender(Trial(found))


_CONV = {"vllm": Peer("vllm", state.vllm_conv)}
_RECURRENT = {
    "vllm": Peer("vllm", delta.vllm_gating),
    "vllm-recurrent": Peer("vllm", delta.vllm_recurrent),
    "vllm-ring": Peer("vllm", rings.vllm_delta),
}
_EXPANDED = {
    "fa3": Peer("vllm", attention.fa3_expanded, compiles=False),
    "cudnn-dense": Peer("torch", attention.cudnn_expanded, compiles=False),
    "flashinfer": Peer("flashinfer", attention.flashinfer_expanded),
}
_GROUPED = {
    "flashinfer-fa2": Peer("flashinfer", partial(attention.flashinfer_grouped, backend="fa2")),
    "flashinfer-fa3": Peer("flashinfer", partial(attention.flashinfer_grouped, backend="fa3")),
    "fa3": Peer("vllm", attention.fa3_grouped, compiles=False),
    "vllm-triton": Peer("vllm", attention.vllm_grouped),
}

PEERS: dict[str, dict[str, Peer]] = {
    "mamba2-prefill": {
        "vllm-chunk128": Peer("vllm", partial(state.vllm_chunk_scan, chunk=128)),
        "vllm-chunk256": Peer("vllm", partial(state.vllm_chunk_scan, chunk=256)),
    },
    "mamba2-decode": {
        "vllm": Peer("vllm", state.vllm_update),
        "vllm-ring": Peer("vllm", rings.vllm_mamba2),
        "flashinfer": Peer("flashinfer", state.flashinfer_update),
    },
    "mamba2-verify": {
        "vllm": Peer("vllm", state.vllm_update),
        "vllm-ring": Peer("vllm", rings.vllm_mamba2),
    },
    "conv-prefill": _CONV,
    "conv-decode": _CONV,
    "lightning-prefill": {
        "vllm": Peer("vllm", state.vllm_lightning),
        "fla-chunk": Peer("fla", partial(state.fla_lightning, function="chunk_simple_gla")),
        "fla-fused": Peer("fla", partial(state.fla_lightning, function="fused_chunk_simple_gla")),
    },
    "lightning-decode": {"vllm": Peer("vllm", state.vllm_lightning)},
    "delta-prefill": {
        "fla": Peer("fla", delta.fla_chunk),
        "flashinfer-whole": Peer("flashinfer", delta.flashinfer_chunk),
        "flashinfer-bare": Peer("flashinfer", partial(delta.flashinfer_chunk, bare=True)),
    },
    "delta-decode": {"vllm-packed": Peer("vllm", delta.vllm_packed)} | _RECURRENT,
    "delta-verify": _RECURRENT
    | {"vllm-ring-tiles": Peer("vllm", partial(rings.vllm_delta, tiles=True))},
    "kda-prefill": {
        "fla": Peer("fla", delta.fla_kda),
        "flashkda-whole": Peer("vllm", delta.flashkda),
        "flashkda-bare": Peer("vllm", partial(delta.flashkda, bare=True)),
    },
    "mla-prefill": _EXPANDED,
    "mla-context": _EXPANDED,
    "mla-decode": {
        "flashmla": Peer("vllm", attention.flashmla_absorbed, compiles=False),
        "fa3": Peer("vllm", attention.fa3_absorbed, compiles=False),
        "flashinfer": Peer("flashinfer", attention.flashinfer_absorbed),
        "vllm-triton": Peer("vllm", attention.vllm_absorbed),
    },
    "gqa-prefill": _GROUPED,
    "gqa-decode": _GROUPED,
    "gqa-mixed": _GROUPED,
    "select-decode": {"deepgemm-bare": Peer("vllm", indexer.deepgemm_decode)},
    "select-prefill": {"deepgemm-bare": Peer("vllm", indexer.deepgemm_prefill)},
    "sparse-decode": {
        "flashmla-whole": Peer("vllm", flashmla.decode),
        "flashmla-bare": Peer("vllm", partial(flashmla.decode, bare=True)),
    },
    "sparse-prefill": {
        "flashmla-whole": Peer("vllm", flashmla.prefill),
        "flashmla-bare": Peer("vllm", partial(flashmla.prefill, bare=True)),
    },
}
NAMES = sorted({name for peers in PEERS.values() for name in peers})
