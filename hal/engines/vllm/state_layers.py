"""hal's subclass of each state layer, which calls hal between vLLM's projections and norms."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.linear.bailing_linear_attn import BailingMoELinearAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv

import hal
from hal.engines.vllm.backend import Planned, current_step
from hal.engines.vllm.overrides import extends_vllm, replace_attribute
from hal.engines.vllm.refusals import refusal
from hal.engines.vllm.state import StateLayer


def _convolution(conv: Any, activation: str | None) -> hal.CausalConv:
    channels, _, width = conv.weight.shape
    return hal.CausalConv(channels, width, "silu" if activation == "swish" else activation)


def _convolve(step: hal.Step | None, prefix: str, conv: Any, x: Tensor) -> Tensor:
    """Without a step, vLLM is measuring memory, and the output is only allocated."""
    out = x.new_empty(x.shape)  # hal would spend a launch on clearing an output of its own
    if step is not None:
        step.causal_conv(f"{prefix}.conv", x, conv.weight[:, 0], conv.bias, out=out)
    return out


@MambaMixer2.register_oot
@extends_vllm
class Mamba2(StateLayer, MambaMixer2):
    def specs(self) -> dict[str, hal.Spec]:
        # vLLM's own kernels leave the limit out, and then disagree with transformers.
        limit = getattr(self.model_config.hf_text_config, "time_step_limit", None)
        low, high = limit or (0, math.inf)
        return {
            f"{self.prefix}.conv": _convolution(self.conv1d, self.activation),
            self.prefix: hal.Mamba2(
                heads=self.num_heads // self.tp_size,
                head_dim=self.head_dim,
                state_size=self.ssm_state_size,
                groups=self.n_groups // self.tp_size,
                dt_limit=(float(low), float(high)),
                state_dtype=self.get_state_dtype()[1],
            ),
        }

    @override
    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        sizes = self.tped_conv_size, self.tped_dt_size
        mixed, dt = projected_states[:, -sum(sizes) :].split(sizes, -1)  # the gate may come first
        step = current_step(self.prefix)
        mixed = _convolve(step, self.prefix, self.conv1d, mixed)
        if step is None:
            output.zero_()
            return
        x, B, C = self.split_hidden_states_B_C_fn(mixed)
        x, out = (tensor.view(len(x), -1, self.head_dim) for tensor in (x, output))
        B, C = (tensor.view(len(x), -1, self.ssm_state_size) for tensor in (B, C))
        step.mamba2(self.prefix, x, dt, self.A, B, C, D=self.D, dt_bias=self.dt_bias, out=out)


@BailingMoELinearAttention.register_oot
@extends_vllm
class Lightning(StateLayer, BailingMoELinearAttention):
    def specs(self) -> dict[str, hal.Spec]:
        if self.model_config.dtype == torch.float16:
            raise refusal("lightning attention in float16, where its output can overflow")
        size, stored = self.head_dim, self.get_state_dtype()[0]
        return {self.prefix: hal.LinearAttention(self.tp_heads, size, size, state_dtype=stored)}

    @override
    def _decode_infer(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: None, planned: Planned
    ) -> Tensor:
        """vLLM sends every row here, in float32, with q already scaled."""
        q, k, v = (tensor.to(self.model_config.dtype) for tensor in (q, k, v))
        y = planned.step.linear_attention(self.prefix, q, k, v, self.tp_slope.flatten())
        return y.flatten(1).float()


@QwenGatedDeltaNetAttention.register_oot
@extends_vllm
class QwenDelta(StateLayer, QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Only in this form is the whole mixer left to `_forward_core`.
        replace_attribute(self, "_forward_method", self.forward_cuda)
        replace_attribute(self, "enable_fused_gdn_spec_decode", False)
        # vLLM sets this for FlashInfer's kernel, and then cuts a prompt where a snapshot would do.
        replace_attribute(self, "requires_grid_checkpoint_alignment", False)

    def specs(self) -> dict[str, hal.Spec]:
        return {
            f"{self.prefix}.conv": _convolution(self.conv1d, self.activation),
            self.prefix: hal.GatedDelta(
                heads=self.num_v_heads // self.tp_size,
                key_heads=self.num_k_heads // self.tp_size,
                key_dim=self.head_k_dim,
                value_dim=self.head_v_dim,
                state_dtype=self.get_state_dtype()[1],
            ),
        }

    @override
    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        step = current_step(self.prefix)
        mixed = _convolve(step, self.prefix, self.conv1d, mixed_qkv)
        if step is None:
            core_attn_out.zero_()
            return
        keys, values = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        q, k, v = mixed.split([keys, keys, values], -1)
        q, k = (tensor.view(len(v), -1, self.head_k_dim) for tensor in (q, k))
        v = v.view(len(v), -1, self.head_v_dim)
        A_log, dt_bias = self.A_log, self.dt_bias
        if self.beta_scale != 1:  # which hal's raw gates do not have
            a = -A_log.float().exp() * softplus(a.float() + dt_bias)
            b, A_log, dt_bias = self.beta_scale * b.float().sigmoid(), None, None
        step.gated_delta(
            self.prefix, q, k, v, a, b, A_log=A_log, dt_bias=dt_bias, out=core_attn_out
        )


@KimiGatedDeltaNetAttention.register_oot
@extends_vllm
class KimiDelta(StateLayer, KimiGatedDeltaNetAttention):
    def specs(self) -> dict[str, hal.Spec]:
        if self.gate_lower_bound is not None:
            raise refusal("Kimi's delta attention with gate_lower_bound")
        heads, size = self.local_num_heads, self.head_dim
        return {
            f"{self.prefix}.conv": _convolution(self.conv1d, "silu"),
            self.prefix: hal.GatedDelta(
                heads, heads, size, size, per_channel=True, state_dtype=self.get_state_dtype()[1]
            ),
        }

    @eager_break_during_capture
    @override
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        """g1, beta and the output have a leading axis of 1. g2 gates the output's norm."""
        step = current_step(self.prefix)
        mixed = _convolve(step, self.prefix, self.conv1d, mixed_qkv)
        if step is None:
            core_attn_out.zero_()
            return
        q, k, v = mixed.view(len(mixed), 3, -1, self.head_dim).unbind(1)
        gates = {"A_log": self.A_log, "dt_bias": self.dt_bias.view(-1, self.head_dim)}
        step.gated_delta(self.prefix, q, k, v, g1[0], beta[0], **gates, out=core_attn_out[0])
        core_attn_out.copy_(self.o_norm(core_attn_out, g2))


@ShortConv.register_oot
@extends_vllm
class GatedConv(StateLayer, ShortConv):
    def specs(self) -> dict[str, hal.Spec]:
        return {f"{self.prefix}.conv": _convolution(self.conv, None)}

    @override
    def forward_cuda(self, hidden_states: Tensor, output: Tensor) -> None:
        B, C, x = self.in_proj(hidden_states)[0].chunk(3, -1)
        y = _convolve(current_step(self.prefix), self.prefix, self.conv, B * x)
        output.copy_(self.out_proj(C * y)[0])

    forward_native = forward_cuda
