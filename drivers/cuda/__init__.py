"""The `cuda` driver, for NVIDIA GPUs. Emulated, it takes Hopper's tiles."""

import os
from collections.abc import Sequence
from glob import glob
from typing import Any

import torch

import hal
from hal.plugins import Kernel, hookimpl

from ..gpu import TritonDriver
from ..machine import Machine
from .joined import joined_layout, with_twins
from .ranking import BLACKWELL, ranked
from .trtllm_paged import LATENT_PAGE_SIZES, latent_unserved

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

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Only on request, since a program may bind or read the standard parts.
        asked = os.environ.get("HAL_CUDA_JOIN_LATENT", "") not in ("", "0")
        self._joins_latent = asked and self.machine.architecture in BLACKWELL
        if self._joins_latent:
            self.page_size = LATENT_PAGE_SIZES[0]  # type: ignore[misc]

    def layout(
        self, spec: hal.Spec, limits: hal.Limits, dtype: torch.dtype, page_size: int | None = None
    ) -> dict[str, hal.Part]:
        parts = super().layout(spec, limits, dtype, page_size)
        if not (self._joins_latent and isinstance(spec, hal.LatentAttention)):
            return parts
        unserved = latent_unserved(spec, dtype, page_size or self.page_size)
        return parts if unserved else joined_layout(parts)

    def kernels(self) -> Sequence[type[Kernel[Any]]]:
        return self._for_its_layouts(ranked(self.machine.architecture, super().kernels()))

    def fallbacks(self) -> Sequence[type[Kernel[Any]]]:
        return self._for_its_layouts(super().fallbacks())

    def _for_its_layouts(self, kernels: Sequence[type[Kernel[Any]]]) -> Sequence[type[Kernel[Any]]]:
        return list(with_twins(kernels)) if self._joins_latent else kernels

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
