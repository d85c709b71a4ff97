"""Poison for memory that a call does not own, and proof that it was left alone."""

import math
import mmap

import torch
from torch.overrides import TorchFunctionMode

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def as_bytes(tensor):
    """The same memory as integers, which compare equal even where the values are NaN."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def poison(tensor):
    """Fill with NaN: 0xFF bytes, which integers read as -1, or the one NaN that fnuz has."""
    as_bytes(tensor).fill_(-128 if tensor.dtype == torch.float8_e4m3fnuz else -1)
    return tensor


def poisoned(shape, dtype, device):
    return poison(torch.empty(shape, dtype=dtype, device=device))


class PoisonedAllocations(TorchFunctionMode):
    """Inside this context, uninitialised floating-point tensors hold NaN instead of luck."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return poison(result) if func in _ALLOCATORS and result.is_floating_point() else result


class MemoryImage:
    """A copy of every cache, to tell later which pages and slots changed."""

    def __init__(self, caches):
        self._parts = [
            (layer, part, as_bytes(tensor), as_bytes(tensor).clone())
            for layer, parts in caches.items()
            for part, tensor in parts.items()
        ]

    def changes(self, allowed=None):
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


def sparse_pool(size, device):
    """`size` bytes, of which a CPU commits only the pages that are touched."""
    if torch.device(device).type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=torch.uint8)


def carve(pool, offset, count, stride, shape, dtype):
    """`count` dense blocks of `shape`, `stride` elements apart, from byte `offset` of a pool."""
    span = (count - 1) * stride + math.prod(shape)
    flat = pool[offset : offset + span * dtype.itemsize].view(dtype)
    inner = torch.empty(shape, device="meta").stride()
    return flat.as_strided((count, *shape), (stride, *inner))
