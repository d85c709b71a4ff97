"""Everything in vLLM that hal would compute wrongly or skip, refused before a request is taken."""

from collections.abc import Iterator
from typing import Any

from hal import HalError

CACHE_FUSIONS = ("fuse_rope_kvcache", "fuse_rope_kvcache_cat_mla", "fuse_qk_norm_rope_kvcache")
CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
# By the package of their speculator in vLLM. `mtp` and `eagle` have others for some models.
DRAFTERS = ("ngram", "suffix", "standalone_ar", "eagle", "mtp")
SPECULATORS = "vllm.v1.worker.gpu.spec_decode."
# hal's takes the place of these. The last adds only a decode path that is off by default.
MODEL_STATES = ("DefaultModelState", "MambaHybridModelState", "KimiK3ModelState")

# Of what a layer asks of its backend, hal serves these fields. Any other that is set is refused.
_SERVED = {
    "head_size",
    "dtype",
    "block_size",
    "use_mla",
    "has_sink",
    "has_sliding_window",
    "use_mm_prefix",
    "use_dcp",
    "use_kv_connector",  # checked with the options
}
_INDEXER_KEYS = ("index_topk", "indexer_budget")  # DeepSeek's and GLM's, and Qwen4's
_ASKED = {
    "use_sparse": "sparse attention",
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
    if parallel.worker_cls not in ("auto", worker):
        yield f"worker_cls={parallel.worker_cls}: it needs its own worker"
    if not isinstance(config.additional_config, dict):
        yield "an additional_config that is not a dict: it marks compiled graphs there"
    if attention.backend or attention.backend_per_kind or attention.mla_prefill_backend:
        yield "a choice of attention backend: it is the backend"
    if attention.hisparse_config is not None:
        yield "HiSparse: it keeps all of a sequence's keys on the device"
    if "FLASHINFER" in (config.mamba_config.backend.name, config.mamba_config.prefill_backend.name):
        yield "a choice of Mamba backend: it is the backend"
    if config.mamba_config.enable_stochastic_rounding:
        yield "stochastic rounding of states"
    if attention.use_prefill_query_quantization:
        yield "use_prefill_query_quantization: it does not quantise queries"
    if envs.VLLM_BATCH_INVARIANT:
        yield "VLLM_BATCH_INVARIANT: its rounding depends on the shape of a batch"
    if parallel.prefill_context_parallel_size > 1:
        yield "prefill context parallelism: every rank runs all of a step's tokens"
    if parallel.use_ubatching:
        yield "micro-batching (enable_dbo or ubatch_size)"
    if connector := _unserved_connector(config):
        yield (
            f"the KV connector {connector}: it would hand blocks to an engine or a store without "
            "checking that the other side lays them out as hal does here. kv_offloading_size works"
        )
    if cache.mamba_ssm_cache_dtype in ("int8", "fp8"):
        yield f"mamba_ssm_cache_dtype={cache.mamba_ssm_cache_dtype}: its states have 16 or 32 bits"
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
    if drafting is not None:
        yield from _unserved_drafting(drafting)
    if model is not None and any(getattr(model.hf_text_config, x, None) for x in _INDEXER_KEYS):
        yield "sparse attention, whose layers in vLLM run kernels of their own"
    if model is not None and model.enable_sleep_mode:
        yield "sleep mode, which would discard its buffers"
    if model is not None and model.use_mla and config.lora_config is not None:
        yield "LoRA with MLA: an adapter on kv_b_proj would be skipped"


def _unserved_connector(config: Any) -> str | None:
    """Offloading to this engine's own host memory copies a block's bytes, which hal allows."""
    cache, transfer = config.cache_config, config.kv_transfer_config
    if cache.kv_offloading_size is not None and cache.kv_offloading_backend != "native":
        return str(cache.kv_offloading_backend)
    if transfer is None:
        return None
    if transfer.kv_connector not in (None, "OffloadingConnector"):
        return str(transfer.kv_connector)
    store = transfer.kv_connector_extra_config.get("spec_name", "CPUOffloadingSpec")
    return None if store == "CPUOffloadingSpec" else f"OffloadingConnector with {store}"


def _unserved_drafting(drafting: Any) -> Iterator[str]:
    speculator = drafting.speculator_config.speculator_class or drafting.method
    if speculator.removeprefix(SPECULATORS).partition(".")[0] not in DRAFTERS:
        yield (
            f"speculation by {speculator.rpartition('.')[2]}: it serves ngram, ngram_gpu, suffix, "
            "draft_model, eagle, eagle3 and mtp with one module"
        )
    if drafting.attention_backend is not None:
        yield "a choice of the drafter's attention backend: it is the backend"
    if drafting.enable_adaptive_verification:
        yield "enable_adaptive_verification: it plans with each row's count of tokens on the host"
    for name in "parallel_drafting", "prefill_context_kv_only":
        if getattr(drafting, name):
            yield name


def check_model_state(state: Any) -> None:
    """`state` is the one that vLLM chose for the model."""
    if (name := type(state).__name__) not in MODEL_STATES:
        raise refusal(f"a model that needs {name}")
    if name == "KimiK3ModelState" and state.language_model.specialized_decode is not None:
        raise refusal("decode_backend=latency_specialized, which reads the caches itself")


def check_attention(selected: Any, asked: Any) -> None:
    """`asked` is what one layer needs of its backend."""
    fields = {name: value for name, value in asked._asdict().items() if name not in _SERVED}
    if selected is not None:
        raise refusal(f"a model that needs the {selected.name} backend")
    if (kind := fields.pop("attn_type")) != "decoder":
        raise refusal(f"{getattr(kind, 'value', kind)} attention: it serves decoders")
    if (stored := fields.pop("kv_cache_dtype") or "auto") not in CACHE_DTYPES:
        raise refusal(_cache_dtype(stored))
    if asked.use_mla and asked.use_mm_prefix:
        raise refusal("MLA that attends in both directions inside an image")
    if asked.use_mla and stored.startswith("fp8"):
        raise refusal("an fp8 cache for MLA: it does not quantise the rotary key, and vLLM does")
    for name, value in fields.items():
        if value:
            raise refusal(_ASKED.get(name, name))


def _cache_dtype(name: str) -> str:
    return f"kv_cache_dtype={name}: it serves {', '.join(CACHE_DTYPES)}"
