"""What the vendor's documents promise for Atlas A2 and A3. Each check returns why not, or None."""

from collections.abc import Sequence

import torch

import hal
from hal.plugins import QUANTISED, Cache

BLOCK = 128  # tokens in a kernel page: the one size that every document allows
MOST_REQUESTS = 4096
MOST_TOKENS = 1 << 20
MOST_HEADS = 256
MOST_GROUP = 64  # query heads on one key head
MOST_ELEMENTS = 2**31 - 1  # of one cache tensor
LATENT_DIMS = (512, 64)
MOST_LATENT_HEADS = 128
MOST_LATENT_QUERIES = 16  # of one request
COPY_UNIT = 32  # bytes

HALVES = (torch.bfloat16, torch.float16)
A2_AND_A3 = (*range(220, 226), *range(250, 256))  # values of get_soc_version()
ASCEND_310P = range(200, 206)


def unknown_chip(version: int) -> str | None:
    if version in ASCEND_310P:
        return "it is a 310P, which has no bfloat16, and other operators and cache layouts"
    if version not in A2_AND_A3:
        return f"its SoC version is {version}, and only Atlas A2 (910B) and A3 (910C) are known"
    return None


def impossible(spec: hal.Spec, dtype: torch.dtype, page_size: int) -> str | None:
    """Caches that are refused, and not left to the plain-torch kernels."""
    if not isinstance(spec, hal.Attention | hal.LatentAttention):
        return None
    if spec.cache_dtype in QUANTISED and spec.cache_dtype != torch.int8:
        return f"Atlas A2 and A3 cannot convert {spec.cache_dtype}; use torch.int8"
    other = paged(spec, dtype) if isinstance(spec, hal.Attention) else absorbed(spec, dtype)
    return blocks(page_size) if page_size > BLOCK and not other else None


def blocks(page_size: int) -> str | None:
    if page_size % BLOCK:
        return f"a page of {page_size} tokens is no multiple of the operators' {BLOCK}"
    return None


def step(requests: int, tokens: int) -> str | None:
    if requests > MOST_REQUESTS:
        return f"a step may need {requests} requests, and the operator takes {MOST_REQUESTS}"
    if tokens > MOST_TOKENS:
        return f"a step may have {tokens} tokens, and the operator takes {MOST_TOKENS}"
    return None


def fused(spec: hal.Attention | hal.RaggedAttention, dtype: torch.dtype) -> str | None:
    sizes = [(128, 128), (192, 128)]
    if isinstance(spec, hal.RaggedAttention) and spec.heads == spec.kv_heads:
        sizes.append((192, 192))
    if dtype != torch.bfloat16:
        return f"packed attention is documented for torch.bfloat16, not {dtype}"
    if (spec.head_dim, spec.out_dim) not in sizes:
        return f"key and value sizes {spec.head_dim, spec.out_dim} are not among {sizes}"
    if spec.heads > MOST_HEADS:
        return f"it has {spec.heads} heads, and the most is {MOST_HEADS}"
    if (group := spec.heads // spec.kv_heads) > MOST_GROUP:
        return f"{group} heads share a key head, and the most is {MOST_GROUP}"
    return None


def paged(spec: hal.Attention, dtype: torch.dtype) -> str | None:
    if spec.window is not None:
        return "the documents disagree on a window over packed rows, and drop it for one query"
    if spec.soft_cap is not None:
        return "the operator has no soft cap"
    return fused(spec, dtype) or _converted(spec.cache_dtype, dtype)


def absorbed(spec: hal.LatentAttention, dtype: torch.dtype) -> str | None:
    if dtype not in HALVES:
        return f"the operator takes torch.bfloat16 and torch.float16, not {dtype}"
    if (sizes := (spec.latent_dim, spec.rope_dim)) != LATENT_DIMS:
        return f"latent and rope sizes are {sizes}, and must be {LATENT_DIMS}"
    if spec.heads > MOST_LATENT_HEADS:
        return f"it has {spec.heads} heads, and the most is {MOST_LATENT_HEADS}"
    return _converted(spec.cache_dtype, dtype)


def _converted(cache_dtype: torch.dtype | None, dtype: torch.dtype) -> str | None:
    if cache_dtype not in (None, dtype):
        return f"in this layout the operator reads a cache of {dtype}, not {cache_dtype}"
    return None


def copies(parts: Sequence[hal.Part], page_size: int) -> str | None:
    """For the scatter and the gather."""
    for part in parts:
        if part.dtype not in (*HALVES, torch.int8):
            return f"the operator moves 16-bit floats and torch.int8, not {part.dtype}"
        if (size := part.bytes // page_size) % COPY_UNIT:
            return f"a token has {size} bytes, and the operator moves multiples of {COPY_UNIT}"
    return blocks(page_size)


def bound(caches: Sequence[Cache]) -> str | None:
    """For the tensors themselves, which are known only after the kernels are chosen."""
    for cache in caches:
        for name, part in cache.items():
            if not part.is_contiguous():
                return f"{name!r} has strides {part.stride()}, and must be contiguous"
            if part.numel() > MOST_ELEMENTS:
                return f"{name!r} has {part.numel()} elements, and the most is {MOST_ELEMENTS}"
    return None
