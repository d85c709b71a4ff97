"""A library's attention over a paged cache: padding, sinks, and caches that it cannot read."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Rows, Setup

from .library import LibraryKernel, unreadable_cache

S = TypeVar("S", bound=hal.Attention | hal.LatentAttention)

LATENT_SIZES = 512, 64


class Plan(NamedTuple):
    tokens: int
    spare: Tensor | None  # [tokens, 1], with a bucket: true for padding
    schedule: Any


def latent_unserved(setup: Setup[hal.LatentAttention]) -> str | None:
    sizes = setup.spec.latent_dim, setup.spec.rope_dim
    if sizes != LATENT_SIZES:
        return f"its (latent, rope) sizes are {LATENT_SIZES}, not {sizes}"
    return cache_unserved(setup)


def cache_unserved(setup: Setup[Any], *also: torch.dtype) -> str | None:
    stored = setup.spec.cache_dtype or setup.dtype
    if stored in (setup.dtype, *also):
        return None
    return f"it has no kernel for {setup.dtype} queries of these sizes on a {stored} cache"


class PagedKernel(LibraryKernel[S]):
    capturable = True
    writes_padding: ClassVar[bool]
    """Whether the library writes a bucket's spare tokens."""

    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        self.metadata = setup.limits.tokens // 4 + 8

    def decline_caches(self, caches: Sequence[Cache]) -> str | None:
        return next(filter(None, map(self._unreadable, caches)), None)

    def _unreadable(self, cache: Cache) -> str | None:
        return unreadable_cache(cache)

    def plan(self, rows: Rows) -> Any:
        spare = None
        if rows.bucket:
            flags = np.arange(rows.tokens + -rows.tokens % 4) >= rows.new.sum()
            spare = rows.upload(flags.view(np.int32)).view(torch.bool)[: rows.tokens, None]
        return Plan(rows.tokens, spare, self._schedule(rows))

    def run(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None:
        tokens, spare, schedule = plan
        out = target = call.out[:tokens]
        if len(target) < tokens or not target.is_contiguous():
            out = target.new_empty((tokens, *target.shape[1:]))
        sinks = getattr(call, "sinks", None)
        wanted = call.lse is not None or sinks is not None
        lse = self._attend(schedule, call, cache, out, wanted, workspace)
        if sinks is not None and lse is not None:
            # One library has no sinks, and one takes them only in bfloat16.
            total = torch.logaddexp(lse, sinks.float())
            out.mul_((lse - total).exp_()[..., None])
            lse = total
        if spare is not None and (self.writes_padding or sinks is not None or out is not target):
            out.masked_fill_(spare[..., None], 0)
        if out is not target:
            target.copy_(out[: len(target)])
        if call.lse is not None and lse is not None:
            lse = lse if spare is None else lse.masked_fill(spare, -torch.inf)
            call.lse[:tokens] = lse[: len(call.lse)]

    @abstractmethod
    def _schedule(self, rows: Rows) -> Any: ...

    @abstractmethod
    def _attend(
        self, schedule: Any, call: Any, cache: Cache, out: Tensor, lse: bool, workspace: Tensor
    ) -> Tensor | None:
        """Fill `out`, which is contiguous. With `lse`, return it in base e, as [tokens, heads]."""
