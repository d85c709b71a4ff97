"""What the vendor's operators take on Atlas A2 and A3. Each check returns why not, or None."""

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
HEAD_UNIT = 16  # a head's size is a multiple of it
MOST_PACKED_SIZE, MOST_BATCHED_SIZE = 256, 512  # of a head
UNEQUAL_SIZES = (192, 128)  # the only keys and values that may differ
MOST_WIDTH = 65534  # heads times their size, in the batched layout
MOST_LONE_KEYS = 1 << 18  # of a request with one query, in the batched layout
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
    if isinstance(spec, hal.Attention):
        served = not paged(spec, dtype) or not (spec.chunk or batched(spec, dtype))
        served = served and not spec.bidirectional
    else:
        served = not absorbed(spec, dtype)
    return blocks(page_size) if page_size > BLOCK and served else None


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


def one_query(context: int) -> str | None:
    if context > MOST_LONE_KEYS:
        return f"the context is {context}, and a batched query sees at most {MOST_LONE_KEYS} keys"
    return None


def packed(spec: hal.Attention | hal.RaggedAttention, dtype: torch.dtype) -> str | None:
    if (spec.head_dim, spec.out_dim) == UNEQUAL_SIZES:
        return _halves(dtype) or _heads(spec)
    return _halves(dtype) or _heads(spec) or _sizes(spec, HEAD_UNIT, MOST_PACKED_SIZE)


def paged(spec: hal.Attention, dtype: torch.dtype) -> str | None:
    if spec.chunk is not None and spec.chunk % BLOCK:
        return f"a chunk of {spec.chunk} tokens does not end with one of the blocks of {BLOCK}"
    return _soft_cap(spec) or packed(spec, dtype) or _converted(spec.cache_dtype, dtype)


def batched(spec: hal.Attention, dtype: torch.dtype) -> str | None:
    if reason := _soft_cap(spec) or _halves(dtype) or _heads(spec):
        return reason
    if spec.window is not None:
        return "in the batched layout the operator drops the window of a lone query"
    if (width := spec.heads * spec.head_dim) > MOST_WIDTH:
        return f"a token's queries have {width} elements, and the most is {MOST_WIDTH}"
    if spec.cache_dtype == torch.int8:
        return _sizes(spec, COPY_UNIT, MOST_BATCHED_SIZE)
    return _sizes(spec, HEAD_UNIT, MOST_BATCHED_SIZE) or _converted(spec.cache_dtype, dtype)


def absorbed(spec: hal.LatentAttention, dtype: torch.dtype) -> str | None:
    if reason := _halves(dtype):
        return reason
    if (sizes := (spec.latent_dim, spec.rope_dim)) != LATENT_DIMS:
        return f"latent and rope sizes are {sizes}, and must be {LATENT_DIMS}"
    if spec.heads > MOST_LATENT_HEADS:
        return f"it has {spec.heads} heads, and the most is {MOST_LATENT_HEADS}"
    return _converted(spec.cache_dtype, dtype)


def _halves(dtype: torch.dtype) -> str | None:
    if dtype not in HALVES:
        return f"the operator takes torch.bfloat16 and torch.float16, not {dtype}"
    return None


def _soft_cap(spec: hal.Attention) -> str | None:
    return None if spec.soft_cap is None else "the operator has no soft cap"


def _heads(spec: hal.Attention | hal.RaggedAttention) -> str | None:
    if spec.heads > MOST_HEADS:
        return f"it has {spec.heads} heads, and the most is {MOST_HEADS}"
    if (group := spec.heads // spec.kv_heads) > MOST_GROUP:
        return f"{group} heads share a key head, and the most is {MOST_GROUP}"
    return None


def _sizes(spec: hal.Attention | hal.RaggedAttention, unit: int, most: int) -> str | None:
    if spec.head_dim != spec.out_dim:
        return f"keys have size {spec.head_dim} and values {spec.out_dim}, which must be equal"
    if spec.head_dim % unit or spec.head_dim > most:
        return f"the head size is {spec.head_dim}, and must be a multiple of {unit} up to {most}"
    return None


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
