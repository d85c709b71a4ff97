"""What hal changes in a vLLM platform: the worker, the scheduler, the backends and the blocks."""

from typing import TYPE_CHECKING, Any, ClassVar

from typing_extensions import override

from hal.engines.vllm import refusals
from hal.engines.vllm.overrides import replace_attribute

if TYPE_CHECKING:
    from vllm.platforms import Platform
else:
    Platform = object

_PACKAGE = __name__.rpartition(".")[0]


class HalPlatform(Platform):
    """Goes before one of vLLM's platforms. vLLM is half imported when this class is loaded."""

    worker: ClassVar[str] = f"{_PACKAGE}.worker.HalWorker"

    @classmethod
    @override
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        passes = vllm_config.compilation_config.pass_config
        for name in refusals.CACHE_FUSIONS:
            if getattr(passes, name) is not True:  # one that the user asked for is refused
                setattr(passes, name, False)
        model, attention = vllm_config.model_config, vllm_config.attention_config
        gemma4 = model is not None and model.hf_text_config.model_type == "gemma4_text"
        if gemma4 and attention.backend and attention.backend.name == "TRITON_ATTN":
            attention.backend = None  # vLLM's own choice, for the model's two head sizes
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    @override
    def check_and_update_config(cls, vllm_config: Any) -> None:
        refusals.check_config(vllm_config, cls.worker)
        replace_attribute(vllm_config.parallel_config, "worker_cls", cls.worker)
        scheduling = vllm_config.scheduler_config
        model = vllm_config.model_config
        if model is not None and model.is_mm_prefix_lm and scheduling.is_multimodal_model:
            # An image's first tokens see its last, so they must run in one step.
            replace_attribute(scheduling, "disable_chunked_mm_input", True)
        if scheduling.scheduler_cls is None and vllm_config.diffusion_config is None:
            replace_attribute(scheduling, "scheduler_cls", f"{_PACKAGE}.scheduler.make_scheduler")
        # vLLM keys its compiled graphs on this. Those for hal hold no cache write, and would be
        # wrong for any other backend.
        marked = {**vllm_config.additional_config, "hal": True}
        replace_attribute(vllm_config, "additional_config", marked)
        super().check_and_update_config(vllm_config)

    @classmethod
    @override
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        refusals.check_attention(selected_backend, attn_selector_config)
        backend = "LatentBackend" if attn_selector_config.use_mla else "PagedBackend"
        return f"{_PACKAGE}.attention.{backend}"

    @classmethod
    @override
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from hal.engines.vllm.attention import NoPrefillBackend

        return NoPrefillBackend

    @classmethod
    @override
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        from hal.engines.vllm.blocks import fit_slots_in_blocks

        fit_slots_in_blocks(vllm_config)

    @classmethod
    @override
    def get_kv_cache_config_builder_cls(cls, vllm_config: Any) -> str:
        return f"{_PACKAGE}.blocks.CacheConfigBuilder"
