"""The plugin that makes vLLM run its sequence mixers on hal, when HAL_VLLM=1.

vLLM calls the two entry points here in each of its processes. Unless the setting is on, they
return at once, and nothing else in this package is imported.
"""

import os
from importlib.metadata import version

from hal import HalError

__all__: list[str] = []

SETTING = "HAL_VLLM"
SERIES = "0.36"


def enabled() -> bool:
    return os.environ.get(SETTING) == "1"


def find_platform() -> str | None:
    """The platform for vLLM to use. vLLM swallows errors here, so refusing is left to `start`."""
    if not enabled() or _other_version():
        return None
    from vllm.platforms import builtin_platform_plugins as probes

    return f"{__name__}.gpu.GpuPlatform" if probes["cuda"]() or probes["rocm"]() else None


def start() -> None:
    """Refuse to go on if hal was asked for and would not run."""
    if (value := os.environ.get(SETTING, "")) not in ("", "0", "1"):
        raise HalError(f"{SETTING} is {value!r}, and must be 0 or 1; HAL_DRIVER names a driver")
    if not enabled():
        return
    if other := _other_version():
        raise HalError(f"{SETTING}=1 needs vLLM {SERIES}, and {other} is installed")

    from vllm.platforms import current_platform

    from hal.engines.vllm.platform import HalPlatform

    if not isinstance(current_platform, HalPlatform):
        raise HalError(
            f"{SETTING}=1, and vLLM chose {type(current_platform).__name__} instead of hal. The "
            f"plugin runs on CUDA and ROCm, and {SETTING} must be set before vLLM is imported"
        )


def _other_version() -> str | None:
    installed = version("vllm")
    return None if installed.split(".")[:2] == SERIES.split(".") else installed
