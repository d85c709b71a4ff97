"""The peers' attention kernels, each called as its engine calls it, without the cache write."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hal.bench.draw import Draw
from hal.bench.floor import LATENT, ROPE
from hal.bench.peers.state import Call
from hal.bench.workloads import Workload

BF16 = torch.bfloat16
MLA_SCALE = 192**-0.5


class Pages:
    """Shuffled pages, as a padded table and in FlashInfer's flat form."""

    def __init__(self, w: Workload, draw: Draw) -> None:
        self.size = w.shape["page"]
        counts = [-(-keys // self.size) for keys in w.keys]
        self.count = sum(counts) + 1
        self.flat, self.bounds = draw.shuffled(sum(counts)), draw.starts(counts)
        self.table = torch.nn.utils.rnn.pad_sequence(list(self.flat.split(counts)), True)
        self.lengths, self.starts = draw.ints(w.keys), draw.starts(w.new)
        self.last = (self.lengths - 1) % self.size + 1


def _workspace(draw: Draw) -> Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=draw.device)


def _fa3(*args: Any, **named: Any) -> Call:
    ops = import_module("vllm.vllm_flash_attn.flash_attn_interface")
    return partial(ops.flash_attn_varlen_func, *args, **named, fa_version=3)


def _expanded(w: Workload, draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
    h, qk, dv, keys = w.shape["heads"], w.shape["qk"], w.shape["v"], sum(w.keys)
    return draw.normal(sum(w.new), h, qk), draw.normal(keys, h, qk), draw.normal(keys, h, dv)


def fa3_expanded(w: Workload, draw: Draw) -> Call:
    lengths = max(w.new), draw.starts(w.new), max(w.keys), draw.starts(w.keys)
    return _fa3(*_expanded(w, draw), *lengths, causal=w.phase == "prefill", return_softmax_lse=True)


def cudnn_expanded(w: Workload, draw: Draw) -> Call:
    q, k, v = (x.unflatten(0, (len(w.new), -1)).transpose(1, 2) for x in _expanded(w, draw))
    causal = w.phase == "prefill"

    def call() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return call


def flashinfer_expanded(w: Workload, draw: Draw) -> Call:
    wrapper = import_module("flashinfer").BatchPrefillWithRaggedKVCacheWrapper
    q, k, v = _expanded(w, draw)
    h, qk, dv = w.shape["heads"], w.shape["qk"], w.shape["v"]
    op = wrapper(_workspace(draw), backend="fa3")
    starts = draw.starts(w.new), draw.starts(w.keys)
    op.plan(*starts, h, h, qk, head_dim_vo=dv, causal=w.phase == "prefill", q_data_type=BF16)
    return lambda: op.run(q, k, v, return_lse=True)


def _absorbed(w: Workload, draw: Draw) -> tuple[Pages, Tensor, Tensor]:
    p = Pages(w, draw)
    q = draw.normal(len(w.new), w.shape["heads"], LATENT + ROPE)
    return p, q, draw.normal(p.count, p.size, 1, LATENT + ROPE)


def flashmla_absorbed(w: Workload, draw: Draw) -> Call:
    ops = import_module("vllm.third_party.flashmla.flash_mla_interface")
    p, q, cache = _absorbed(w, draw)
    plan, _ = ops.get_mla_metadata()
    return lambda: ops.flash_mla_with_kvcache(q[:, None], cache, p.table, p.lengths, LATENT, plan)


def fa3_absorbed(w: Workload, draw: Draw) -> Call:
    p, q, cache = _absorbed(w, draw)
    args = q[..., LATENT:], cache[..., LATENT:], cache[..., :LATENT], 1, p.starts, max(w.keys)
    paging = {"seqused_k": p.lengths, "block_table": p.table}
    return _fa3(*args, q_v=q[..., :LATENT], **paging, softmax_scale=MLA_SCALE, causal=True)


def flashinfer_absorbed(w: Workload, draw: Draw) -> Call:
    wrapper = import_module("flashinfer.mla").BatchMLAPagedAttentionWrapper
    p, q, cache = _absorbed(w, draw)
    op = wrapper(_workspace(draw), backend="fa3")
    sizes = w.shape["heads"], LATENT, ROPE, p.size
    op.plan(p.starts, p.bounds, p.flat, p.lengths, *sizes, False, MLA_SCALE, BF16, BF16)
    latent, rope = cache[:, :, 0, :LATENT], cache[:, :, 0, LATENT:]
    return lambda: op.run(q[..., :LATENT], q[..., LATENT:], latent, rope)


def vllm_absorbed(w: Workload, draw: Draw) -> Call:
    attend = import_module("vllm.v1.attention.ops.triton_decode_attention").decode_attention_fwd
    p, q, cache = _absorbed(w, draw)
    rows, h, splits = len(w.new), w.shape["heads"], 8
    out, lse = draw.normal(rows, h, LATENT), draw.normal(rows, h)
    parts = draw.normal(rows, h, splits, LATENT + 1, dtype=torch.float32)
    one = torch.ones((), device=draw.device)
    rest = p.table, p.lengths, parts, splits, MLA_SCALE, p.size, 0.0, one, one
    return lambda: attend(q, cache, cache[..., :LATENT], out, lse, *rest, is_mla=True)


def _grouped(w: Workload, draw: Draw) -> tuple[Pages, Tensor, Tensor, Tensor, Tensor]:
    p, d = Pages(w, draw), w.shape["dim"]
    q = draw.normal(sum(w.new), w.shape["heads"], d)
    k, v = (draw.normal(p.count, p.size, w.shape["kv_heads"], d) for _ in range(2))
    return p, q, k, v, torch.empty_like(q)


def flashinfer_grouped(w: Workload, draw: Draw, backend: str) -> Call:
    wrapper = import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper
    p, q, k, v, out = _grouped(w, draw)
    op = wrapper(_workspace(draw), backend=backend)
    sizes = w.shape["heads"], w.shape["kv_heads"], w.shape["dim"], p.size
    op.plan(p.starts, p.bounds, p.flat, p.last, *sizes, causal=True, q_data_type=BF16)
    return lambda: op.run(q, (k, v), out=out)


def fa3_grouped(w: Workload, draw: Draw) -> Call:
    p, q, k, v, out = _grouped(w, draw)
    paging = {"seqused_k": p.lengths, "block_table": p.table}
    return _fa3(q, k, v, max(w.new), p.starts, max(w.keys), **paging, causal=True, out=out)


def vllm_grouped(w: Workload, draw: Draw) -> Call:
    attend = import_module("vllm.v1.attention.ops.triton_unified_attention").unified_attention
    p, q, k, v, out = _grouped(w, draw)
    h, d, rows, segments = w.shape["heads"], w.shape["dim"], 128 // w.shape["kv_heads"], 16
    tails: list[tuple[int, ...]] = [(d,), (), ()]
    scratch = [draw.normal(rows, h, segments, *tail, dtype=torch.float32) for tail in tails]
    lengths = p.starts, max(w.new), p.lengths, max(w.keys)
    options = d**-0.5, True, (-1, -1), p.table, 0.0, None, None, None
    return lambda: attend(q, k, v, out, *lengths, *options, rows, segments, *scratch)
