"""The specs of one layer on one rank, from each family's vocabulary."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from hal.errors import HalError
from hal.models.config import kinds
from hal.models.config.fields import Fields
from hal.models.config.unserved import Indexer
from hal.ops.attention import Attention
from hal.ops.base import Spec
from hal.ops.conv import CausalConv
from hal.ops.delta import GatedDelta
from hal.ops.latent import LatentAttention
from hal.ops.linear import LinearAttention
from hal.ops.mamba2 import Mamba2

Specs: TypeAlias = dict[str, Spec]  # by the suffix of the layer's name


@dataclass(frozen=True)
class Site:
    """One layer of the model, and how it is deployed."""

    fields: Fields
    index: int
    sliding: bool
    ranks: int
    cache_dtype: torch.dtype | None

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

    @property
    def state_dtype(self) -> torch.dtype:
        return self.fields.dtype("mamba_ssm_cache_dtype", "mamba_ssm_dtype") or torch.float32


Mixer: TypeAlias = Callable[[Site], Specs]


def attention(site: Site, head_dim: int | None = None, **options: Any) -> Specs:
    fields, kv_key = site.fields, "num_key_value_heads"
    if not fields.nullable_size(kv_key):
        kv_key = "num_attention_heads"
    spec = Attention(
        heads=site.heads("num_attention_heads"),
        kv_heads=site.heads(kv_key, repeat=True),
        head_dim=head_dim or fields.size("head_dim", "attention_head_dim"),
        window=fields.size("sliding_window") if site.sliding else None,
        cache_dtype=site.cache_dtype,
        **options,
    )
    return {"attn": spec}


def even_attention(site: Site, **options: Any) -> Specs:
    """For the families whose heads divide the hidden size, unless head_dim says otherwise."""
    return attention(site, _even_head_dim(site.fields), **options)


def llama(site: Site) -> Specs:
    if "num_key_value_heads" not in site.fields:  # a file from before grouped queries
        site = replace(site, fields=site.fields.over({"num_key_value_heads": None}))
    return even_attention(site)


def granite(site: Site) -> Specs:
    return even_attention(site, scale=site.fields.number("attention_multiplier"))


def minimax(site: Site) -> Specs:
    return even_attention(replace(site, sliding=bool(site.fields.given("sliding_window"))))


def gpt_oss(site: Site) -> Specs:
    return attention(site, sinks=True)


def gemma2(site: Site) -> Specs:
    fields, key = site.fields, "attn_logit_softcapping"
    return gemma3(site, None if key in fields and not fields.given(key) else fields.number(key))


def gemma3(site: Site, cap: float | None = None) -> Specs:
    return attention(site, scale=site.fields.number("query_pre_attn_scalar") ** -0.5, soft_cap=cap)


def gemma4(site: Site) -> Specs:
    fields = site.fields
    if site.sliding or fields.given("per_layer_config"):
        return attention(site, scale=1.0)
    if fields.flag("attention_k_eq_v") and fields.given("num_global_key_value_heads"):
        heads = fields.size("num_global_key_value_heads")
        site = replace(site, fields=fields.over({"num_key_value_heads": heads}))
    return attention(site, fields.size("global_head_dim"), scale=1.0)


def latent(site: Site) -> Specs:
    fields = site.fields
    nope, rope = fields.size("qk_nope_head_dim"), fields.size("qk_rope_head_dim")
    spec = LatentAttention(
        heads=site.heads("num_attention_heads"),
        latent_dim=fields.size("kv_lora_rank"),
        nope_dim=nope,
        rope_dim=rope,
        value_dim=fields.size("v_head_dim"),
        scale=(nope + rope) ** -0.5 * _yarn_gain(fields),
        cache_dtype=site.cache_dtype,
    )
    return {"attn": spec}


def indexed_latent(site: Site) -> Specs:
    fields = site.fields
    if fields.given("indexer_types"):
        fields.need("num_hidden_layers")  # which both lists are held to
        owners = kinds.spelt_out(fields, "indexer_types", {"full": "full", "shared": "none"})
        if owners[site.index] == "none":
            return latent(site)
    elif fields.given("index_topk_pattern") or fields.values.get("index_topk_freq", 1) != 1:
        fields.need("indexer_types")  # some layers reuse an index, and only this says which
    return latent(site) | {"indexer": Indexer(fields.size("index_head_dim"))}


def mamba2(site: Site) -> Specs:
    head_dim = site.fields.size("head_dim")
    return _mamba(site, head_dim, "num_heads", "state_size", "n_groups", "conv_kernel")


def nemotron_mamba(site: Site) -> Specs:
    head_dim = site.fields.size("mamba_head_dim")
    return _mamba(site, head_dim, "mamba_num_heads", "ssm_state_size", "n_groups", "conv_kernel")


def bamba_mamba(site: Site) -> Specs:
    fields = site.fields
    if fields.values.get("mamba_d_head") != "auto":
        head_dim = fields.size("mamba_d_head")
    elif fields.given("mamba_d_ssm"):
        head_dim = _per_head(fields, "mamba_d_ssm", "mamba_n_heads")
    else:
        head_dim = _per_head(fields, "hidden_size", "mamba_n_heads", fields.size("mamba_expand"))
    keys = "mamba_n_heads", "mamba_d_state", "mamba_n_groups", "mamba_d_conv"
    return _mamba(site, head_dim, *keys)


def minimax_lightning(site: Site) -> Specs:
    size = _even_head_dim(site.fields)
    return {"linear": LinearAttention(site.heads("num_attention_heads"), size, size)}


def ling_lightning(site: Site) -> Specs:
    size = site.fields.size("head_dim")
    return {"linear": LinearAttention(site.heads("num_attention_heads"), size, size, size**-0.5)}


def qwen_delta(site: Site) -> Specs:
    fields = site.fields
    spec = GatedDelta(
        heads=site.heads("linear_num_value_heads"),
        key_heads=site.heads("linear_num_key_heads", repeat=True),
        key_dim=fields.size("linear_key_head_dim"),
        value_dim=fields.size("linear_value_head_dim"),
        state_dtype=site.state_dtype,
    )
    return _delta(spec, fields.size("linear_conv_kernel_dim"))


def kimi_delta(site: Site) -> Specs:
    keys = "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"
    if site.fields.given("linear_attn_config"):
        site = replace(site, fields=site.fields.inner("linear_attn_config"))
        keys = "num_heads", "head_dim", "short_conv_kernel_size"
    heads, size = site.heads(keys[0]), site.fields.size(keys[1])
    spec = GatedDelta(heads, heads, size, size, per_channel=True)
    return _delta(spec, site.fields.size(keys[2]))


def _even_head_dim(fields: Fields) -> int:
    if fields.given("head_dim"):
        return fields.size("head_dim")
    return _per_head(fields, "hidden_size", "num_attention_heads")


def _per_head(fields: Fields, width: str, heads: str, times: int = 1) -> int:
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


def _mamba(site: Site, head_dim: int, heads: str, state: str, groups: str, width: str) -> Specs:
    fields = site.fields
    limit = fields.given("mamba_dt_limit", "time_step_limit")
    scan = Mamba2(
        heads=site.heads(heads),
        head_dim=head_dim,
        state_size=fields.size(state),
        groups=site.heads(groups, repeat=True),
        dt_limit=fields.bounds(limit) if limit else (0.0, math.inf),
        state_dtype=site.state_dtype,
    )
    channels = scan.heads * head_dim + 2 * scan.groups * scan.state_size
    return {"conv": CausalConv(channels, fields.size(width)), "ssm": scan}


def _delta(spec: GatedDelta, width: int) -> Specs:
    channels = 2 * spec.key_heads * spec.key_dim + spec.heads * spec.value_dim
    return {"conv": CausalConv(channels, width), "delta": spec}
