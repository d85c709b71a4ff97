"""hal's pages as the operators' 128-token blocks."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor

import hal
from hal.plugins import Array, Cache, Kernel, Rows

from . import limits
from .limits import BLOCK

S = TypeVar("S", bound=hal.Spec)


def count_blocks(tokens: int) -> int:
    return -(-tokens // BLOCK)


def find_blocks(rows: Rows, which: Array, blocks: Array, page_size: int) -> Array:
    """Where these blocks of these rows' sequences lie, in a cache viewed [blocks, 128, ...]."""
    per_page = page_size // BLOCK
    entries, within = np.divmod(blocks, per_page)
    return np.asarray(rows.pages(which, entries) * per_page + within)


class BlockKernel(Kernel[S]):
    """Runs an operator on the caches, or `plain` if they are bound in a form that it refuses."""

    plain: ClassVar[type[Kernel[Any]]]
    _fallback: Kernel[Any] | None = None

    def bind(self, caches: Sequence[Cache]) -> None:
        reason = limits.bound(caches)
        if reason and self.plain not in self.setup.others:
            raise hal.HalError(
                f"{self.name} cannot use these caches, and {self.plain.name} is forbidden: {reason}"
            )
        self._fallback = self.plain(self.setup) if reason else None
        self.capturable = type(self).capturable and not reason
        self.note = type(self).note
        if reason:
            self.note = f"gives way to {self.plain.name} (fallback): {reason}"

    def plan(self, rows: Rows) -> Any:
        return self._fallback.plan(rows) if self._fallback else self.plan_blocks(rows)

    def run(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None:
        if self._fallback:
            self._fallback.run(plan, call, cache, workspace)
        else:
            self.run_blocks(plan, call, cache, workspace)

    def plan_blocks(self, rows: Rows) -> Any:
        return rows

    @abstractmethod
    def run_blocks(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None: ...
