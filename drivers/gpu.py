"""What the `cuda` and `rocm` drivers share: torch calls both kinds of GPU "cuda"."""

import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch

import hal
from hal.plugins import Kernel

from . import torch_kernels
from .machine import Machine
from .planes import PlanesCopy, in_planes

NO_TRITON = "Triton is not installed: GPU builds of torch bring it; to emulate, pip install triton"


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class TritonDriver(hal.Driver):
    """Our Triton kernels, on the GPU or in Triton's interpreter, and plain torch behind them."""

    device_type = "cuda"

    @classmethod
    def unavailable(cls) -> str | None:
        if not torch.cuda.device_count():  # unlike is_available, this leaves fork usable
            return "no GPU is visible"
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
        properties = None
        if device.type == "cuda":
            count = torch.cuda.device_count()
            index = torch.cuda.current_device() if device.index is None else device.index
            if index >= count:
                raise hal.HalError(f"there is no {device}: this machine has {count} GPUs")
            device = torch.device("cuda", index)
            properties = torch.cuda.get_device_properties(device)
        super().__init__(device)
        self.machine = self._describe(properties)
        self._index = None if properties is None else device.index
        self._stream: tuple[int, torch.Stream | None] = -1, None  # the last, and its handle

    @abstractmethod
    def _describe(self, properties: Any) -> Machine:
        """The GPU with these properties, or given None, the one to emulate."""

    def __repr__(self) -> str:
        return f"{super().__repr__()} for {self.machine.architecture}"

    @property
    def fp8_dtype(self) -> torch.dtype | None:
        return next(iter(self.machine.fp8), None)

    def layout(
        self, spec: hal.Spec, limits: hal.Limits, dtype: torch.dtype, page_size: int | None = None
    ) -> dict[str, hal.Part]:
        """A float32 checkpoint lies in planes where our kernels can do with the first for a step.
        A float16 or float32 model needs more bits than that has."""
        parts = super().layout(spec, limits, dtype, page_size)
        if type(spec) not in PlanesCopy.specs or parts["state"].dtype != torch.float32:
            return parts
        if dtype != torch.bfloat16 or self.machine.declines_ring(parts, limits, dtype):
            return parts
        return in_planes(parts)

    def kernels(self) -> Sequence[type[Kernel[Any]]]:
        from .triton_kernels import KERNELS  # loads Triton, which listing drivers must not

        return *KERNELS, PlanesCopy

    def fallbacks(self) -> Sequence[type[Kernel[Any]]]:
        return torch_kernels.KERNELS

    def stream(self) -> torch.Stream | None:
        """Every call asks, and torch finds a stream's handle far sooner than it wraps one."""
        if self._index is None:
            return None
        handle, (known, stream) = torch._C._cuda_getCurrentRawStream(self._index), self._stream
        if handle != known:
            stream = torch.accelerator.current_stream(self._index)
            self._stream = handle, stream
        return stream

    def capturing(self) -> bool:
        return not self.emulated and torch.cuda.is_current_stream_capturing()

    def record_graph(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            result = function()
        return graph.replay, result
