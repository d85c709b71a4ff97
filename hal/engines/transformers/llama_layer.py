"""Llama's decoder layer, and those built like it, in few operators, for a CPU.

There a small model's decode spends a third of its time between the matrix products, and a prefill
a sixth on tensors that leave the processor's cache. This forward pass stands in only for
transformers' own classes, with plain weights and no hooks. Any other model runs as it was loaded.

Activations are [T, channels], or [channels] in a step of one token.
"""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

import hal
from hal.engines.transformers.hooks import has_hooks, hook_tables

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_PARTS = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm")
_PLAIN_CLASSES = {"Linear", "SiLU", "SiLUActivation"} | {
    family + part for family in _FAMILIES for part in _PARTS
}
_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")
_BLOCK_TOKENS = 512  # of one pass through the MLP
_FEW_TOKENS = range(8, 65)  # for which BLAS is up to a quarter faster with the weights on the left


@dataclass(frozen=True)
class Rotation:
    """Rotary embedding for tensors [T, heads, size], shared by the layers of a step."""

    cos: Tensor
    signed_sin: Tensor  # negative in the first half of the channels

    @staticmethod
    def of(cos: Tensor, sin: Tensor) -> "Rotation":
        first, second = sin[0, :, None].chunk(2, dim=-1)
        return Rotation(cos=cos[0, :, None], signed_sin=torch.cat([-first, second], dim=-1))

    def __call__(self, x: Tensor) -> Tensor:
        return x.roll(x.shape[2] // 2, 2).mul_(self.signed_sin).addcmul_(x, self.cos)


class _Projection:
    def __init__(self, module: Any) -> None:
        self._parameters = module._parameters  # quicker than its attributes
        self._plain = module.bias is None and module.weight.dtype == torch.float32

    def __call__(self, x: Tensor) -> Tensor:
        weight = self._parameters["weight"]
        if self._plain and x.ndim == 1:
            return torch.mv(weight, x)
        if self._plain and x.shape[0] in _FEW_TOKENS:
            return torch.mm(weight, x.T).T.contiguous()
        return linear(x, weight, self._parameters["bias"])


class _Norm:
    """On a CPU, torch's `rms_norm` is eight operators."""

    def __init__(self, module: Any) -> None:
        self._parameters, self._epsilon = module._parameters, module.variance_epsilon
        self._size = len(module.weight)
        self._zero = torch.zeros((), dtype=torch.float32, device="cpu")

    def __call__(self, x: Tensor) -> Tensor:
        weight = self._parameters["weight"]
        if x.dtype != torch.float32:
            return rms_norm(x, [self._size], weight, self._epsilon)
        if x.ndim == 1 and (variance := x.dot(x).item() / self._size + self._epsilon):
            return torch.addcmul(self._zero, x, weight, value=1 / math.sqrt(variance))
        squares: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        return (x * squares.div_(self._size).add_(self._epsilon).rsqrt_()).mul_(weight)


class LlamaLayer:
    """One module. The last of a model finishes only the tokens whose logits are wanted."""

    def __init__(self, module: Any, *, name: str, spec: hal.Attention, last: bool) -> None:
        self.module, self._name, self._spec, self._last = module, name, spec, last
        attention, mlp = module.self_attn, module.mlp
        self._attention_norm = _Norm(module.input_layernorm)
        self._mlp_norm = _Norm(module.post_attention_layernorm)
        self._q_norm = _Norm(attention.q_norm) if hasattr(attention, "q_norm") else None
        self._k_norm = _Norm(attention.k_norm) if hasattr(attention, "k_norm") else None
        self._q, self._k = _Projection(attention.q_proj), _Projection(attention.k_proj)
        self._v, self._out = _Projection(attention.v_proj), _Projection(attention.o_proj)
        self._gate, self._up = _Projection(mlp.gate_proj), _Projection(mlp.up_proj)
        self._down = _Projection(mlp.down_proj)

    def forward(self, step: hal.Step, hidden: Tensor, rotate: Rotation, keep: Tensor) -> Tensor:
        """[1, T, hidden] in and out."""
        tokens = hidden.shape[1]
        x = hidden.view(-1) if tokens == 1 else hidden[0]
        attended = self._attend(step, self._attention_norm(x), rotate, tokens)
        if self._last and tokens > max(1, len(keep)):
            return x.index_copy(0, keep, self._finish(x[keep], attended[keep]))[None]
        return self._finish(x, attended).view_as(hidden)

    def _attend(self, step: hal.Step, x: Tensor, rotate: Rotation, tokens: int) -> Tensor:
        shape = (tokens, -1, self._spec.head_dim)
        # The small operators run together, since each product empties the processor's cache.
        q, k, v = self._q(x), self._k(x), self._v(x)
        q, k, v = q.view(shape), k.view(shape), v.view(shape)
        if self._q_norm and self._k_norm:
            q, k = self._q_norm(q), self._k_norm(k)
        return step.attention(self._name, rotate(q), rotate(k), v).view(*x.shape[:-1], -1)

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self._out(attended).add_(x)
        in_blocks = x.ndim == 2 and x.shape[0] > _BLOCK_TOKENS
        for block in x.chunk(math.ceil(len(x) / _BLOCK_TOKENS)) if in_blocks else (x,):
            normed = self._mlp_norm(block)
            gate, up = self._gate(normed), self._up(normed)
            block.add_(self._down(silu(gate, inplace=True).mul_(up)))
        return x


class LlamaLayers:
    """All the decoder layers of a model, or none if any part of it is not plain."""

    def __init__(self, model: Any, specs: Mapping[str, hal.Spec]) -> None:
        self._layers = _find_layers(model, specs)
        # These may change between two steps, and a fingerprint does not show them all.
        self._hooks = hook_tables(model)
        self._files = {sys.modules[type(layer.module).__module__] for layer in self._layers}

    def usable(self) -> list[LlamaLayer]:
        """Those that may stand in for their modules in the next step."""
        if not self._layers or torch.is_autocast_enabled("cpu") or has_hooks(self._hooks):
            return []
        patched = any(
            not _is_from(getattr(file, name), file.__name__)
            for file in self._files
            for name in _ROTARY_FUNCTIONS
        )
        return [] if patched else self._layers


def _find_layers(model: Any, specs: Mapping[str, hal.Spec]) -> list[LlamaLayer]:
    if not (_is_plain(model) and model.device.type == "cpu"):
        return []
    modules = model.model.layers
    parts = [model.model, model.model.norm, *(part for each in modules for part in each.modules())]
    weights = {(type(weight), weight.dtype) for weight in modules.parameters()}
    if weights != {(torch.nn.Parameter, model.dtype)} or not all(map(_is_plain, parts)):
        return []
    if len(modules) != len(specs):
        return []
    layers = []
    for module, (name, spec) in zip(modules, specs.items()):
        if not (isinstance(spec, hal.Attention) and _agrees(module.self_attn, spec)):
            return []
        layers.append(LlamaLayer(module, name=name, spec=spec, last=module is modules[-1]))
    return layers


def _is_plain(module: Any) -> bool:
    kind = type(module)
    return (
        kind.__name__ in _PLAIN_CLASSES
        and kind.__module__.startswith(("transformers.", "torch.nn.modules."))
        and "forward" not in vars(module)
        and _is_from(kind.forward, kind.__module__)
    )


def _is_from(function: Any, file: str) -> bool:
    """Whether it is defined in that file, and has no wrapper but those that transformers adds."""
    if isinstance(function, torch.nn.Module):  # as is a function that has a kernel on the Hub
        return type(function).__module__ == file
    origin = getattr(function, "__globals__", {}).get("__name__", "")
    if not hasattr(function, "__wrapped__"):
        return bool(origin == file)
    return origin.startswith(("transformers.", "kernels.")) and _is_from(function.__wrapped__, file)


def _agrees(attention: Any, spec: hal.Attention) -> bool:
    """Otherwise the module's own forward runs, and the difference is refused by name."""
    window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))
    dropout = attention.training and attention.attention_dropout
    return not dropout and window == spec.window and attention.scaling == spec.softmax_scale
