"""Writing tokens into pages with NumPy, whose indexing costs a third of torch's for few tokens."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import hal
from hal.plugins import QUANTISED, Cache, Kernel, Write

from ..torch_kernels.pages import stored


class CpuWrite(Kernel[hal.Spec]):
    name = "cpu-write"
    specs = (hal.Attention, hal.LatentAttention)
    roles = ("write",)

    def run(self, plan: None, call: Write, cache: Cache, workspace: Tensor) -> None:
        size, where = self.setup.page_size, call.locations.numpy()
        for name, values in call.values.items():
            part = cache[name]
            if values.dtype != part.dtype or part.dtype in QUANTISED:
                values = stored(values, part.dtype, call.scales[name])
            target, source = _array(part), _array(values)
            if call.dense and len(where) == 1:  # as in the decode of one sequence
                target[divmod(where.item(), size)] = source[0]
                continue
            places = where[: len(source)]
            source = source[: len(places)]
            if not call.dense:
                valid = (places >= 0) & (places < size * len(target))
                places, source = places[valid], source[valid]
            target[divmod(places, size)] = source


def _array(tensor: Tensor) -> NDArray[Any]:
    """The same memory. NumPy lacks most of the narrow types, so those are seen as integers."""
    if (size := tensor.element_size()) < 4:
        tensor = tensor.view(torch.int16 if size == 2 else torch.uint8)
    return tensor.numpy(force=tensor.requires_grad)
