"""Poison for memory that a call does not own, and proof that it was left alone."""

import math
import mmap
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def as_bytes(tensor: Tensor) -> Tensor:
    """The same memory as integers, which compare equal even where the values are NaN."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def poison(tensor: Tensor) -> Tensor:
    """Fill with NaN: 0xFF bytes, which integers read as -1, or the one NaN that fnuz has."""
    as_bytes(tensor).fill_(-128 if tensor.dtype == torch.float8_e4m3fnuz else -1)
    return tensor


def poisoned(shape: int | tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return poison(torch.empty(shape, dtype=dtype, device=device))


class PoisonedAllocations(TorchFunctionMode):
    """Inside this context, uninitialised floating-point tensors hold NaN instead of luck."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return poison(result) if func in _ALLOCATORS and result.is_floating_point() else result


class MemoryImage:
    """A copy of every cache, to tell later which pages and slots changed."""

    def __init__(self, caches: Mapping[str, Mapping[str, Tensor]]) -> None:
        self._parts = [
            (layer, part, as_bytes(tensor), as_bytes(tensor).clone())
            for layer, parts in caches.items()
            for part, tensor in parts.items()
        ]

    def changes(self, allowed: Mapping[str, Collection[int]] | None = None) -> dict[str, list[int]]:
        """{"layer/part": pages or slots that changed}, less those that `allowed[layer]` holds."""
        flags = [(now != before).reshape(len(now), -1).any(1) for *_, now, before in self._parts]
        if flags:  # one wait for the device, where parallel workers make each wait slow
            flags = torch.cat(flags).cpu().split([len(each) for each in flags])
        found = {}
        for (layer, part, *_), flag in zip(self._parts, flags):
            changed = flag.nonzero().flatten().tolist()
            if stray := sorted(set(changed) - set((allowed or {}).get(layer, ()))):
                found[f"{layer}/{part}"] = stray
        return found


def sparse_pool(size: int, device: torch.device) -> Tensor:
    """`size` bytes, of which a CPU commits only the pages that are touched."""
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=torch.uint8)


def carve(
    pool: Tensor, offset: int, count: int, stride: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """`count` dense blocks of `shape`, `stride` elements apart, from byte `offset` of a pool."""
    span = (count - 1) * stride + math.prod(shape)
    flat = pool[offset : offset + span * dtype.itemsize].view(dtype)
    inner = torch.empty(shape, device="meta").stride()
    return flat.as_strided((count, *shape), (stride, *inner))
