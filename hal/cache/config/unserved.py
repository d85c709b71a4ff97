"""Caches that can be sized, and that no kernel serves. `open` refuses these specs."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from hal.errors import HalError, require_multiple
from hal.limits import Limits
from hal.ops.base import Cache, Part, Spec
from hal.ops.paged import PagedSpec
from hal.ops.scan import ScanShape, ScanSpec, ring_cells


@dataclass(frozen=True)
class Unserved(Spec):
    def _refuse(self) -> NoReturn:
        raise HalError(f"hal has no kernels for {type(self).__name__} yet")

    def _args(self) -> NoReturn:
        self._refuse()


@dataclass(frozen=True)
class DeltaRule(Unserved, ScanSpec):
    """The gated delta rule, as a checkpoint and a ring whose values are β(v - k·S)."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    per_channel: bool = False  # a decay for each key channel, as in Kimi's
    state_dtype: torch.dtype = torch.float32

    @property
    def scan(self) -> ScanShape:
        sizes = self.heads, self.key_heads, self.key_dim, self.value_dim
        return ScanShape(*sizes, True, self.state_dtype, self.key_dim**-0.5, None)

    def _check(self) -> None:
        self._require_sizes("heads", "key_heads", "key_dim", "value_dim")
        require_multiple("heads", self.heads, "key_heads", self.key_heads)

    def _parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        parts = super()._parts(limits, dtype, page_size)
        if self.per_channel:  # the log-decays, then the step
            shape = self.heads, self.key_dim + 1, ring_cells(limits, dtype)
            parts["ring_gates"] = Part(shape, torch.float32)
        return parts

    def _export(self, slot: Cache, length: int) -> NoReturn:
        self._refuse()


@dataclass(frozen=True)
class Indexer(Unserved, PagedSpec):
    """The keys by which sparse attention picks its tokens: one a token, on every rank."""

    head_dim: int

    def _check(self) -> None:
        self._require_sizes("head_dim")

    def _parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        return {"k": Part((page_size, self.head_dim), dtype)}

    def _out(self) -> NoReturn:
        self._refuse()

    def _written(self, call: Any) -> NoReturn:
        self._refuse()
