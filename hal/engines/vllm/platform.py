"""What hal changes in a vLLM platform: the backends, the worker and the size of a block."""

from typing import Any, ClassVar

import torch

from hal.engines.vllm import refusals

_PACKAGE = __name__.rpartition(".")[0]


class HalPlatform:
    """Goes before one of vLLM's platforms. vLLM is half imported when this class is loaded."""

    worker: ClassVar[str]

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        passes = vllm_config.compilation_config.pass_config
        for name in refusals.CACHE_FUSIONS:
            if getattr(passes, name) is None:
                setattr(passes, name, False)
        model, attention = vllm_config.model_config, vllm_config.attention_config
        gemma4 = model is not None and model.hf_text_config.model_type == "gemma4_text"
        if gemma4 and attention.backend and attention.backend.name == "TRITON_ATTN":
            attention.backend = None  # vLLM's own choice, for the model's two head sizes
        super().apply_config_platform_defaults(vllm_config)  # type: ignore[misc]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        refusals.check_config(vllm_config, cls.worker)
        vllm_config.parallel_config.worker_cls = cls.worker
        # vLLM keys its compiled graphs on this. Those for hal hold no cache write, and would be
        # wrong for any other backend.
        vllm_config.additional_config = {**vllm_config.additional_config, "hal": True}
        super().check_and_update_config(vllm_config)  # type: ignore[misc]

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        refusals.check_attention(selected_backend, attn_selector_config)
        backend = "LatentBackend" if attn_selector_config.use_mla else "PagedBackend"
        return f"{_PACKAGE}.attention.{backend}"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from hal.engines.vllm.attention import NoPrefillBackend

        return NoPrefillBackend

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """A hybrid's layers take blocks from one pool, so grow a page until it holds a slot."""
        from vllm.distributed import get_pp_group

        from hal.engines.vllm.state import StateLayer

        cache = vllm_config.cache_config
        slot = token = 0  # bytes
        for layer in refusals.served_layers(vllm_config).values():
            if isinstance(layer, StateLayer):
                slot = max(slot, layer.slot_bytes)
            else:
                spec = layer.get_kv_cache_spec(vllm_config)
                if spec is not None:  # or it reads another layer's cache
                    token = max(token, spec.page_size_bytes // spec.block_size)
        if (stages := get_pp_group()).world_size > 1:
            sizes = torch.tensor([slot, token])
            torch.distributed.all_reduce(sizes, torch.distributed.ReduceOp.MAX, stages.cpu_group)
            slot, token = sizes.tolist()
        if slot and token:
            cache.block_size *= -(-slot // (cache.block_size * token))
            cache.mamba_page_size_padded = cache.block_size * token
            if cache.mamba_cache_mode == "align":
                cache.mamba_block_size = cache.block_size
