"""Kernels in plain torch, for any device. They compute in float32 and never wait for the device."""

from typing import Any

from hal.plugins import Kernel

from .attention import TorchAbsorbed, TorchAttention, TorchRagged
from .compressor import TorchCompressor
from .conv import TorchConv
from .delta import TorchDelta
from .entries import TorchEntryWrite
from .indexer import TorchIndexer
from .merge import TorchMerge
from .pages import TorchGather, TorchWrite
from .scan import TorchScan
from .sparse import TorchSparse

KERNELS: tuple[type[Kernel[Any]], ...] = (
    TorchWrite,
    TorchGather,
    TorchAttention,
    TorchRagged,
    TorchAbsorbed,
    TorchMerge,
    TorchEntryWrite,
    TorchIndexer,
    TorchSparse,
    TorchCompressor,
    TorchConv,
    TorchScan,
    TorchDelta,
)

__all__ = ["KERNELS"]
