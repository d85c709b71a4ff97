"""FlashAttention-3's forward operator, from its own package or from the build in vLLM's wheel."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .library import load_from_vllm

NOT_INSTALLED = "FlashAttention-3 is not installed, by itself (flash_attn_3) or in vLLM's wheel"
USED = (
    "q",
    "k",
    "v",
    "q_v",
    "out",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_k",
    "max_seqlen_q",
    "max_seqlen_k",
    "page_table",
    "leftpad_k",
    "softmax_scale",
    "is_causal",
    "softcap",
    "window_size_left",
    "window_size_right",
    "num_splits",
)
NEUTRAL = {  # for a schema without defaults
    "window_size_left": -1,
    "window_size_right": -1,
    "attention_chunk": 0,
    "softcap": 0.0,
    "is_rotary_interleaved": False,
    "sm_margin": 0,
    "cp_world_size": 1,
    "cp_rank": 0,
}


class Forward:
    """The builds order their arguments differently, so calls name them."""

    def __init__(self, operator: Any) -> None:
        self._operator, self._arguments = operator, {}
        for argument in operator._schema.arguments:
            name, optional = argument.name, isinstance(argument.type, torch.OptionalType)
            if not (name in USED or name in NEUTRAL or optional or argument.has_default_value()):
                raise TypeError(f"{operator} needs the argument {name}, which hal does not know")
            self._arguments[name] = NEUTRAL.get(name, argument.default_value)
        if missing := [name for name in USED if name not in self._arguments]:
            raise TypeError(f"{operator} is too old to take {', '.join(missing)}")

    def __call__(self, arguments: dict[str, Any]) -> Tensor:
        """Fills `out`, and returns the LSE in base e, as [tokens, heads]."""
        lse: Tensor = self._operator(*(self._arguments | arguments).values())[1]
        return lse.T


def _standalone() -> Any:
    if not hasattr(torch.ops.flash_attn_3, "fwd") and find_spec("flash_attn_3"):
        import_module("flash_attn_3._C")
    return torch.ops.flash_attn_3


def _from_vllm() -> Any:
    if not hasattr(torch.ops._vllm_fa3_C, "fwd"):
        load_from_vllm("vllm_flash_attn/_vllm_fa3_C*.so")
    return torch.ops._vllm_fa3_C


@cache
def load() -> Forward | str:
    """The operator, or why there is none."""
    reasons = []
    for source, find in ("vLLM's build", _from_vllm), ("flash_attn_3", _standalone):
        try:
            if hasattr(operators := find(), "fwd"):
                return Forward(operators.fwd.default)
        except (ImportError, OSError, TypeError, ValueError) as error:
            reasons.append(f"{source} cannot be used: {error.__cause__ or error}")
    return "; ".join(reasons) or NOT_INSTALLED
