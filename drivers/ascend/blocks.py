"""hal's pages as the operators' 128-token blocks."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

import hal
from hal.plugins import Array, Cache, Kernel, Rows

from . import limits
from .limits import BLOCK

S = TypeVar("S", bound=hal.Spec)
N = TypeVar("N", int, Array)


def count_blocks(tokens: N) -> N:
    return -(-tokens // BLOCK)


def find_blocks(rows: Rows, which: Array, blocks: Array, page_size: int) -> Array:
    """Where these blocks of these rows' sequences lie, in a cache viewed [blocks, 128, ...]."""
    per_page = page_size // BLOCK
    entries, within = np.divmod(blocks, per_page)
    return np.asarray(rows.pages(which, entries) * per_page + within)


class BlockKernel(Kernel[S]):
    """Runs an operator on the caches, which takes them only in some forms."""

    def decline_caches(self, caches: Sequence[Cache]) -> str | None:
        return limits.bound(caches)
