"""The vendor's fused attention over packed tokens, in hal's conventions."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

import hal

from .graphs import RECORDING, Lengths

MASK_SIZE = 2048  # whatever the lengths: the operator slides this one triangle over them
UNMASKED, BOTTOM_RIGHT_CAUSAL = 0, 3  # values of sparse_mode


@cache
def causal_mask(device: torch.device) -> Tensor:
    """One per device. A one hides a key."""
    with torch.inference_mode(False):
        return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8, device="cpu").triu_(1).to(device)


class Fused:
    """softmax(scale·q·kᵀ)·v for one shape of heads."""

    def __init__(self, driver: hal.Driver, kv_heads: int, value_dim: int, scale: float) -> None:
        self._driver, self._value_dim = driver, value_dim
        self._mask = causal_mask(driver.device)
        self._options = {
            "input_layout": "TND",
            "num_key_value_heads": kv_heads,
            "softmax_scale": scale,
        }

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        *,
        causal: bool,
        lse: bool,
        **more: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """out [T, H, Dv] and, if asked for, the vendor's LSE [T, H]: +inf without keys."""
        causal = causal and len(lengths.queries) < len(q)  # a lone query sees every key
        options = self._options | more
        options |= {
            "num_query_heads": q.shape[1],
            "sparse_mode": BOTTOM_RIGHT_CAUSAL if causal else UNMASKED,
            "atten_mask": self._mask if causal else None,
            "return_softmax_lse": lse,
        }
        inputs = q.contiguous(), k.contiguous(), v.contiguous()
        if graph := RECORDING.get():
            out, sums = graph.attend(inputs, lengths, options, self._value_dim)
        elif self._driver.capturing():
            raise hal.HalError(
                "a graph on Ascend freezes the rows' lengths: record it with Runtime.capture, "
                "which updates them before each replay"
            )
        else:
            out, sums = torch.ops.npu.npu_fused_infer_attention_score_v2(
                *inputs, **lengths.keywords(), **options
            )
        return out, sums[..., 0] if lse else None
