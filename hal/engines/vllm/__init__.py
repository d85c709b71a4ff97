"""The plugin that makes vLLM run its sequence mixers on hal, when HAL_VLLM=1.

vLLM calls the two entry points here in each of its processes. Unless the setting is on, they
return at once, and nothing else in this package is imported.
"""

import os
from importlib.metadata import version

from hal import HalError

__all__: list[str] = []

SETTING = "HAL_VLLM"
SERIES = "0.33"


def enabled() -> bool:
    return os.environ.get(SETTING) == "1"


def find_platform() -> str | None:
    """The platform for vLLM to use. vLLM swallows errors here, so refusing is left to `start`."""
    if not enabled() or _other_version():
        return None
    from vllm.platforms import builtin_platform_plugins

    found = {name for name, probe in builtin_platform_plugins.items() if probe()}
    if os.environ.get("HAL_DRIVER") == "cpu":
        found = {"cpu"}
    if found & {"cuda", "rocm"}:
        return f"{__name__}.gpu.GpuPlatform"
    return None if found - {"cpu"} else f"{__name__}.cpu.platform.CpuPlatform"


def start() -> None:
    """Refuse to go on if hal was asked for and would not run."""
    if (value := os.environ.get(SETTING, "")) not in ("", "0", "1"):
        raise HalError(f"{SETTING} is {value!r}, and must be 0 or 1; HAL_DRIVER names a driver")
    if not enabled():
        return
    if other := _other_version():
        raise HalError(f"{SETTING}=1 needs vLLM {SERIES}, and {other} is installed")
    os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")

    from vllm.platforms import current_platform

    from hal.engines.vllm.platform import HalPlatform

    if not isinstance(current_platform, HalPlatform):
        raise HalError(
            f"{SETTING}=1, and vLLM chose {type(current_platform).__name__} instead of hal. The "
            "plugin runs on CUDA, ROCm and CPUs, with VLLM_TARGET_DEVICE not set to cpu, and "
            f"{SETTING} must be set before vLLM is imported"
        )


def _other_version() -> str | None:
    installed = version("vllm")
    return None if installed.split(".")[:2] == SERIES.split(".") else installed
