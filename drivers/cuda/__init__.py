"""The `cuda` driver, for NVIDIA GPUs. Emulated, it takes Hopper's tiles."""

from collections.abc import Sequence
from glob import glob
from typing import Any

import torch

import hal
from hal.plugins import Kernel, hookimpl

from ..gpu import TritonDriver
from ..machine import Machine
from .ranking import ranked

LEAST_CAPABILITY = 80  # bfloat16 matrix units


class CudaDriver(TritonDriver):
    name = "cuda"
    interface = 1
    priority = 100

    @classmethod
    def present(cls) -> bool:
        """A container is given its GPUs under the host's numbers."""
        return bool((torch.version.cuda and torch.cuda.device_count()) or glob("/dev/nvidia[0-9]*"))

    @classmethod
    def unavailable(cls) -> str | None:
        if torch.version.hip:
            return f"torch {torch.__version__} was built for ROCm, which the rocm driver serves"
        if not torch.version.cuda:
            return f"torch {torch.__version__} was built without CUDA"
        return super().unavailable()

    def kernels(self) -> Sequence[type[Kernel[Any]]]:
        return ranked(self.machine.architecture, super().kernels())

    def _describe(self, properties: Any) -> Machine:
        if properties is None:
            return Machine.emulating("sm_90")
        capability = properties.major * 10 + properties.minor
        if capability < LEAST_CAPABILITY:
            raise hal.HalError(
                f"{self.device} is sm_{capability}; the least is sm_{LEAST_CAPABILITY}"
            )
        shared = properties.shared_memory_per_block_optin
        return Machine(f"sm_{capability}", properties.multi_processor_count, shared)


@hookimpl
def hal_drivers() -> list[type[hal.Driver]]:
    return [CudaDriver]
