"""FlashMLA's two sparse operators, from the build in vLLM's wheel or from its own package.

Each returns the output and an LSE [tokens, heads] in base e, which leaves out the sink and is +inf
for a token without keys. The output is `out` only if the build takes one.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from .library import load_from_vllm

NOT_INSTALLED = "FlashMLA is not installed, by itself (flash_mla) or in vLLM's wheel"
VALUE_DIM = 512


class Operators(Protocol):
    def decode(
        self, q: Tensor, records: Tensor, locations: Tensor, scale: float, sinks: Tensor | None,
        out: Tensor | None, schedule: Any,
    ) -> tuple[Tensor, Tensor, Any]:  # fmt: skip
        """Also returns the schedule, which serves any call with as many tokens. Given None, it
        makes one on the device."""

    def prefill(
        self, q: Tensor, keys: Tensor, locations: Tensor, scale: float, sinks: Tensor | None,
        out: Tensor | None, lengths: Tensor,
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip


class InVllm:
    def __init__(self, namespace: Any) -> None:
        self._decode = namespace.sparse_decode_fwd.default
        self._prefill = namespace.sparse_prefill_fwd.default

    def decode(
        self, q: Tensor, records: Tensor, locations: Tensor, scale: float, sinks: Tensor | None,
        out: Tensor | None, schedule: Any,
    ) -> tuple[Tensor, Tensor, Any]:  # fmt: skip
        parts, splits = schedule or (None, None)
        found, lse, *schedule = self._decode(
            q=q[:, None],
            kv=records,
            indices=locations,
            topk_length=None,
            attn_sink=sinks,
            tile_scheduler_metadata=parts,
            num_splits=splits,
            extra_kv=None,
            extra_indices=None,
            extra_topk_length=None,
            d_v=VALUE_DIM,
            sm_scale=scale,
            out_=None if out is None else out[:, None],
        )
        return found[:, 0], lse[..., 0], schedule

    def prefill(
        self, q: Tensor, keys: Tensor, locations: Tensor, scale: float, sinks: Tensor | None,
        out: Tensor | None, lengths: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        found, _, lse = self._prefill(
            q, keys, locations, scale, VALUE_DIM, attn_sink=sinks, topk_length=lengths, out_=out
        )
        return found, lse


class Standalone:
    def __init__(self, package: Any) -> None:
        self._decode, self._prefill = package.flash_mla_with_kvcache, package.flash_mla_sparse_fwd
        self._new_schedule = package.get_mla_metadata

    def decode(
        self, q: Tensor, records: Tensor, locations: Tensor, scale: float, sinks: Tensor | None,
        out: Tensor | None, schedule: Any,
    ) -> tuple[Tensor, Tensor, Any]:  # fmt: skip
        schedule = schedule or self._new_schedule()[0]
        found, lse = self._decode(
            q=q[:, None],
            k_cache=records,
            block_table=None,
            cache_seqlens=None,
            head_dim_v=VALUE_DIM,
            tile_scheduler_metadata=schedule,
            softmax_scale=scale,
            is_fp8_kvcache=True,
            indices=locations,
            attn_sink=sinks,
        )
        return found[:, 0], lse[..., 0], schedule

    def prefill(
        self, q: Tensor, keys: Tensor, locations: Tensor, scale: float, sinks: Tensor | None,
        out: Tensor | None, lengths: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        found, _, lse = self._prefill(
            q, keys, locations, scale, VALUE_DIM, attn_sink=sinks, topk_length=lengths
        )
        return found, lse


def _from_vllm() -> Operators | None:
    if not hasattr(torch.ops._flashmla_C, "sparse_decode_fwd"):
        load_from_vllm("_flashmla_C*.so")
    found = hasattr(torch.ops._flashmla_C, "sparse_decode_fwd")
    return InVllm(torch.ops._flashmla_C) if found else None


def _standalone() -> Operators | None:
    return Standalone(import_module("flash_mla")) if find_spec("flash_mla") else None


@cache
def load() -> Operators | str:
    """The operators, or why there are none."""
    reasons = []
    for source, find in ("vLLM's build", _from_vllm), ("flash_mla", _standalone):
        try:
            if operators := find():
                return operators
        except (AttributeError, ImportError, OSError, ValueError) as error:
            reasons.append(f"{source} cannot be used: {error.__cause__ or error}")
    return "; ".join(reasons) or NOT_INSTALLED
