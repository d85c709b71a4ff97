"""vLLM's CUDA or ROCm platform, on hal."""

from vllm.platforms import cuda_platform_plugin, rocm_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

from hal.engines.vllm.platform import HalPlatform

_Native = resolve_obj_by_qualname(cuda_platform_plugin() or rocm_platform_plugin())


class GpuPlatform(HalPlatform, _Native):  # type: ignore[misc, valid-type]
    worker = "hal.engines.vllm.runner.GpuWorker"
