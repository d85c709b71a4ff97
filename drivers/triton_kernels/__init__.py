"""Our own Triton kernels. Importing this package loads Triton."""

from typing import Any

from hal.plugins import Kernel

from .attention.host import TritonAbsorbed, TritonAttention, TritonRagged
from .attention.merge import TritonMerge
from .attention.pages import TritonGather, TritonWrite
from .common.program import settle_hashes
from .conv.host import TritonConv
from .delta.decode import TritonDeltaDecode
from .delta.hopper.host import HopperDeltaPrefill
from .delta.prefill import TritonDeltaPrefill
from .indexer.host import TritonIndexer
from .scan.decode import TritonScanDecode
from .scan.prefill import TritonScanPrefill
from .sparse.attention import TritonSparse
from .sparse.compressor import TritonCompressor
from .sparse.hopper.host import HopperSparse
from .sparse.write import TritonEntryWrite

KERNELS: tuple[type[Kernel[Any]], ...] = (
    TritonWrite,
    TritonGather,
    TritonAttention,
    TritonRagged,
    TritonAbsorbed,
    TritonMerge,
    TritonEntryWrite,
    HopperSparse,
    TritonSparse,
    TritonCompressor,
    TritonIndexer,
    TritonConv,
    TritonScanPrefill,
    TritonScanDecode,
    HopperDeltaPrefill,
    TritonDeltaPrefill,
    TritonDeltaDecode,
)

settle_hashes(__name__)

__all__ = ["KERNELS"]
