"""The `example` driver. Listing drivers imports this file, so it must load no kernel library."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

import hal
from hal.plugins import Kernel, hookimpl

ALIGN = 4096  # bytes; the imagined chip's DMA engine wants its buffers on these boundaries
BLOCK = 8  # channels of a key that it loads together


class ExampleDriver(hal.Driver):
    name = "example"
    interface = 1
    priority = -10  # below `cpu`, so that installing this changes no selection; a chip takes 50
    device_type = "cpu"
    page_size = 32

    def layout(
        self, spec: hal.Spec, limits: hal.Limits, dtype: torch.dtype, page_size: int | None = None
    ) -> dict[str, hal.Part]:
        parts = super().layout(spec, limits, dtype, page_size)
        if isinstance(spec, hal.Attention) and not spec.cache_dtype and not spec.head_dim % BLOCK:
            size, heads, width = parts.pop("k").shape
            parts["k_blocks"] = hal.Part((heads, width // BLOCK, size, BLOCK), dtype)
            parts["k_sums"] = hal.Part((size, heads), torch.float32)
        return {name: replace(part, align=ALIGN) for name, part in parts.items()}

    def kernels(self) -> Sequence[type[Kernel[Any]]]:
        from .attention import ExampleDecode, ExampleGather, ExampleWrite

        return [ExampleWrite, ExampleGather, ExampleDecode]

    def fallbacks(self) -> Sequence[type[Kernel[Any]]]:
        from hal_drivers.torch_kernels import KERNELS

        return list(KERNELS)


@hookimpl
def hal_drivers() -> list[type[hal.Driver]]:
    return [ExampleDriver]


@hookimpl
def hal_kernels(driver: hal.Driver) -> list[type[Kernel[Any]]]:
    """Offers one kernel to somebody else's driver."""
    if driver.name != "cpu":
        return []
    from .merge import ExampleMerge

    return [ExampleMerge]
