"""vLLM's CPU platform, without the C++ operators that its CUDA wheel lacks."""

import os
from typing import Any

from vllm.platforms import cpu

from hal.engines.vllm.platform import HalPlatform
from hal.engines.vllm.refusals import refusal

CACHE_BYTES = 1 << 30  # unless told; vLLM would take nearly all of the machine's memory

# vLLM is about to decide whether to sample in Triton, and does if a GPU shows or this is empty.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


class CpuPlatform(HalPlatform, cpu.CpuPlatform):
    worker = "hal.engines.vllm.cpu.worker.CpuWorker"

    @classmethod
    def import_kernels(cls) -> None:
        """Those in the wheel are for CUDA."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from hal.engines.vllm.cpu import operators

        operators.install()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        if not vllm_config.compilation_config.custom_ops:
            vllm_config.compilation_config.custom_ops.append("none")  # their plain torch forms
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        model = vllm_config.model_config
        if model is not None and model.quantization:
            raise refusal(f"{model.quantization} weights on a CPU: vLLM's wheel lacks the kernels")
        drafting = vllm_config.speculative_config
        if drafting is not None and drafting.method == "ngram_gpu":
            raise refusal("ngram_gpu on a CPU: use ngram")
        if drafting is not None and (method := drafting.rejection_sample_method) != "standard":
            raise refusal(f"rejection_sample_method={method} on a CPU")
        # vLLM changes these to suit its own CPU kernels.
        asked = [
            (scheduler, "enable_chunked_prefill"),
            (scheduler, "max_num_batched_tokens"),
            (cache, "enable_prefix_caching"),
            (cache, "block_size"),
            (cache, "mamba_ssm_cache_dtype"),
        ]
        values = [getattr(owner, name) for owner, name in asked]
        super().check_and_update_config(vllm_config)
        for (owner, name), value in zip(asked, values):
            setattr(owner, name, value)
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or CACHE_BYTES
