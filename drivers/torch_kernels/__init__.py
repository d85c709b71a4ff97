"""Kernels in plain torch, for any device. They compute in float32 and never wait for the device."""

from typing import Any

from hal.plugins import Kernel

from .attention import TorchAbsorbed, TorchAttention, TorchRagged
from .conv import TorchConv
from .delta import TorchDelta
from .merge import TorchMerge
from .pages import TorchGather, TorchWrite
from .scan import TorchScan

KERNELS: tuple[type[Kernel[Any]], ...] = (
    TorchWrite,
    TorchGather,
    TorchAttention,
    TorchRagged,
    TorchAbsorbed,
    TorchMerge,
    TorchConv,
    TorchScan,
    TorchDelta,
)

__all__ = ["KERNELS"]
