"""Reading and storing what a cache holds, in the standard parts, outside any step."""

from typing import Protocol

import numpy as np
from torch import Tensor

from hal.ops.base import Cache
from hal.utils.fields import Array
from hal.utils.tensors import as_bits, to_device


class Access(Protocol):
    """Tokens are [n, ...] by part, as they are stored: quantised values are not scaled.

    Where an entry stands for several tokens, these count entries.
    """

    def read_tokens(self, cache: Cache, pages: Array, first: int, count: int) -> Cache:
        """`count` tokens from the `first` on, of a sequence that has these pages."""

    def write_tokens(self, cache: Cache, pages: Array, first: int, tokens: Cache) -> None: ...

    def read_slot(self, cache: Cache, slot: int) -> Cache:
        """The parts of one slot. They may be views, so change them only for `write_slot`."""

    def write_slot(self, cache: Cache, slot: int, parts: Cache) -> None:
        """Store the parts that `read_slot` gave."""


class StandardAccess:
    """For the standard layout, which the core may index."""

    def read_tokens(self, cache: Cache, pages: Array, first: int, count: int) -> Cache:
        cells = _cells(cache, pages, first, count)
        return {name: as_bits(part)[cells].view(part.dtype) for name, part in cache.items()}

    def write_tokens(self, cache: Cache, pages: Array, first: int, tokens: Cache) -> None:
        cells = _cells(cache, pages, first, len(next(iter(tokens.values()))))
        for name, values in tokens.items():
            as_bits(cache[name])[cells] = as_bits(values)

    def read_slot(self, cache: Cache, slot: int) -> Cache:
        return {name: part[slot] for name, part in cache.items()}

    def write_slot(self, cache: Cache, slot: int, parts: Cache) -> None:
        """They are views."""


def _cells(cache: Cache, pages: Array, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each token's page, and its offset there."""
    part = next(iter(cache.values()))
    entries, offsets = np.divmod(np.arange(first, first + count), part.shape[1])
    return to_device(pages[entries], part.device), to_device(offsets, part.device)
