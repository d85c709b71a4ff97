"""A mixture of experts in plain torch, one expert at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


def _gated(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def _gpt_oss(x: Tensor) -> Tensor:
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": _gated(silu),
    "gelu": _gated(gelu),
    "gelu_tanh": _gated(lambda x: gelu(x, approximate="tanh")),
    "swigluoai": _gpt_oss,
}


class Experts(CPUUnquantizedExperts):
    output_alignment = 1

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in ACTIVATIONS

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights stay as they were loaded, and are not packed."""
        if layer.activation.value != "swigluoai" and getattr(layer, "swiglu_limit", None):
            raise NotImplementedError("experts with a clamped activation do not run on a CPU")

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **for_other_kernels: Any,
    ) -> None:
        chosen = topk_ids if expert_map is None else expert_map[topk_ids]
        total = torch.zeros_like(output, dtype=torch.float32)
        for expert in range(len(w1)):
            tokens, ranks = torch.nonzero(chosen == expert, as_tuple=True)
            first, second = (b if b is None else b[expert] for b in (self.w1_bias, self.w2_bias))
            inner = ACTIVATIONS[activation.value](linear(hidden_states[tokens], w1[expert], first))
            y = linear(inner, w2[expert], second).float()
            if not apply_router_weight_on_input:
                y *= topk_weights[tokens, ranks, None]
            total.index_add_(0, tokens, y)
        output.copy_(total)
