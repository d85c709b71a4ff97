"""How the device reports a row that it refused, to a host that does not wait."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hal.errors import HalError

BY_KERNEL, BY_CORE = 0, 1


class Faults:
    """Each state layer has cells in pinned memory, which hold 0 or `past << 32 | source + 1`."""

    def __init__(self, layers: Sequence[str], device: torch.device) -> None:
        self._layers, count = layers, len(layers)
        pinned = device.type != "cpu" and count > 0
        with torch.inference_mode(False):
            cells = torch.zeros(count, 2, dtype=torch.int64, device="cpu", pin_memory=pinned)
            self._worst = torch.zeros(count, dtype=torch.int64, device=device)
            self.cells = {
                name: cells[at, BY_KERNEL : BY_KERNEL + 1] for at, name in enumerate(layers)
            }
            self._copies = {
                name: (self._worst[at], cells[at, BY_CORE]) for at, name in enumerate(layers)
            }
        self._values = cells.numpy()

    def report(self, layer: str, fault: Tensor) -> None:
        """For torch's operators, which cannot write pinned memory on a condition."""
        worst, cell = self._copies[layer]
        torch.maximum(worst, fault, out=worst)
        cell.copy_(worst, non_blocking=True)

    def raise_any(self) -> None:
        if not np.count_nonzero(self._values):
            return
        values = self._values.copy()  # the device and other threads write them
        if not values.any():  # another lane's `plan` has just reported it
            return
        at, column = (int(found[0]) for found in values.nonzero())
        past, slot = divmod(int(values[at, column]) - 1, 2**32)
        self._values[:] = 0
        self._worst.zero_()
        raise HalError(
            f"layer {self._layers[at]!r}, slot {slot}: a row of an earlier step had a past of "
            f"{past}, which the slot could not give, or drafts that were settled. Its outputs were "
            "NaN, and its slot is as it was"
        )
