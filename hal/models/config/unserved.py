"""Caches that can be sized, and that no kernel serves. `open` refuses these specs."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from hal.errors import HalError
from hal.limits import Limits
from hal.ops.base import Part, Spec
from hal.ops.paged import PagedSpec


@dataclass(frozen=True)
class Unserved(Spec):
    def _refuse(self) -> NoReturn:
        raise HalError(f"hal has no kernels for {type(self).__name__} yet")

    def arguments(self) -> NoReturn:
        self._refuse()


@dataclass(frozen=True)
class Indexer(Unserved, PagedSpec):
    """The keys by which sparse attention picks its tokens: one a token, on every rank."""

    head_dim: int

    def check(self) -> None:
        self.require_sizes("head_dim")

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        return {"k": Part((page_size, self.head_dim), dtype)}

    def output_shape(self) -> NoReturn:
        self._refuse()

    def written(self, call: Any) -> NoReturn:
        self._refuse()
