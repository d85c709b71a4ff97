"""KV caches, state caches and sequence-mixer kernels behind one interface, for any chip."""

import importlib
from typing import TYPE_CHECKING, Any

from hal.batch import Batch
from hal.errors import HalError, OutOfCache
from hal.limits import Bucket, Limits
from hal.models.cache_plan import CachePlan, plan_cache
from hal.ops.attention import Attention
from hal.ops.base import Part, Spec
from hal.ops.compressor import Compressor
from hal.ops.conv import CausalConv
from hal.ops.delta import GatedDelta
from hal.ops.indexer import Indexer
from hal.ops.latent import LatentAttention
from hal.ops.linear import LinearAttention
from hal.ops.mamba2 import Mamba2
from hal.ops.ragged import RaggedAttention
from hal.ops.shard import Shard
from hal.ops.sparse import SparseAttention
from hal.plugins.driver import Driver
from hal.plugins.selection import drivers, select
from hal.pool.manager import PoolStats
from hal.pool.pool import Pool
from hal.pool.sequences import Sequence
from hal.runtime.runtime import Runtime
from hal.runtime.step import Step

__all__ = [
    "Attention",
    "Batch",
    "Bucket",
    "CachePlan",
    "CausalConv",
    "Compressor",
    "Driver",
    "GatedDelta",
    "HalError",
    "Indexer",
    "LatentAttention",
    "Limits",
    "LinearAttention",
    "Mamba2",
    "OutOfCache",
    "Part",
    "Pool",
    "PoolStats",
    "RaggedAttention",
    "Runtime",
    "Sequence",
    "Shard",
    "SparseAttention",
    "Spec",
    "Step",
    "drivers",
    "plan_cache",
    "select",
]


if not TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name: str) -> Any:
        """`hal.engines` works after a plain `import hal`, and is imported only on use."""
        if name != "engines":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("hal.engines")
