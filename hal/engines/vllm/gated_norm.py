"""The norm after Mamba2, in one launch.

For a norm over groups of channels, vLLM compiles two kernels that both read the output and its
gate. Its own fused kernel serves groups too.
"""

import torch
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.model_executor.layers.mamba.ops.layernorm_gated import rms_norm_gated

from hal.engines.vllm.overrides import extends_vllm


@torch.library.custom_op("hal::grouped_gated_norm", mutates_args=())
def _fused(x: Tensor, gate: Tensor, weight: Tensor, eps: float, group_size: int) -> Tensor:
    normed: Tensor = rms_norm_gated(
        x, weight, bias=None, z=gate, eps=eps, group_size=group_size, norm_before_gate=False
    )
    return normed


@_fused.register_fake
def _(x: Tensor, gate: Tensor, weight: Tensor, eps: float, group_size: int) -> Tensor:
    return torch.empty_like(x)


@Mixer2RMSNormGated.register_oot
@extends_vllm
class GatedNorm(Mixer2RMSNormGated):
    @override
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        whole_groups = self.n_groups > 1 and self.n_groups % self.tp_size == 0  # on each rank
        normed: Tensor
        if self.use_rms_norm and whole_groups and x.is_cuda:
            normed = _fused(x, gate, self.weight, self.variance_epsilon, self.group_size)
        else:
            normed = super().forward(x, gate)
        return normed


GatedNorm.name = Mixer2RMSNormGated.name  # which `custom_ops` knows, and registering has changed
