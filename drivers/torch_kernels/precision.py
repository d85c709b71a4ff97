"""Keeping the caller's autocast from narrowing a kernel's float32 products."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from hal.plugins import Kernel

F = TypeVar("F", bound=Callable[..., None])


def without_autocast(method: F) -> F:
    @wraps(method)
    def exact(kernel: Kernel[Any], *args: Any) -> None:
        if not torch.is_autocast_enabled(kernel.device.type):  # the context takes microseconds
            return method(kernel, *args)
        with torch.autocast(kernel.device.type, enabled=False):
            method(kernel, *args)

    return cast(F, exact)
