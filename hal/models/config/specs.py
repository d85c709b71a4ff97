"""The specs of one layer on one rank, from each family's vocabulary."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from hal.errors import HalError
from hal.models.config.fields import Fields
from hal.models.config.layer_types import LayerType
from hal.ops.attention import Attention
from hal.ops.base import Spec
from hal.ops.conv import CausalConv
from hal.ops.delta import GatedDelta
from hal.ops.latent import LatentAttention
from hal.ops.linear import LinearAttention
from hal.ops.mamba2 import Mamba2

Specs: TypeAlias = dict[str, Spec]  # by the suffix of the layer's name


@dataclass(frozen=True)
class LayerConfig:
    """One layer of the model, and how it is deployed."""

    fields: Fields
    index: int
    type: LayerType
    ranks: int
    cache_dtype: torch.dtype | None
    images: bool  # whether prompts have any

    def heads(self, *keys: str, repeat: bool = False) -> int:
        """One rank's heads. With `repeat`, ranks that outnumber them each keep a copy of one."""
        key = self.fields.need(*keys)
        total = self.fields.size(key)
        if total % self.ranks and not (repeat and self.ranks % total == 0):
            raise HalError(
                f"{self.fields.prefix}{key} is {total}, which {self.ranks} tensor-parallel ranks "
                "cannot share equally"
            )
        return max(1, total // self.ranks)

    def with_values(self, **changes: Any) -> "LayerConfig":
        return replace(self, fields=self.fields.over(changes))

    @property
    def state_dtype(self) -> torch.dtype:
        return self.fields.dtype("mamba_ssm_cache_dtype", "mamba_ssm_dtype") or torch.float32


Reader: TypeAlias = Callable[[LayerConfig], Specs]


def attention(layer: LayerConfig, *, head_dim: int | None = None, **options: Any) -> Specs:
    fields, kv_key = layer.fields, "num_key_value_heads"
    if not fields.nullable_size(kv_key):
        kv_key = "num_attention_heads"
    spec = Attention(
        heads=layer.heads("num_attention_heads"),
        kv_heads=layer.heads(kv_key, repeat=True),
        head_dim=head_dim or fields.size("head_dim", "attention_head_dim"),
        window=fields.size("sliding_window") if layer.type == "sliding" else None,
        chunk=fields.size("attention_chunk_size") if layer.type == "chunked" else None,
        cache_dtype=layer.cache_dtype,
        **options,
    )
    return {"attn": spec}


def even_attention(layer: LayerConfig, **options: Any) -> Specs:
    """For the families whose heads divide the hidden size, unless head_dim says otherwise."""
    return attention(layer, head_dim=_even_head_dim(layer.fields), **options)


def llama(layer: LayerConfig) -> Specs:
    if "num_key_value_heads" not in layer.fields:  # a file from before grouped queries
        layer = layer.with_values(num_key_value_heads=None)
    return even_attention(layer)


def granite(layer: LayerConfig) -> Specs:
    return even_attention(layer, scale=layer.fields.number("attention_multiplier"))


def minimax(layer: LayerConfig) -> Specs:
    if layer.fields.given("sliding_window"):
        layer = replace(layer, type="sliding")
    return even_attention(layer)


def gpt_oss(layer: LayerConfig) -> Specs:
    return attention(layer, sinks=True)


def gemma2(layer: LayerConfig) -> Specs:
    fields, key = layer.fields, "attn_logit_softcapping"
    cap = None if key in fields and not fields.given(key) else fields.number(key)
    return attention(layer, scale=fields.number("query_pre_attn_scalar") ** -0.5, soft_cap=cap)


def gemma3(layer: LayerConfig) -> Specs:
    scale = layer.fields.number("query_pre_attn_scalar") ** -0.5
    return attention(layer, scale=scale, bidirectional=layer.images)


def gemma4(layer: LayerConfig) -> Specs:
    fields = layer.fields
    if layer.type == "sliding":
        both_ways = layer.images and fields.values.get("use_bidirectional_attention") == "vision"
        return attention(layer, scale=1.0, bidirectional=both_ways)
    if fields.given("per_layer_config"):
        return attention(layer, scale=1.0)
    if fields.flag("attention_k_eq_v") and fields.given("num_global_key_value_heads"):
        heads = fields.size("num_global_key_value_heads")
        layer = layer.with_values(num_key_value_heads=heads)
    return attention(layer, head_dim=fields.size("global_head_dim"), scale=1.0)


def mimo(layer: LayerConfig) -> Specs:
    fields = layer.fields
    sliding = layer.type == "sliding"
    if sliding and fields.given("swa_num_key_value_heads"):
        layer = layer.with_values(num_key_value_heads=fields.size("swa_num_key_value_heads"))
    elif sliding:
        layer = layer.with_values(num_key_value_heads=2 * fields.size("num_key_value_heads"))
    if fields.given("sliding_window_size"):  # which leaves out the token itself
        layer = layer.with_values(sliding_window=fields.size("sliding_window_size") + 1)
    return attention(layer, value_dim=fields.size("v_head_dim"), sinks=sliding)


def latent(layer: LayerConfig) -> Specs:
    fields = layer.fields
    spec = LatentAttention(
        heads=layer.heads("num_attention_heads"),
        latent_dim=fields.size("kv_lora_rank"),
        nope_dim=fields.size("qk_nope_head_dim"),
        rope_dim=fields.size("qk_rope_head_dim"),
        value_dim=fields.size("v_head_dim"),
        scale=latent_scale(fields),
        cache_dtype=layer.cache_dtype,
    )
    return {"attn": spec}


def latent_scale(fields: Fields) -> float:
    size = fields.size("qk_nope_head_dim") + fields.size("qk_rope_head_dim")
    return float(size**-0.5) * _yarn_gain(fields)


def mamba2(layer: LayerConfig) -> Specs:
    head_dim = layer.fields.size("head_dim")
    return _mamba(
        layer,
        head_dim=head_dim,
        heads="num_heads",
        state="state_size",
        groups="n_groups",
        width="conv_kernel",
    )


def nemotron_mamba(layer: LayerConfig) -> Specs:
    head_dim = layer.fields.size("mamba_head_dim")
    return _mamba(
        layer,
        head_dim=head_dim,
        heads="mamba_num_heads",
        state="ssm_state_size",
        groups="n_groups",
        width="conv_kernel",
    )


def bamba_mamba(layer: LayerConfig) -> Specs:
    fields = layer.fields
    if fields.values.get("mamba_d_head") != "auto":
        head_dim = fields.size("mamba_d_head")
    elif fields.given("mamba_d_ssm"):
        head_dim = _per_head(fields, "mamba_d_ssm", "mamba_n_heads")
    else:
        head_dim = _per_head(
            fields, "hidden_size", "mamba_n_heads", times=fields.size("mamba_expand")
        )
    return _mamba(
        layer,
        head_dim=head_dim,
        heads="mamba_n_heads",
        state="mamba_d_state",
        groups="mamba_n_groups",
        width="mamba_d_conv",
    )


def short_conv(layer: LayerConfig) -> Specs:
    spec = CausalConv(
        channels=layer.heads("hidden_size"),
        width=layer.fields.size("conv_L_cache"),
        activation=None,
    )
    return {"conv": spec}


def minimax_lightning(layer: LayerConfig) -> Specs:
    size = _even_head_dim(layer.fields)
    return {"linear": _lightning(layer, size, scale=1.0)}


def ling_lightning(layer: LayerConfig) -> Specs:
    size = layer.fields.size("head_dim")
    return {"linear": _lightning(layer, size, scale=size**-0.5)}


def qwen_delta(layer: LayerConfig) -> Specs:
    fields = layer.fields
    spec = GatedDelta(
        heads=layer.heads("linear_num_value_heads"),
        key_heads=layer.heads("linear_num_key_heads", repeat=True),
        key_dim=fields.size("linear_key_head_dim"),
        value_dim=fields.size("linear_value_head_dim"),
        state_dtype=layer.state_dtype,
    )
    return _delta(spec, width=fields.size("linear_conv_kernel_dim"))


def kimi_delta(layer: LayerConfig) -> Specs:
    fields = layer.fields
    if fields.need("linear_num_heads", "linear_attn_config") == "linear_attn_config":
        # As published. transformers saves the other form.
        inner = fields.inner("linear_attn_config")
        heads = replace(layer, fields=inner).heads("num_heads")
        size, width = inner.size("head_dim"), inner.size("short_conv_kernel_size")
    else:
        heads = layer.heads("linear_num_heads")
        size, width = fields.size("linear_head_dim"), fields.size("linear_conv_kernel_dim")
    spec = GatedDelta(
        heads=heads,
        key_heads=heads,
        key_dim=size,
        value_dim=size,
        per_channel=True,
        state_dtype=layer.state_dtype,
    )
    return _delta(spec, width=width)


def _even_head_dim(fields: Fields) -> int:
    if fields.given("head_dim"):
        return fields.size("head_dim")
    return _per_head(fields, "hidden_size", "num_attention_heads")


def _per_head(fields: Fields, width: str, heads: str, *, times: int = 1) -> int:
    size, rest = divmod(times * fields.size(width), fields.size(heads))
    if rest:
        fields.refuse(width, f"a multiple of {heads}, which is {fields.size(heads)}")
    return size


def _yarn_gain(fields: Fields) -> float:
    """What stretched rotary embedding multiplies MLA's scale by."""
    if not (key := fields.given("rope_scaling", "rope_parameters")):
        return 1.0
    rotary = fields.inner(key)
    if not rotary.given("mscale_all_dim") or rotary.text("rope_type", "type") == "default":
        return 1.0
    stretch = math.log(max(1.0, rotary.number("factor")))
    gain = 1 + 0.1 * rotary.number("mscale_all_dim", zero=True) * stretch
    return gain * gain


def _mamba(
    layer: LayerConfig, *, head_dim: int, heads: str, state: str, groups: str, width: str
) -> Specs:
    """The last four arguments are the keys under which the family states those sizes."""
    fields = layer.fields
    limit = fields.given("mamba_dt_limit", "time_step_limit")
    scan = Mamba2(
        heads=layer.heads(heads),
        head_dim=head_dim,
        state_size=fields.size(state),
        groups=layer.heads(groups, repeat=True),
        dt_limit=fields.bounds(limit) if limit else (0.0, math.inf),
        state_dtype=layer.state_dtype,
    )
    channels = scan.heads * head_dim + 2 * scan.groups * scan.state_size
    return {"conv": CausalConv(channels, fields.size(width)), "ssm": scan}


def _lightning(layer: LayerConfig, size: int, *, scale: float) -> LinearAttention:
    return LinearAttention(
        heads=layer.heads("num_attention_heads"),
        key_dim=size,
        value_dim=size,
        scale=scale,
        state_dtype=layer.state_dtype,
    )


def _delta(spec: GatedDelta, *, width: int) -> Specs:
    channels = 2 * spec.key_heads * spec.key_dim + spec.heads * spec.value_dim
    return {"conv": CausalConv(channels, width), "delta": spec}
