"""FlashMLA's two sparse operators, from the build in vLLM's wheel or from its own package.

Each returns the output and an LSE [tokens, heads] in base e, which leaves out the sink and is +inf
for a token without keys. The output is `out` only if the build takes one.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .library import load_from_vllm

NOT_INSTALLED = "FlashMLA is not installed, by itself (flash_mla) or in vLLM's wheel"
VALUE_DIM = 512


class Operands(NamedTuple):
    q: Tensor  # [tokens, heads, D]
    keys: Tensor  # pages of records for decode, and [places, 1, D] for prefill
    locations: Tensor  # [tokens, 1, places]
    lengths: Tensor  # [tokens]: only prefill can stop there
    scale: float
    sinks: Tensor | None
    out: Tensor | None


class Operators(Protocol):
    def decode(self, given: Operands, schedule: Any) -> tuple[Tensor, Tensor, Any]:
        """Also returns the schedule, which serves any call with as many tokens. Given None, it
        makes one on the device."""

    def prefill(self, given: Operands) -> tuple[Tensor, Tensor]: ...


class InVllm:
    def __init__(self, namespace: Any) -> None:
        self._decode = namespace.sparse_decode_fwd.default
        self._prefill = namespace.sparse_prefill_fwd.default

    def decode(self, given: Operands, schedule: Any) -> tuple[Tensor, Tensor, Any]:
        parts, splits = schedule or (None, None)
        out, lse, *schedule = self._decode(
            q=given.q[:, None],
            kv=given.keys,
            indices=given.locations,
            topk_length=None,
            attn_sink=given.sinks,
            tile_scheduler_metadata=parts,
            num_splits=splits,
            extra_kv=None,
            extra_indices=None,
            extra_topk_length=None,
            d_v=VALUE_DIM,
            sm_scale=given.scale,
            out_=None if given.out is None else given.out[:, None],
        )
        return out[:, 0], lse[..., 0], schedule

    def prefill(self, given: Operands) -> tuple[Tensor, Tensor]:
        out, _, lse = self._prefill(**_for_prefill(given), out_=given.out)
        return out, lse


class Standalone:
    def __init__(self, package: Any) -> None:
        self._decode, self._prefill = package.flash_mla_with_kvcache, package.flash_mla_sparse_fwd
        self._new_schedule = package.get_mla_metadata

    def decode(self, given: Operands, schedule: Any) -> tuple[Tensor, Tensor, Any]:
        schedule = schedule or self._new_schedule()[0]
        out, lse = self._decode(
            q=given.q[:, None],
            k_cache=given.keys,
            block_table=None,
            cache_seqlens=None,
            head_dim_v=VALUE_DIM,
            tile_scheduler_metadata=schedule,
            softmax_scale=given.scale,
            is_fp8_kvcache=True,
            indices=given.locations,
            attn_sink=given.sinks,
        )
        return out[:, 0], lse[..., 0], schedule

    def prefill(self, given: Operands) -> tuple[Tensor, Tensor]:
        out, _, lse = self._prefill(**_for_prefill(given))
        return out, lse


def _for_prefill(given: Operands) -> dict[str, Any]:
    """The arguments that both builds take."""
    return {
        "q": given.q,
        "kv": given.keys,
        "indices": given.locations,
        "sm_scale": given.scale,
        "d_v": VALUE_DIM,
        "attn_sink": given.sinks,
        "topk_length": given.lengths,
    }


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
