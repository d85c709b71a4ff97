"""The contract's layers at sizes that the libraries serve, and which library must serve what."""

from dataclasses import replace

import torch

import hal
from hal.conformance.harness.catalogue import MODEL_SIZED, STAND_INS
from hal.conformance.harness.layers import Latent, Paged

_PLAIN = MODEL_SIZED["attention"].spec
LAYERS = MODEL_SIZED | {
    "window": Paged(hal.Attention(2, 1, 128, window=7, soft_cap=2.0, sinks=True)),
    "attention-fp8": Paged(replace(_PLAIN, cache_dtype=torch.float8_e4m3fn), 0.75, 0.125),
    "mla-expand": Latent(hal.LatentAttention(2, 512, 192, 64, 256), expand=True),
    **{name: STAND_INS[name] for name in ("sparse", "sparse-latent", "sparse-fp8")},
}
SIZES = (64, 64), (128, 128), (256, 256), (192, 128)


def documented(subject, setup, cache):
    """Whether docs/cuda.md gives the library this job, stated apart from the driver's checks."""
    if getattr(setup.spec, "shard", None):
        return False
    spec, ragged = setup.spec, isinstance(setup.spec, hal.RaggedAttention)
    if setup.dtype == torch.float32:
        return False
    if isinstance(spec, hal.Attention) and (spec.chunk or spec.bidirectional):
        return False
    if any(stride % 16 for part in cache.values() for stride in part.stride()[:-1]):
        return False
    if subject.library == "flashmla":
        return _served_by_flashmla(setup, cache)
    stored = {part.dtype for part in cache.values()} - {setup.dtype}
    if subject.library == "flashinfer" and not ragged:
        if setup.device_lengths:
            return False
        if isinstance(spec, hal.Attention) and spec.head_dim % 128 == 0:
            stored -= {torch.float8_e5m2, subject.architecture == "sm_90" and torch.float8_e4m3fn}
    if subject.library == "trtllm" and not ragged:
        return not stored and _paged_by_trtllm(setup, cache)
    if isinstance(spec, hal.LatentAttention):
        return not stored and (spec.latent_dim, spec.rope_dim) == (512, 64)
    sizes = spec.head_dim, spec.out_dim
    if subject.library == "trtllm":
        return sizes in SIZES[1:]
    any_equal = subject.library == "fa3" and sizes[0] == sizes[1] and sizes[0] % 8 == 0
    return not stored and (any_equal or sizes in SIZES)


def _served_by_flashmla(setup, cache):
    spec = setup.spec
    sized = spec.heads in (64, 128) and (spec.head_dim, spec.out_dim) in ((576, 512), (512, 512))
    decodes = cache["k"].dtype == torch.uint8 and cache["k"].stride(1) == 656
    chooses = spec.shared_kv and spec.top_k and setup.dtype == torch.bfloat16
    return sized and chooses and (setup.role == "long" or decodes)


def _paged_by_trtllm(setup, cache):
    spec = setup.spec
    if isinstance(spec, hal.LatentAttention):
        sizes = spec.latent_dim, spec.rope_dim, setup.dtype
        return sizes == (512, 64, torch.bfloat16) and setup.page_size in (32, 64)
    plain = not (spec.window or spec.soft_cap) and cache["k"].stride() == cache["v"].stride()
    return plain and (spec.head_dim, spec.out_dim) in SIZES[:3] and setup.page_size in (16, 32, 64)
