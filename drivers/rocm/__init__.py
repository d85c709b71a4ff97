"""The `rocm` driver, for AMD GPUs. Emulated, it takes the tiles that HAL_ROCM_ARCH names."""

import os
from typing import Any

import torch

import hal
from hal.plugins import hookimpl

from ..gpu import TritonDriver
from ..machine import SHARED, Machine

ARCHITECTURES = [name for name in SHARED if name.startswith("gfx")]


class RocmDriver(TritonDriver):
    name = "rocm"
    interface = 1
    priority = 90

    @classmethod
    def present(cls) -> bool:
        return bool(torch.version.hip and torch.cuda.device_count()) or os.path.exists("/dev/kfd")

    @classmethod
    def unavailable(cls) -> str | None:
        if not torch.version.hip:
            return f"torch {torch.__version__} was built without ROCm"
        return super().unavailable()

    def _describe(self, properties: Any) -> Machine:
        if properties is not None:
            name = properties.gcnArchName.partition(":")[0]  # as in "gfx942:sramecc+:xnack-"
            return Machine(name, properties.multi_processor_count, SHARED.get(name, 0))
        name = os.environ.get("HAL_ROCM_ARCH") or "gfx942"
        if name not in ARCHITECTURES:
            raise hal.HalError(f"HAL_ROCM_ARCH is {name!r}, and must be one of {ARCHITECTURES}")
        return Machine.emulating(name)


@hookimpl
def hal_drivers() -> list[type[hal.Driver]]:
    return [RocmDriver]
