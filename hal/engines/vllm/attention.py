"""Attention and MLA, as implementations behind vLLM's own layers."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, MLAAttentionImpl

import hal
from hal.engines.vllm.backend import Backend, Planned
from hal.engines.vllm.overrides import extends_vllm
from hal.engines.vllm.ranks import Ranks, not_sharded
from hal.engines.vllm.refusals import refusal


def _refuse_options(kind: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise refusal(f"{kind} with {', '.join(given)}")


@extends_vllm
class PagedImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,  # checked when the backend was chosen
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        _refuse_options("attention", alibi_slopes=alibi_slopes, **others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.soft_cap = scale, sliding_window, logits_soft_cap or None
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        model = get_current_vllm_config().model_config
        self._has_images = model is not None and model.is_mm_prefix_lm
        self.shares = kv_sharing_target_layer_name
        self.fp8: torch.dtype | None = None  # vLLM allocates such a cache as bytes
        if kv_cache_dtype.startswith("fp8"):
            wide = kv_cache_dtype == "fp8_e5m2"
            self.fp8 = torch.float8_e5m2 if wide else current_platform.fp8_dtype()
        self.ranks: Ranks | None = None  # if its cache is sharded

    def spec(self, layer: Any) -> hal.Spec:
        spec = hal.Attention(
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=self.head_size,
            value_dim=layer.head_size_v,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            sinks=self.sinks is not None,
            cache_dtype=self.fp8 or layer.kv_cache_torch_dtype,
            chunk=getattr(layer, "attention_chunk_size", None),
            bidirectional=self._has_images and layer.use_mm_prefix,
        )
        if (ranks := self.ranks) is None:
            return spec
        if spec.window or spec.chunk or spec.sinks:
            raise not_sharded(f"layer {layer.layer_name!r}, which has a window, a chunk or sinks")
        ranks.require_one_key_head(layer)
        return replace(spec, heads=spec.heads * ranks.count, shard=ranks.shard(spec.out_dim))

    def parts(self, cache: Tensor) -> dict[str, Tensor]:
        """Views of vLLM's [pages, kv_heads, page_size, head_dim + value_dim]."""
        cache = (cache.view(self.fp8) if self.fp8 else cache).transpose(1, 2)
        return {"k": cache[..., : self.head_size], "v": cache[..., self.head_size :]}

    @override
    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,  # bound already
        attn_metadata: Planned | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise refusal("attention with a quantised output")
        if attn_metadata is None:
            return output.zero_()
        if self.shares:
            key = value = None
        elif key is None:
            raise refusal(f"layer {layer.layer_name!r}, whose model writes the cache itself")
        attend = partial(
            attn_metadata.step.attention,
            layer.layer_name,
            k=key,
            v=value,
            sinks=self.sinks,
            k_scale=layer._k_scale if self.fp8 else None,
            v_scale=layer._v_scale if self.fp8 else None,
        )
        if (ranks := self.ranks) is None:
            return attend(query, out=output)
        part, lse = attend(ranks.gather(query), return_lse=True)
        return ranks.merge(part, lse, output)


class LatentLayer:
    """Marks a model's own MLA layer whose subclass calls `LatentImpl.attend` itself."""


@extends_vllm
class LatentImpl(MLAAttentionImpl):
    """vLLM takes every row for a prefill, and hal then absorbs the weights for the short ones."""

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **others: Any,
    ) -> None:
        # These follow from the others, or were checked when the backend was chosen.
        for name in "num_kv_heads", "qk_head_dim", "q_lora_rank", "attn_type", "kv_cache_dtype":
            del others[name]
        _refuse_options("MLA", **others)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.latent, self.nope, self.rope = kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim
        self.value, self.kv_b_proj = v_head_dim, kv_b_proj
        self.ranks: Ranks | None = None  # if its cache is sharded
        self._all_weights: Tensor | None = None  # of those ranks' heads: [H, nope + Dv, L]

    @override
    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """New weights go where the old were, since graphs hold their address."""
        if self.ranks is None:
            return
        sizes = self.latent, self.num_heads, self.nope, self.value
        own = torch.cat(split_kv_b_proj(self.kv_b_proj, act_dtype, *sizes), -1).permute(1, 2, 0)
        gathered, old = self.ranks.gather(own.detach(), heads_axis=0), self._all_weights
        self._all_weights = gathered if old is None else old.copy_(gathered)

    def spec(self, layer: Any) -> hal.Spec:
        if not hasattr(layer, "W_UK_T"):
            raise refusal("MLA with AITER's quantised weights (VLLM_ROCM_USE_AITER)")
        self.layer = layer  # vLLM does not pass it to forward_mha
        spec = hal.LatentAttention(
            self.num_heads, self.latent, self.nope, self.rope, self.value, self.scale
        )
        if (ranks := self.ranks) is None:
            return spec
        if getattr(layer, "dcp_q_replicate", False):
            raise not_sharded("dcp_q_replicate: it gathers the queries")
        if self._all_weights is None:  # vLLM loaded them before the layer had its ranks
            self.process_weights_after_loading(layer.act_dtype)
        return replace(spec, heads=spec.heads * ranks.count, shard=ranks.shard(self.value))

    def parts(self, cache: Tensor) -> dict[str, Tensor]:
        """Views of vLLM's [pages, page_size, latent + rope]."""
        return {"latent": cache[..., : self.latent], "rope": cache[..., self.latent :]}

    @override
    def do_kv_cache_update(self, *arguments: Any) -> None:
        """hal writes the cache in the call that attends."""

    @override
    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,  # bound already
        attn_metadata: Planned,
        k_scale: Tensor,  # for an fp8 cache, which is refused
        output: Tensor,
        output_scale: Tensor | None = None,  # for a fusion that is declined below
    ) -> None:
        self.attend(attn_metadata.step, q, kv_c_normed, k_pe, output)

    def attend(
        self, step: hal.Step, q: Tensor, latent: Tensor, k_rope: Tensor, output: Tensor
    ) -> None:
        """q [T, H, nope + rope], latent [T, L] and k_rope [T, 1, rope] give output [T, H * Dv]."""
        ranks, out = self.ranks, output.unflatten(1, (self.num_heads, self.value))
        q = q if ranks is None else ranks.gather(q)
        attend = partial(
            step.latent_attention,
            self.layer.layer_name,
            q_nope=q[..., : self.nope],
            q_rope=q[..., self.nope :],
            latent=latent,
            k_rope=k_rope[:, 0],
        )
        if ranks is None:
            attend(w_uk=self.layer.W_UK_T, w_uv=self.layer.W_UV.mT, expand=self._expand, out=out)
            return
        assert self._all_weights is not None
        w_uk, w_uv = self._all_weights.split([self.nope, self.value], 1)
        part, lse = attend(w_uk=w_uk, w_uv=w_uv, return_lse=True)
        ranks.merge(part, lse, out)

    def _expand(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        both = self.kv_b_proj(latent)[0].unflatten(1, (self.num_heads, -1))
        return both[..., : self.nope], both[..., self.nope :]

    @override
    def forward_mqa(self, *arguments: Any) -> None:
        raise refusal("a model that calls MLA's decode kernel itself")

    @override
    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False


class NoPrefillBackend:
    """vLLM's MLA layer makes a prefill backend, which only vLLM's own implementations call."""

    def __init__(self, **sizes: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"


@extends_vllm
class PagedBackend(Backend):
    @staticmethod
    @override
    def get_impl_cls() -> type[PagedImpl]:
        return PagedImpl


@extends_vllm
class LatentBackend(Backend):
    @staticmethod
    @override
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @classmethod
    @override
    def is_mla(cls) -> bool:
        return True
