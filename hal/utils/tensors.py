"""Checking, staging and carving tensors."""

import math

import numpy as np
import torch
from torch import Tensor

from hal.errors import HalError
from hal.utils.fields import Array

SCRATCH_ALIGN = 256


def is_aligned(tensor: Tensor, alignment: int) -> bool:
    """Whether the last axis is dense, and each vector along it as aligned as its size allows."""
    if alignment == 1:
        return True
    *outer, last = tensor.stride()
    size, width = tensor.element_size(), tensor.shape[-1]
    found = math.gcd(tensor.data_ptr(), math.gcd(*outer) * size)
    return (last == 1 or width == 1) and found % math.gcd(alignment, width * size) == 0


def aligned(tensor: Tensor, alignment: int) -> Tensor:
    if is_aligned(tensor, alignment):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def check_writable(out: Tensor) -> None:
    if overlaps_itself(out):
        raise HalError(f"out has strides {out.stride()}, so its elements share addresses")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise HalError("out was made in inference mode, and cannot be written outside it")


def as_bits(tensor: Tensor) -> Tensor:
    """A view that indexing works on: devices lack many operations on 8-bit floats."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def as_integers(tensor: Tensor) -> Tensor:
    """The same memory as integers, which compare equal even where the values are NaN."""
    sizes = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(sizes[tensor.element_size()])


def store_where(target: Tensor, indices: Tensor, values: Tensor, chosen: Tensor) -> None:
    """`target[indices[i]] = values[i]` where `chosen[i]`, without the wait that a mask would cost.

    torch has no masked store, so this adds the difference of the bits. The other entries add 0,
    which cannot undo a write of another entry's, or of another stream's.
    """
    target, values = as_integers(target), as_integers(values)
    change = (values - target[indices]).mul_(chosen.view(-1, *[1] * (target.dim() - 1)))
    target.index_add_(0, indices, change)


def host_bytes(tensor: Tensor) -> memoryview:
    """Its elements in order. On an accelerator this waits."""
    if not tensor.numel():
        return memoryview(b"")
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def to_device(array: Array, device: torch.device) -> Tensor:
    """A copy of a host array, made without waiting for the device."""
    copy = torch.from_numpy(np.array(array, order="C"))
    if device.type not in ("cpu", "cuda"):  # CUDA stages pageable memory; others may wait for it
        copy = copy.pin_memory()
    return copy.to(device, non_blocking=True)


class Scratch:
    """Named tensors laid out in a kernel's workspace."""

    def __init__(self, **tensors: tuple[tuple[int, ...], torch.dtype]) -> None:
        self._layout = []
        self._views: dict[int, dict[str, Tensor]] = {}
        self.bytes = 0
        for name, (shape, dtype) in tensors.items():
            size = math.prod(shape) * dtype.itemsize
            self._layout.append((name, slice(self.bytes, self.bytes + size), shape, dtype))
            self.bytes += size + -size % SCRATCH_ALIGN

    def views(self, workspace: Tensor) -> dict[str, Tensor]:
        address = workspace.data_ptr()
        if address not in self._views:
            with torch.inference_mode(False):
                self._views[address] = {
                    name: workspace[where].view(dtype).view(shape)
                    for name, where, shape, dtype in self._layout
                }
        return self._views[address]
