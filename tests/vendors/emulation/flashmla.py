"""FlashMLA's sparse operators on sm_90, as vLLM's wheel and its own package have them."""

import contextlib
import inspect
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch
from hal_drivers.cuda import flashmla_library
from hal_drivers.cuda.flashmla_triton import AroundFlashMla

from .device import assert_ints, assert_vectors, launch

SCHEMAS = {  # of vLLM 0.36.0
    "sparse_decode_fwd": (
        "(Tensor q, Tensor kv, Tensor indices, Tensor? topk_length, Tensor? attn_sink, "
        "Tensor(a)? tile_scheduler_metadata, Tensor(b)? num_splits, Tensor? extra_kv, "
        "Tensor? extra_indices, Tensor? extra_topk_length, int d_v, float sm_scale, "
        "Tensor(c!)? out_=None, bool enable_batch_invariant=False) "
        "-> (Tensor(c!), Tensor, Tensor(a)?, Tensor(b)?)"
    ),
    "sparse_prefill_fwd": (
        "(Tensor q, Tensor kv, Tensor indices, float sm_scale, int d_v, Tensor? attn_sink, "
        "Tensor? topk_length, Tensor(a!)? out_) -> Tensor[]"
    ),
}
SCHEDULED = []  # the tokens of each call that had to make its schedule


def _attend(q, keys, valid, scale, sinks, out):
    """The LSE leaves out the sink. A token without keys gets +inf, and here anything as output."""
    assert q.dtype == torch.bfloat16 and q.shape[1] in (64, 128)
    assert_vectors(q)
    with torch.autocast("cpu", enabled=False):
        keys = keys.float().masked_fill(~valid[..., None], 0)
        scores = (q.float() @ keys.mT * scale).masked_fill(~valid[:, None], -torch.inf)
        lse, found = scores.logsumexp(-1), scores.softmax(-1) @ keys[..., :512]
    if sinks is not None:
        assert sinks.dtype == torch.float32 and sinks.is_contiguous()
        found *= torch.sigmoid(lse - sinks)[..., None]
    if out is None:
        out = torch.empty_like(found, dtype=q.dtype)
    assert out.is_contiguous() and out.shape == found.shape and out.dtype == q.dtype
    return out.copy_(found), lse.masked_fill(~valid.any(1, keepdim=True), torch.inf)


def sparse_decode_fwd(
    q, kv, indices, topk_length, attn_sink, tile_scheduler_metadata, num_splits, extra_kv,
    extra_indices, extra_topk_length, d_v, sm_scale, out_=None, enable_batch_invariant=False,
):  # fmt: skip
    assert topk_length is extra_kv is extra_indices is extra_topk_length is None
    assert q.shape[1:2] + q.shape[3:] == (1, 576) and d_v == 512 and not enable_batch_invariant
    assert kv.dtype == torch.uint8 and kv.shape[2:] == (1, 656) and kv.stride(1) == 656
    assert indices.dtype == torch.int32 and indices.shape[:2] == q.shape[:2]
    assert indices.shape[2] % 64 == 0 and kv.stride(0) < 2**31
    assert_vectors(kv, indices)
    if tile_scheduler_metadata is None:
        SCHEDULED.append(len(q))
        tile_scheduler_metadata = torch.zeros(66, 8, dtype=torch.int32)
        num_splits = torch.zeros(len(q) + 1, dtype=torch.int32)
    assert len(num_splits) == len(q) + 1
    places = indices[:, 0].long()
    assert ((places >= -1) & (places < kv.shape[0] * kv.shape[1])).all(), "only -1 is padding"
    records = kv[places // kv.shape[1], places % kv.shape[1], 0]
    narrow, scales, rope = (x.contiguous() for x in records.split([512, 16, 128], -1))
    narrow = narrow.view(torch.float8_e4m3fn).float().unflatten(-1, (4, 128))
    narrow = (narrow * scales.view(torch.float32)[..., None]).flatten(-2)
    keys = torch.cat([narrow.bfloat16(), rope.view(torch.bfloat16)], -1)
    out = None if out_ is None else out_[:, 0]
    out, lse = _attend(q[:, 0], keys, places != -1, sm_scale, attn_sink, out)
    return out[:, None], lse[..., None], tile_scheduler_metadata, num_splits


def sparse_prefill_fwd(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, out_):
    assert kv.dtype == q.dtype and kv.shape[1:] == (1, q.shape[2]) and len(kv) < 2**31
    assert q.shape[2] in (512, 576) and d_v == 512
    assert indices.dtype == torch.int32 and indices.shape[:2] == (len(q), 1)
    assert indices.shape[2] % 128 == 0 and len(topk_length) == len(q)
    assert_vectors(kv, indices)
    assert_ints(topk_length)
    places = indices[:, 0].long()
    valid = (places >= 0) & (places < len(kv))
    valid &= torch.arange(places.shape[1]) < topk_length[:, None]
    out, lse = _attend(q, kv[places * valid, 0], valid, sm_scale, attn_sink, out_)
    return [out, torch.full_like(lse, torch.nan), lse]


def get_mla_metadata():
    return SimpleNamespace(tile_scheduler_metadata=None, num_splits=None), None


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None,
    softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, attn_sink=None,
):  # fmt: skip
    assert is_fp8_kvcache and not causal and num_splits is None
    own = tile_scheduler_metadata
    attend = torch.ops.flash_mla.sparse_decode_fwd
    out, lse, own.tile_scheduler_metadata, own.num_splits = attend(
        q, k_cache, indices, None, attn_sink, own.tile_scheduler_metadata, own.num_splits,
        None, None, None, head_dim_v, softmax_scale,
    )  # fmt: skip
    return out, lse


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
    attend = torch.ops.flash_mla.sparse_prefill_fwd
    return attend(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, None)


def _package():
    package = ModuleType("flash_mla")
    package.__spec__ = ModuleSpec("flash_mla", None)
    for function in get_mla_metadata, flash_mla_with_kvcache, flash_mla_sparse_fwd:
        setattr(package, function.__name__, function)
    return package


@contextlib.contextmanager
def installed(build, **replaced):
    """Both builds get operators, since an emulated graph takes each as one node."""
    own = {name: launch(getattr(AroundFlashMla, name)) for name in ("locate", "unpack", "finish")}
    with (
        torch.library._scoped_library(build, "FRAGMENT") as library,
        pytest.MonkeyPatch.context() as patches,
    ):
        for function in sparse_decode_fwd, sparse_prefill_fwd:
            name = function.__name__
            library.define(name + SCHEMAS[name])
            library.impl(name, replaced.get(name, function), "CPU")
        for name, launched in own.items():  # our own kernels, which the interpreter runs
            patches.setattr(AroundFlashMla, name, launched)
        patches.setattr(flashmla_library, "load", inspect.unwrap(flashmla_library.load))
        if build == "flash_mla":
            patches.setitem(sys.modules, "flash_mla", _package())
            patches.setitem(sys.modules, "vllm", None)
        yield
