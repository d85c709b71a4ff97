"""What the mixers with a paged cache share: quantisation, writes and gathers."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hal.errors import HalError, require_positive
from hal.ops.base import FLOATS, Role, Spec, require_dtype

DEFAULT_PAGE_SIZE = 16
QUANTISED = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.int8)

Scale: TypeAlias = float | Tensor | None
"""A quantised cache stores x / scale. None is 1; a tensor has one element."""


class Write(NamedTuple):
    """Store `values[part][i] / scales[part]` at `locations[i]`, saturating.

    Where an entry stands for m tokens, only a location with location % m == m - 1 is stored, as
    entry location // m.
    """

    values: Mapping[str, Tensor]
    scales: Mapping[str, Scale]
    locations: Tensor  # int32 on the device: page * page_size + offset
    dense: bool  # if not, locations outside the cache may occur, and are skipped


class Gather(NamedTuple):
    """Copy each row's positions past .. past + new to `targets[part][start:]`, times the scale."""

    targets: Mapping[str, Tensor]
    scales: Mapping[str, Scale]


@dataclass(frozen=True)
class PagedSpec(Spec):
    """A mixer whose history grows with its tokens. Its parts are [entries of a page, ...]."""

    roles: ClassVar[tuple[Role, ...]] = ("write", "long", "short")
    scaled_parts: ClassVar[tuple[str, ...]] = ()  # the parts for which a call has a `<part>_scale`

    @property
    def tokens_per_entry(self) -> int:
        """A page of `page_size` tokens stores page_size // tokens_per_entry entries."""
        return 1

    @property
    def reach(self) -> int | None:
        """The most tokens that a query sees, itself included. None if it sees all before it."""
        return None

    def first_reached(self, past: Any) -> Any:
        """The first position that a query after `past` tokens sees. It takes arrays too."""
        if self.reach is None:
            return past * 0
        behind = past - self.reach + 1
        return behind * (behind > 0)

    @abstractmethod
    def written(self, call: Any) -> tuple[dict[str, Tensor], dict[str, Scale]]:
        """The values and scales that a call stores, by part."""


def check_cache_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None:
        require_dtype("cache_dtype", dtype, FLOATS + QUANTISED)


def check_scale(name: str, scale: Scale, stored: torch.dtype | None, device: torch.device) -> None:
    if scale is None:
        return
    if stored not in QUANTISED and (isinstance(scale, Tensor) or scale != 1):
        raise HalError(f"{name} is for a quantised cache, and cache_dtype is {stored}")
    if not isinstance(scale, Tensor):
        require_positive(name, scale)
    elif scale.numel() != 1 or scale.device != device or scale.dtype not in FLOATS:
        raise HalError(
            f"{name} must be a number or one float on {device}, not {scale.dtype} "
            f"{list(scale.shape)} on {scale.device}"
        )
