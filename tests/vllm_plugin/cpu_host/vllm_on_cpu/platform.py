"""vLLM's CPU platform, with a GPU's defaults and without the C++ operators that the wheel lacks."""

from vllm.platforms import cpu

from hal.engines.vllm.overrides import extends_vllm
from hal.engines.vllm.platform import HalPlatform

CACHE_BYTES = 1 << 30  # unless told; vLLM would take nearly all of the machine's memory


class GpuDefaults(cpu.CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """vLLM changes these to suit its own CPU kernels."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        asked = [
            (scheduler, "async_scheduling"),
            (scheduler, "enable_chunked_prefill"),
            (scheduler, "max_num_batched_tokens"),
            (cache, "enable_prefix_caching"),
            (cache, "block_size"),
            (cache, "mamba_ssm_cache_dtype"),
            (vllm_config.compilation_config, "cudagraph_capture_sizes"),
        ]
        values = [getattr(owner, name) for owner, name in asked]
        cache.enable_prefix_caching = False  # or it refuses a hybrid with MLA
        super().check_and_update_config(vllm_config)
        for (owner, name), value in zip(asked, values):
            setattr(owner, name, value)
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or CACHE_BYTES


@extends_vllm
class CpuPlatform(HalPlatform, GpuDefaults):
    worker = "vllm_on_cpu.worker.CpuWorker"

    @classmethod
    def import_kernels(cls):
        """Those in the wheel are for CUDA."""

    @classmethod
    def register_triton_kernel_overrides(cls):
        """vLLM's are for Triton's CPU backend."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        if not vllm_config.compilation_config.custom_ops:
            vllm_config.compilation_config.custom_ops.append("none")  # their plain torch forms
        if vllm_config.kernel_config.enable_jit_warmup is not True:
            vllm_config.kernel_config.enable_jit_warmup = False  # nothing compiles
        super().apply_config_platform_defaults(vllm_config)
