"""Our own Triton kernels. Importing this package loads Triton."""

from typing import Any

from hal.plugins import Kernel

from .attention import TritonAbsorbed, TritonAttention, TritonRagged
from .conv import TritonConv
from .delta import TritonDeltaDecode, TritonDeltaPrefill
from .merge import TritonMerge
from .pages import TritonGather, TritonWrite
from .scan_decode import TritonScanDecode
from .scan_prefill import TritonScanPrefill

KERNELS: tuple[type[Kernel[Any]], ...] = (
    TritonWrite,
    TritonGather,
    TritonAttention,
    TritonRagged,
    TritonAbsorbed,
    TritonMerge,
    TritonConv,
    TritonScanPrefill,
    TritonScanDecode,
    TritonDeltaPrefill,
    TritonDeltaDecode,
)

__all__ = ["KERNELS"]
