"""Ways in which engines lay out caches of their own, for `Rig(allocate=...)`."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import torch
from torch import Tensor

import hal
from hal.cache.storage import allocate_bytes

from .memory import Sentinels, carve, poison, poisoned, sparse_pool

Parts: TypeAlias = Mapping[str, hal.Part]
Layouts: TypeAlias = Mapping[str, tuple[int, Parts]]  # by layer, with its pages or slots
Caches: TypeAlias = dict[str, dict[str, Tensor]]
Allocator: TypeAlias = Callable[[Layouts], Caches]

_MOST_GUARDED = 1 << 30  # bytes


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def guarded_workspace(sentinels: Sentinels, driver: hal.Driver) -> Callable[[int], Tensor]:
    """What `workspace=` takes to have sentinels around it."""
    return lambda size: sentinels.around(allocate_bytes(size, driver, "workspace"), "the workspace")


def guard_caches(runtime: hal.Runtime, readers: Collection[str], sentinels: Sentinels) -> None:
    """Move the caches that hal allocated to between sentinels, unless they fill the device."""
    if 0 < sum(size for _, size in runtime.regions()) <= _MOST_GUARDED:
        runtime.bind(
            {
                layer: {name: sentinels.around(t, f"{layer}/{name}") for name, t in parts.items()}
                for layer, parts in runtime.caches.items()
                if layer not in readers
            }
        )


class Interleaved:
    """One pool per layer whose pages hold every part, with `gap` elements after each page."""

    def __init__(self, device: torch.device, gap: int) -> None:
        self.device, self.gap = device, gap
        self.pools: list[Tensor] = []
        self.views: list[Tensor] = []

    def __call__(self, layouts: Layouts) -> Caches:
        return {name: self._layer(count, parts) for name, (count, parts) in layouts.items()}

    def _layer(self, count: int, parts: Parts) -> dict[str, Tensor]:
        offsets, end = {}, 0
        for name, part in parts.items():
            offsets[name] = _round_up(end, part.align)
            end = offsets[name] + part.bytes
        unit = max(part.dtype.itemsize for part in parts.values())
        stride = _round_up(end, 2 * unit) + self.gap * unit
        pool = poisoned((count + 1) * stride, torch.uint8, self.device)
        views = {
            name: carve(
                pool, offsets[name], count, stride // part.dtype.itemsize, part.shape, part.dtype
            )
            for name, part in parts.items()
        }
        self.pools.append(pool)
        self.views += views.values()
        return views

    def gaps_are_intact(self) -> bool:
        """Poisons the views, after which the pools must hold nothing else."""
        for view in self.views:
            poison(view)
        return all((pool == 0xFF).all() for pool in self.pools)


def heads_first(device: torch.device) -> Allocator:
    """Paged parts that share the last axis of one [pages, heads, page_size, dims] tensor."""

    def layer(count: int, parts: Parts) -> dict[str, Tensor]:
        first = next(iter(parts.values()))
        widths = [part.shape[-1] for part in parts.values()]
        shape = (count, *reversed(first.shape[:-1]), sum(widths))
        fused = torch.empty(shape, dtype=first.dtype, device=device).transpose(1, -2)
        return dict(zip(parts, fused.split(widths, dim=-1)))

    return lambda layouts: {name: layer(*layout) for name, layout in layouts.items()}


def separate(device: torch.device) -> Allocator:
    """A plain tensor per part."""
    return lambda layouts: {
        layer: {
            name: torch.empty((count, *part.shape), dtype=part.dtype, device=device)
            for name, part in parts.items()
        }
        for layer, (count, parts) in layouts.items()
    }


def far_apart(
    shapes: list[tuple[tuple[int, ...], torch.dtype]], count: int, stride: int, device: torch.device
) -> list[Tensor]:
    """For each (shape, dtype), `count` blocks `stride` elements apart, in one sparse pool."""
    sizes = [_round_up(math.prod(shape) * dtype.itemsize, 256) for shape, dtype in shapes]
    widest = max(dtype.itemsize for _, dtype in shapes)
    pool = sparse_pool((count - 1) * stride * widest + sum(sizes), device)
    return [
        carve(pool, sum(sizes[:index]), count, stride, shape, dtype)
        for index, (shape, dtype) in enumerate(shapes)
    ]
