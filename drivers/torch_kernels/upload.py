"""Sending a plan's indices to the device."""

import numpy as np
import torch
from torch import Tensor

from hal.plugins import Array, to_device


def upload(array: Array, device: torch.device) -> Tensor:
    """CUDA stages pageable memory itself. torch_npu waits for its stream instead, unless pinned."""
    if device.type in ("cpu", "cuda"):
        return to_device(array, device)
    return torch.from_numpy(np.array(array, order="C")).pin_memory().to(device, non_blocking=True)
