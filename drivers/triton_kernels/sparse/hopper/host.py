"""Launching the Hopper kernel. Importing this module does not load Gluon."""

from collections.abc import Sequence
from typing import Any

import torch

import hal
from hal.plugins import Cache, Setup

from ...common.program import VECTOR_BYTES, without_hopper_gluon
from ..attention import SplitAttention, records_aligned
from ..tiles import Tiles

TILES = Tiles(pairs=64, keys=64, warps=4, stages=1)
HEAD_DIMS, VALUE_DIM = (576, 512), 512
TILE_CHANNELS = 64


class HopperSparse(SplitAttention):
    name = "triton-sparse-hopper"

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        spec, record = setup.spec, setup.spec.record(setup.dtype)
        if reason := without_hopper_gluon(setup):
            return reason
        if setup.dtype != torch.bfloat16:
            return f"it takes bfloat16, not {setup.dtype}"
        if not (spec.shared_kv and spec.head_dim in HEAD_DIMS and spec.out_dim == VALUE_DIM):
            return f"it takes shared_kv, with keys of {HEAD_DIMS} and values of {VALUE_DIM}"
        if record and record.dtype != torch.float8_e4m3fn:
            return f"its 8-bit type is float8_e4m3fn, not {record.dtype}"
        if record and (record.block % TILE_CHANNELS or record.plain > TILE_CHANNELS):
            return (
                f"its scale_block is a multiple of {TILE_CHANNELS}, and its rope_dim at most that"
            )
        return None

    def __init__(self, setup: Setup[hal.SparseAttention]) -> None:
        super().__init__(setup, TILES)

    def decline_caches(self, caches: Sequence[Cache]) -> str | None:
        if records_aligned(self.setup, caches, VECTOR_BYTES):
            return None
        return f"the keys are not aligned to {VECTOR_BYTES} bytes"

    def bind(self, caches: Sequence[Cache]) -> None:
        from .buffers import Constants
        from .kernel import attend_entries_hopper

        sizes = Constants(
            **vars(self.sizes),
            has_tail=self.spec.head_dim > VALUE_DIM,
            record_bytes=self.setup.parts["k"].shape[-1] if self.sizes.quantised else 0,
        )
        self.compile_with(attend_entries_hopper, sizes, caches)
