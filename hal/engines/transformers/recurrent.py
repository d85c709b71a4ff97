"""The forward pass of each recurrent module, with its convolution and recurrence on hal.

transformers has no interface for these, so they stand in for the module's `forward`. Projections
and norms are the module's own, and are only called: they may be quantised, or carry adapters.
Nothing derived from a weight is kept, so a weight may change between steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

import hal


@dataclass(frozen=True)
class RecurrentLayer(ABC):
    """One module, and the specs of its layer by suffix, such as "conv" and "ssm"."""

    module: Any
    index: int
    specs: Mapping[str, Any]
    dtype: torch.dtype

    attributes: ClassVar[tuple[str, ...]]  # by which its module is known

    @abstractmethod
    def forward(self, step: hal.Step, hidden_states: Tensor) -> Any:
        """What the module returns for packed hidden states [1, T, hidden]."""

    def _convolve(self, step: hal.Step, conv: Any, x: Tensor) -> Tensor:
        weight = conv_weight(conv, self.index)
        x = x.to(self.dtype)
        out = x.new_empty(x.shape)  # hal would spend a launch on clearing an output of its own
        return step.causal_conv(f"{self.index}.conv", x, weight, conv.bias, out=out)


def conv_weight(conv: Any, index: int) -> Tensor:
    """[channels, width] of the depthwise convolution of the layer with that number."""
    if not isinstance(conv, torch.nn.Conv1d):
        raise hal.HalError(
            f"the convolution of layer {index} is a {type(conv).__name__}, and hal "
            "reads only the weights of a Conv1d; merge any adapter into it"
        )
    return conv.weight[:, 0]


class ShortConv(RecurrentLayer):
    attributes = ("conv", "in_proj")

    def forward(self, step: hal.Step, hidden_states: Tensor) -> Any:
        module = self.module
        B, C, x = module.in_proj(hidden_states)[0].chunk(3, dim=-1)
        return module.out_proj((C * self._convolve(step, module.conv, B * x))[None])


class Mamba(RecurrentLayer):
    attributes = ("conv1d", "in_proj")

    def forward(self, step: hal.Step, hidden_states: Tensor) -> Any:
        module, spec = self.module, self.specs["ssm"]
        if hasattr(module, "mup_vector"):  # Falcon-H1's fixed multipliers
            projected = module.in_proj(hidden_states * module.ssm_in_multiplier) * module.mup_vector
            projected = projected.to(hidden_states.dtype)
        else:
            projected = module.in_proj(hidden_states)
        inner, shared = spec.heads * spec.head_dim, spec.groups * spec.state_size
        gate, mixed, dt = projected[0].split([inner, inner + 2 * shared, spec.heads], dim=-1)
        x, B, C = self._convolve(step, module.conv1d, mixed).split([inner, shared, shared], dim=-1)
        y = step.mamba2(
            f"{self.index}.ssm",
            x=x.unflatten(1, (spec.heads, -1)),
            dt=dt,
            A=-module.A_log.float().exp(),
            B=B.unflatten(1, (spec.groups, -1)),
            C=C.unflatten(1, (spec.groups, -1)),
            D=module.D,
            dt_bias=module.dt_bias,
        ).flatten(1)[None]
        normed = getattr(module, "mamba_rms_norm", True)
        y = module.norm(y, gate[None]) if normed else y * silu(gate)
        return module.out_proj(y.to(hidden_states.dtype))


class Lightning(RecurrentLayer):
    attributes = ("slope_rate",)

    def forward(self, step: hal.Step, hidden_states: Tensor) -> Any:
        module = self.module
        fused = module.act_fn(module.qkv_proj(hidden_states[0])).to(self.dtype)
        q, k, v = fused.unflatten(1, (self.specs["linear"].heads, 3, -1)).unbind(2)
        y = step.linear_attention(f"{self.index}.linear", q, k, v, module.slope_rate.flatten())
        gate = torch.sigmoid(module.output_gate(hidden_states))
        return module.out_proj(gate * module.norm(y.flatten(1)[None])), None


class _Delta(RecurrentLayer):
    """One convolution over q, k and v side by side, and then the delta rule."""

    def _mix(self, step: hal.Step, qkv: Tensor, **gates: Tensor) -> Tensor:
        spec = self.specs["delta"]
        mixed = self._convolve(step, self.module.conv1d, qkv)
        keys = spec.key_heads * spec.key_dim
        q, k = mixed[:, : 2 * keys].unflatten(1, (2, spec.key_heads, -1)).unbind(1)
        v = mixed[:, 2 * keys :].unflatten(1, (spec.heads, -1))
        return step.gated_delta(f"{self.index}.delta", q, k, v, **gates)

    def _separate_qkv(self, x: Tensor) -> Tensor:
        module = self.module
        return torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], dim=1)


class QwenDelta(_Delta):
    attributes = ("conv1d", "norm", "out_proj")

    def forward(self, step: hal.Step, hidden_states: Tensor) -> Any:
        module, x = self.module, hidden_states[0]
        if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next fuses them, a key head at a time.
            parts = module.fix_query_key_value_ordering(
                module.in_proj_qkvz(hidden_states), module.in_proj_ba(hidden_states)
            )
            q, k, v, z, b, a = (part[0].flatten(1) for part in parts)
            qkv = torch.cat([q, k, v], dim=1)
        else:
            qkv, z = module.in_proj_qkv(x), module.in_proj_z(x)
            b, a = module.in_proj_b(x), module.in_proj_a(x)
        y = self._mix(step, qkv, g=a, beta=b, A_log=module.A_log, dt_bias=module.dt_bias)
        y = module.norm(y.flatten(0, 1), z.reshape(-1, y.shape[-1]))
        return module.out_proj(y.view(1, len(x), -1))


class OlmoDelta(_Delta):
    attributes = ("conv1d", "allow_neg_eigval")

    def forward(self, step: hal.Step, hidden_states: Tensor) -> Any:
        module, x = self.module, hidden_states[0]
        g = -module.A_log.float().exp() * softplus(module.a_proj(x).float() + module.dt_bias)
        beta = module.b_proj(x).sigmoid() * (2 if module.allow_neg_eigval else 1)
        y = self._mix(step, self._separate_qkv(x), g=g, beta=beta)
        y = module.o_norm(y.flatten(0, 1), module.g_proj(x).reshape(-1, y.shape[-1]))
        return module.o_proj(y.view(1, len(x), -1))


class KimiDelta(_Delta):
    attributes = ("conv1d", "forget_gate")

    def forward(self, step: hal.Step, hidden_states: Tensor) -> Any:
        module, x = self.module, hidden_states[0]
        g, beta = module.forget_gate(hidden_states)[0], module.b_proj(x).sigmoid()
        y = self._mix(step, self._separate_qkv(x), g=g, beta=beta)
        gate = module.g_b_proj(module.g_a_proj(x)).view(y.shape)
        return module.o_proj(module.o_norm(y, gate).flatten(1)[None])


# By the suffixes of a layer's specs: the kinds of module that may compute them.
_KINDS: dict[tuple[str, ...], tuple[type[RecurrentLayer], ...]] = {
    ("conv",): (ShortConv,),
    ("conv", "ssm"): (Mamba,),
    ("conv", "delta"): (QwenDelta, OlmoDelta, KimiDelta),
    ("linear",): (Lightning,),
}


def find_recurrent_layers(model: Any, specs: Mapping[str, hal.Spec]) -> list[RecurrentLayer]:
    """Pair each layer that has a state with its module."""
    by_layer: dict[int, dict[str, hal.Spec]] = {}
    for name, spec in specs.items():
        number, suffix = name.split(".")
        if any(suffix in suffixes for suffixes in _KINDS):
            by_layer.setdefault(int(number), {})[suffix] = spec
    found, dtype = [], model.dtype
    for module in model.modules():
        index = getattr(module, "layer_idx", None)
        if index in by_layer:
            own = by_layer[index]
            found += [
                kind(module=module, index=index, specs=own, dtype=dtype)
                for kind in _KINDS[tuple(own)]
                if all(hasattr(module, attribute) for attribute in kind.attributes)
            ]
    if [layer.index for layer in found] != list(by_layer):
        raise hal.HalError(
            f"found {len(found)} of the {len(by_layer)} recurrent modules of this "
            f"{model.config.model_type} model; it is built in a way that the engine does not know"
        )
    return found
