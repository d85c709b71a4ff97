"""Kimi Linear's MLA, which is not vLLM's common layer and would write the cache itself."""

from torch import Tensor
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention

from hal.engines.vllm.attention import LatentLayer
from hal.engines.vllm.backend import current_step
from hal.engines.vllm.overrides import extends_vllm
from hal.engines.vllm.refusals import refusal


@extends_vllm
class KimiLatent(LatentLayer, MultiHeadLatentAttention):
    @override
    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        self.impl.process_weights_after_loading(self.act_dtype)

    @eager_break_during_capture
    @override
    def _attention(
        self,
        positions: Tensor,  # for the rotation that is refused below
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        attn_out: Tensor,
        layer_name: str,
    ) -> None:
        if self.rotary_emb is not None:
            raise refusal(f"layer {layer_name!r}, which rotates its keys as it caches them")
        if (step := current_step(layer_name)) is None:
            attn_out.zero_()
        else:
            self.impl.attend(step, q, kv_c_normed, k_pe, attn_out)
