"""Poison for memory that a call does not own, and proof that it was left alone."""

import math
import mmap
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import hal
from hal.conformance.case import Declined
from hal.utils.tensors import as_integers

_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_GUARD = 1024  # bytes; a multiple of every alignment that an allocator gives
_WIDEST_GUARD = 1 << 16
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def poison(tensor: Tensor) -> Tensor:
    """Fill with NaN: 0xFF bytes, which integers read as -1, or the one NaN that fnuz has."""
    as_integers(tensor).fill_(-128 if tensor.dtype == torch.float8_e4m3fnuz else -1)
    return tensor


def poisoned(shape: int | tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return poison(torch.empty(shape, dtype=dtype, device=device))


class Sentinels:
    """Puts NaN on both sides of tensors: a stray read shows in results, and a write in `check`."""

    def __init__(self) -> None:
        # Guards keep their tensors alive, so a long run without a check forgets the oldest.
        self._guards: deque[tuple[str, Tensor]] = deque(maxlen=512)

    def around(self, tensor: Tensor, name: str) -> Tensor:
        """A dense copy of the tensor, between sentinels as long as an entry of its first axis."""
        width = min(tensor.nbytes // max(1, len(tensor)), _WIDEST_GUARD) if tensor.dim() else 0
        width += _GUARD - width % _GUARD
        memory = poisoned(tensor.nbytes + 2 * width, torch.uint8, tensor.device)
        self._guards += [(f"before {name}", memory[:width]), (f"after {name}", memory[-width:])]
        inner = memory[width:-width].view(tensor.dtype).view(tensor.shape)
        as_integers(inner).copy_(as_integers(tensor.detach()))
        return inner

    def check(self, *others: "Sentinels") -> None:
        """These and the others hold what they were filled with."""
        guards = [guard for each in (self, *others) for guard in each._guards]
        if guards and (device := guards[0][1].device).type != "cpu":
            torch.get_device_module(device).synchronize(device)  # other streams fill some
        if guards and torch.cat([guard for _, guard in guards]).min() != 0xFF:
            broken = dict.fromkeys(place for place, guard in guards if guard.min() != 0xFF)
            raise AssertionError(f"wrote outside a buffer: {', '.join(broken)}")


class PoisonedAllocations(TorchFunctionMode):
    """Inside this context, uninitialised floating-point tensors hold NaN instead of luck.

    Those from `torch.empty`, as a call's output and LSE are, also get sentinels.
    """

    def __init__(self, sentinels: Sentinels, driver: hal.Driver) -> None:
        super().__init__()
        # In a capture nothing would fill the sentinels until the first replay.
        self._sentinels, self._device = sentinels, None if driver.capturing() else driver.device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _ALLOCATORS or not result.is_floating_point():
            return result
        poison(result)
        plain = func is torch.empty and result.numel() and result.is_contiguous()
        if plain and result.device == self._device:
            return self._sentinels.around(result, f"a new {list(result.shape)} output or temporary")
        return result


class MemoryImage:
    """A copy of every cache or argument, to tell later which pages, slots or tokens changed."""

    def __init__(self, caches: Mapping[str, Mapping[str, Any]]) -> None:
        self._parts = [
            (layer, part, now := torch.atleast_1d(as_integers(tensor)), now.clone())
            for layer, parts in caches.items()
            for part, tensor in parts.items()
            if isinstance(tensor, Tensor) and tensor.numel()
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
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise Declined(f"the device lacks the {size >> 30} GiB that it needs") from None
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
