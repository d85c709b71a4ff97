"""Tensors that stand for Python objects, since an operator of torch's can take no others."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_numbers = itertools.count(1)
_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _tensor(number: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")  # where reading it is no wait


NO_HANDLE = _tensor(0)


def new_handle(target: object) -> Tensor:
    number = next(_numbers)
    _objects[number] = target
    return _tensor(number)


def target_of(handle: Tensor) -> Any:
    """None for `NO_HANDLE`."""
    return _objects.get(int(handle))
