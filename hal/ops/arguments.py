"""Checking a tensor against the description of an argument."""

from typing import Any

import torch
from torch import Tensor

from hal.errors import HalError
from hal.ops.base import FLOATS, Arg


def check_tensor(
    arg: Arg, tensor: Any, length: int, dtype: torch.dtype, device: torch.device
) -> None:
    """`length` is the least that the leading axis must hold."""
    name = arg.label or arg.name
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise HalError(f"{name} must be a tensor, and dense, not {tensor!r:.80}")
    shape = tensor.shape
    if (shape[1:] if arg.leading else shape) != arg.shape:
        wanted = ", ".join(map(str, (arg.leading, *arg.shape) if arg.leading else arg.shape))
        raise HalError(f"{name} has shape {list(shape)}, and must be [{wanted}]")
    if arg.leading and shape[0] < length:
        raise HalError(f"{name} holds {shape[0]} {arg.leading}, and the step has {length}")
    dtype = arg.dtype or dtype
    if tensor.dtype != dtype and not (arg.parameter and tensor.dtype in FLOATS):
        wanted = "float32, bfloat16 or float16" if arg.parameter else str(dtype)
        raise HalError(f"{name} is {tensor.dtype}, and must be {wanted}")
    if tensor.device != device:
        raise HalError(f"{name} is on {tensor.device}, and the runtime is on {device}")
