"""What the mixers for long contexts share: pages of entries, which may be packed."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hal.limits import Limits
from hal.ops.base import Cache, Part
from hal.ops.paged import PagedSpec


@dataclass(frozen=True)
class EntrySpec(PagedSpec):
    """A mixer that stores one entry for every `tokens_per_entry` tokens: the last one's vectors.

    Its `write` and `gather` kernels exchange those vectors in the activations' dtype, whatever
    parts they are stored in. A `gather` kernel's rows count entries.
    """

    @abstractmethod
    def vectors(self) -> dict[str, tuple[int, ...]]:
        """The shapes of what one token brings to the cache, by name."""

    def encode(self, vectors: Cache) -> dict[str, Tensor]:
        """Entries [n, ...] as the standard parts hold them."""
        return dict(vectors)

    def decode(self, parts: Cache, dtype: torch.dtype) -> dict[str, Tensor]:
        """The reverse, in float32. `dtype` is the activations'."""
        return {name: part.float() for name, part in parts.items()}

    def visible(self, position: Any) -> Any:
        """How many entries are complete at the token in this position. It takes arrays too."""
        return (position + 1) // self.tokens_per_entry

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        rows = page_size // self.tokens_per_entry
        return {name: Part((rows, *shape), dtype) for name, shape in self.vectors().items()}

    def written(self, call: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
        values = {name: x for name in self.vectors() if (x := getattr(call, name)) is not None}
        return values, dict.fromkeys(values)
