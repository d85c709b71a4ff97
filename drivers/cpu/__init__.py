"""The `cpu` driver: the plain-torch kernels, after its own for paged attention."""

from collections.abc import Sequence
from typing import Any

import hal
from hal.plugins import Kernel, hookimpl

from ..torch_kernels import KERNELS
from .attention import CpuAttention
from .pages import CpuWrite


class CpuDriver(hal.Driver):
    name = "cpu"
    interface = 1
    priority = 0
    device_type = "cpu"

    def kernels(self) -> Sequence[type[Kernel[Any]]]:
        return (CpuWrite, CpuAttention, *KERNELS)


@hookimpl
def hal_drivers() -> list[type[hal.Driver]]:
    return [CpuDriver]
