"""Layers with a recurrent state. They keep vLLM's projections and norms, and call hal between."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.linear.bailing_linear_attn import BailingMoELinearAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

import hal
from hal.engines.vllm.backend import Backend, Planned, current_step
from hal.engines.vllm.refusals import refusal

PART_ALIGN = 128  # bytes


class StateBackend(Backend):
    @classmethod
    def is_ssm(cls) -> bool:
        return True


class StateLayer(MambaBase):
    """To vLLM its state is one block of bytes. The parts of hal's slots lie in it side by side."""

    slot_bytes = 0  # until `lay_out`

    @abstractmethod
    def specs(self) -> dict[str, hal.Spec]:
        """The layer's mixers, by their names in the runtime."""

    def lay_out(self, layouts: dict[str, dict[str, hal.Part]]) -> None:
        self._places = []
        self.slot_bytes = 0
        for mixer, parts in layouts.items():
            for name, part in parts.items():
                self._places.append((mixer, name, part, self.slot_bytes))
                self.slot_bytes += part.bytes + -part.bytes % PART_ALIGN

    def caches(self) -> dict[str, dict[str, Tensor]]:
        caches: dict[str, dict[str, Tensor]] = {}
        for mixer, name, part, at in self._places:
            flat = self.kv_cache[0][:, at : at + part.bytes].view(part.dtype)
            caches.setdefault(mixer, {})[name] = flat.unflatten(1, part.shape)
        return caches

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        """Drafts live in the slot's ring, so they take no blocks of their own."""
        spec = MambaBase.get_kv_cache_spec(self, vllm_config)
        block = {"shapes": ((self.slot_bytes,),), "dtypes": (torch.int8,)}
        return replace(spec, **block, num_speculative_blocks=0)

    def get_prefill_checkpoint_alignment(self) -> None:
        """None has vLLM end a chunk wherever it wants to keep a state."""

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = (kv_cache[:, 0, 0],)

    def get_attn_backend(self) -> type[Backend]:
        return StateBackend

    def _convolution(self, activation: str) -> hal.CausalConv:
        channels, _, width = self.conv1d.weight.shape
        return hal.CausalConv(channels, width, "silu" if activation == "swish" else activation)


@MambaMixer2.register_oot
class Mamba2(StateLayer, MambaMixer2):
    def specs(self) -> dict[str, hal.Spec]:
        # vLLM's own kernels leave the limit out, and then disagree with transformers.
        limit = getattr(self.model_config.hf_text_config, "time_step_limit", None)
        low, high = limit or (0, math.inf)
        return {
            f"{self.prefix}.conv": self._convolution(self.activation),
            self.prefix: hal.Mamba2(
                heads=self.num_heads // self.tp_size,
                head_dim=self.head_dim,
                state_size=self.ssm_state_size,
                groups=self.n_groups // self.tp_size,
                dt_limit=(float(low), float(high)),
                state_dtype=self.get_state_dtype()[-1],
            ),
        }

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        sizes = self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size
        _, mixed, dt = projected_states.split(sizes, -1)
        if (step := current_step(self.prefix)) is None:
            torch.empty_like(mixed)  # for vLLM's memory profile: the convolution's output
            output.zero_()
            return
        weight, bias = self.conv1d.weight[:, 0], self.conv1d.bias
        mixed = step.causal_conv(f"{self.prefix}.conv", mixed, weight, bias)
        x, B, C = self.split_hidden_states_B_C_fn(mixed)
        x, out = (tensor.unflatten(1, (-1, self.head_dim)) for tensor in (x, output))
        B, C = (tensor.unflatten(1, (-1, self.ssm_state_size)) for tensor in (B, C))
        step.mamba2(self.prefix, x, dt, self.A, B, C, D=self.D, dt_bias=self.dt_bias, out=out)


@BailingMoELinearAttention.register_oot
class Lightning(StateLayer, BailingMoELinearAttention):
    def specs(self) -> dict[str, hal.Spec]:
        if self.model_config.dtype == torch.float16:
            raise refusal("lightning attention in float16, where its output can overflow")
        size, stored = self.head_dim, self.get_state_dtype()[-1]
        return {self.prefix: hal.LinearAttention(self.tp_heads, size, size, state_dtype=stored)}

    def _decode_infer(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: None, planned: Planned
    ) -> Tensor:
        """vLLM sends every row here, in float32, with q already scaled."""
        q, k, v = (tensor.to(self.model_config.dtype) for tensor in (q, k, v))
        y = planned.step.linear_attention(self.prefix, q, k, v, self.tp_slope.flatten())
        return y.flatten(1).float()


@QwenGatedDeltaNetAttention.register_oot
class GatedDelta(StateLayer, QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Only this form, which is plain torch, leaves the whole mixer to `_forward_core`.
        self._forward_method, self.enable_fused_gdn_spec_decode = self.forward_cuda, False

    def specs(self) -> dict[str, hal.Spec]:
        return {
            f"{self.prefix}.conv": self._convolution(self.activation),
            self.prefix: hal.GatedDelta(
                heads=self.num_v_heads // self.tp_size,
                key_heads=self.num_k_heads // self.tp_size,
                key_dim=self.head_k_dim,
                value_dim=self.head_v_dim,
                state_dtype=self.get_state_dtype()[-1],
            ),
        }

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if (step := current_step(self.prefix)) is None:
            torch.empty_like(mixed_qkv)  # for vLLM's memory profile: the convolution's output
            return
        mixed = step.causal_conv(f"{self.prefix}.conv", mixed_qkv, self.conv1d.weight[:, 0])
        keys, values = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        q, k, v = mixed.split([keys, keys, values], -1)
        q, k = (tensor.unflatten(1, (-1, self.head_k_dim)) for tensor in (q, k))
        v = v.unflatten(1, (-1, self.head_v_dim))
        g = -self.A_log.exp() * softplus(a.float() + self.dt_bias)
        step.gated_delta(self.prefix, q, k, v, g, b.float().sigmoid(), out=core_attn_out)
