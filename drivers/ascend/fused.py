"""The vendor's fused attention, in hal's conventions."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal

from .graphs import RECORDING, Lengths
from .limits import BLOCK

MASK_SIZE = 2048  # whatever the lengths: the operator slides this one triangle over them
UNMASKED, BOTTOM_RIGHT_CAUSAL, BAND = 0, 3, 4  # values of sparse_mode


class Result(NamedTuple):
    out: Tensor  # [tokens, heads, value size]
    lse: Tensor | None  # [tokens, heads], if asked for: +inf for a query without keys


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
        self._options = {"num_key_value_heads": kv_heads, "softmax_scale": scale}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        *,
        causal: bool,
        lse: bool,
        window: int | None = None,
        block_table: Tensor | None = None,
        **more: Any,
    ) -> Result:
        """`q` is packed, [tokens, heads, D], or batched, [requests, tokens, heads, D]."""
        packed = q.dim() == 3
        causal = causal and len(lengths.queries) < q.shape[:-2].numel()  # a lone query sees all
        options = self._options | more | self._masking(causal, window)
        options |= {
            "input_layout": "TND" if packed else "BSND",
            "num_query_heads": q.shape[-2],
            "return_softmax_lse": lse,
        }
        if block_table is not None:
            options |= {"block_table": block_table, "block_size": BLOCK}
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
        if packed:
            return Result(out, sums[..., 0] if lse else None)
        return Result(out.flatten(0, 1), sums[..., 0].mT.flatten(0, 1) if lse else None)

    def _masking(self, causal: bool, window: int | None) -> dict[str, Any]:
        if window is not None:  # even for lone queries; `pre_tokens` leaves out the query's own key
            return {
                "sparse_mode": BAND,
                "atten_mask": self._mask,
                "pre_tokens": window - 1,
                "next_tokens": 0,
            }
        if causal:
            return {"sparse_mode": BOTTOM_RIGHT_CAUSAL, "atten_mask": self._mask}
        return {"sparse_mode": UNMASKED}
