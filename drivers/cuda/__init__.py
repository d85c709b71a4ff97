"""The `cuda` driver: Triton kernels on NVIDIA GPUs, or in Triton's interpreter on the CPU."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch

import hal
from hal.plugins import Kernel, hookimpl

from .. import torch_kernels

NO_TRITON = "Triton is not installed: install hal with the extra [triton]"
LEAST_CAPABILITY = (8, 0)  # bfloat16 matrix units


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class CudaDriver(hal.Driver):
    name = "cuda"
    interface = 1
    priority = 100
    device_type = "cuda"

    @classmethod
    def present(cls) -> bool:
        if torch.version.cuda is None:
            return os.path.exists("/dev/nvidia0")
        return torch.cuda.device_count() > 0  # unlike is_available, this leaves fork usable

    @classmethod
    def unavailable(cls) -> str | None:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} was built without CUDA"
        if not cls.present():
            return "no NVIDIA GPU is visible"
        if _interpreting():
            return "TRITON_INTERPRET is set, so kernels would not run on the GPU"
        return None if find_spec("triton") else NO_TRITON

    @classmethod
    def cannot_emulate(cls) -> str | None:
        if not find_spec("triton"):
            return NO_TRITON
        if not _interpreting():
            return "set TRITON_INTERPRET=1"
        loaded = sys.modules.get("triton.language")
        if loaded and type(loaded.sum).__name__ != "InterpretedFunction":
            return "Triton was imported before TRITON_INTERPRET was set"
        return None

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":
            count = torch.cuda.device_count()
            index = torch.cuda.current_device() if device.index is None else device.index
            if index >= count:
                raise hal.HalError(f"there is no {device}: this machine has {count} GPUs")
            device = torch.device("cuda", index)
            if (found := torch.cuda.get_device_capability(device)) < LEAST_CAPABILITY:
                raise hal.HalError(
                    f"{device} has compute capability {found}, and the least is {LEAST_CAPABILITY}"
                )
        super().__init__(device)

    def kernels(self) -> Sequence[type[Kernel[Any]]]:
        from ..triton_kernels import KERNELS  # loads Triton, which listing drivers must not

        return KERNELS

    def fallbacks(self) -> Sequence[type[Kernel[Any]]]:
        return torch_kernels.KERNELS

    def capturing(self) -> bool:
        return not self.emulated and torch.cuda.is_current_stream_capturing()

    def record_graph(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            result = function()
        return graph.replay, result


@hookimpl
def hal_drivers() -> list[type[hal.Driver]]:
    return [CudaDriver]
