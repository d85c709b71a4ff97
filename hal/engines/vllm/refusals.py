"""Everything in vLLM that hal would compute wrongly or skip, refused before a request is taken."""

from collections.abc import Iterator
from typing import Any

from hal import HalError

CACHE_FUSIONS = ("fuse_rope_kvcache", "fuse_rope_kvcache_cat_mla", "fuse_qk_norm_rope_kvcache")
CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
DRAFTERS = ("ngram", "ngram_gpu", "suffix", "custom_class", "draft_model", "eagle", "eagle3", "mtp")

# Of what a layer asks of its backend, hal serves these fields. Any other that is set is refused.
_SERVED = {"head_size", "dtype", "block_size", "use_mla", "has_sink", "has_sliding_window"}
_ASKED = {
    "use_sparse": "sparse attention",
    "use_mm_prefix": "attention in both directions inside an image",
    "use_per_head_quant_scales": "a cache scale for each head",
    "use_non_causal": "attention that is not causal",
    "use_rswa": "a window that keeps the prompt in view",
}


def refusal(what: str) -> HalError:
    return HalError(f"hal cannot serve {what}. Unset HAL_VLLM to use vLLM's own kernels.")


def check_config(config: Any, worker: str) -> None:
    if found := list(_unserved_options(config, worker)):
        raise refusal("; nor ".join(found))


def _unserved_options(config: Any, worker: str) -> Iterator[str]:
    from vllm import envs

    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    attention, drafting = config.attention_config, config.speculative_config
    if config.use_v2_model_runner:
        yield "the V2 model runner (VLLM_USE_V2_MODEL_RUNNER=1, HiSparse or watermarking)"
    if parallel.worker_cls not in ("auto", worker):
        yield f"worker_cls={parallel.worker_cls}: it needs its own worker"
    if not isinstance(config.additional_config, dict):
        yield "an additional_config that is not a dict: it marks compiled graphs there"
    if attention.backend or attention.backend_per_kind or attention.mla_prefill_backend:
        yield "a choice of attention backend: it is the backend"
    if config.mamba_config.backend.name == "FLASHINFER":
        yield "a choice of Mamba backend: it is the backend"
    if config.mamba_config.enable_stochastic_rounding:
        yield "stochastic rounding of states"
    if attention.use_prefill_query_quantization:
        yield "use_prefill_query_quantization: it does not quantise queries"
    if envs.VLLM_BATCH_INVARIANT:
        yield "VLLM_BATCH_INVARIANT: its rounding depends on the shape of a batch"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism: it needs all of a sequence's keys on one rank"
    if parallel.use_ubatching:
        yield "micro-batching (enable_dbo or ubatch_size)"
    if config.kv_transfer_config is not None or cache.kv_offloading_size:
        yield "KV connectors and offloading: they do not know its slots"
    if cache.use_replayssm:
        yield "use_replayssm: its slots have a ring of their own"
    if cache.kv_sharing_fast_prefill:
        yield "kv_sharing_fast_prefill: it runs the same tokens in every layer"
    if cache.kv_cache_dtype_skip_layers:
        yield "kv_cache_dtype_skip_layers"
    if cache.cache_dtype not in CACHE_DTYPES:
        yield _cache_dtype(cache.cache_dtype)
    for name in CACHE_FUSIONS:
        if getattr(config.compilation_config.pass_config, name):
            yield f"{name}: it writes the cache itself"
    if drafting is not None and drafting.method not in DRAFTERS:
        yield f"speculation by {drafting.method!r}: it serves {', '.join(DRAFTERS)}"
    if drafting is not None and drafting.parallel_drafting:
        yield "parallel_drafting"
    if model is not None and model.enable_sleep_mode:
        yield "sleep mode, which would discard its buffers"
    if model is not None and model.use_mla and config.lora_config is not None:
        yield "LoRA with MLA: an adapter on kv_b_proj would be skipped"


def check_attention(selected: Any, asked: Any) -> None:
    """`asked` is what one layer needs of its backend."""
    fields = {name: value for name, value in asked._asdict().items() if name not in _SERVED}
    if selected is not None:
        raise refusal(f"a model that needs the {selected.name} backend")
    if (kind := fields.pop("attn_type")) != "decoder":
        raise refusal(f"{getattr(kind, 'value', kind)} attention: it serves decoders")
    if (stored := fields.pop("kv_cache_dtype") or "auto") not in CACHE_DTYPES:
        raise refusal(_cache_dtype(stored))
    if asked.use_mla and stored.startswith("fp8"):
        raise refusal("an fp8 cache for MLA: it does not quantise the rotary key, and vLLM does")
    for name, value in fields.items():
        if value:
            raise refusal(_ASKED.get(name, name))


def _cache_dtype(name: str) -> str:
    return f"kv_cache_dtype={name}: it serves {', '.join(CACHE_DTYPES)}"


def served_layers(config: Any) -> dict[str, Any]:
    """This rank's layers that keep a cache. Refuses the model unless hal runs them all."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    from hal.engines.vllm.attention import LatentBackend, PagedBackend
    from hal.engines.vllm.state import StateLayer

    # A subclass of a layer or of a backend changes the mask or the cache, so types must be exact.
    paged = {Attention: PagedBackend, MLAAttention: LatentBackend}
    layers = {
        name: layer
        for name, layer in config.compilation_config.static_forward_context.items()
        if isinstance(layer, AttentionLayerBase)
    }
    for name, layer in layers.items():
        kind = type(layer)
        if kind not in paged and not isinstance(layer, StateLayer):
            raise refusal(f"layer {name!r}, which is a {kind.__name__}")
        if kind not in paged and layer.is_draft_layer:
            raise refusal(f"layer {name!r}: vLLM never takes back a draft model's recurrent state")
        if kind in paged and (backend := layer.get_attn_backend()) is not paged[kind]:
            raise refusal(f"layer {name!r}, which needs {backend.__name__}")
    if not layers:
        raise refusal("a model without attention or state layers")
    return layers
