"""vLLM's CUDA or ROCm platform, on hal."""

from vllm.platforms import builtin_platform_plugins as probes
from vllm.utils.import_utils import resolve_obj_by_qualname

from hal.engines.vllm.overrides import extends_vllm
from hal.engines.vllm.platform import HalPlatform

_Native = resolve_obj_by_qualname(probes["cuda"]() or probes["rocm"]())


@extends_vllm
class GpuPlatform(HalPlatform, _Native):  # type: ignore[misc, valid-type]
    pass
