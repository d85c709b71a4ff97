"""What a driver is."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from hal.errors import HalError, require_int, require_multiple
from hal.limits import Limits, check_limits
from hal.ops.base import Part, Spec, StateSpec, check_spec, require_dtype
from hal.ops.paged import DEFAULT_PAGE_SIZE, PagedSpec
from hal.ops.span import SPAN
from hal.utils.fields import ByGroup

if TYPE_CHECKING:
    from hal.runtime import Runtime


def free_host_memory() -> int:
    info = Path("/proc/meminfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class Driver(ABC):
    """One kind of chip. `hal.select` makes an instance for one device."""

    name: ClassVar[str]
    interface: ClassVar[int]
    """The version of the plugin interface that it was written for."""
    priority: ClassVar[int]
    """Of the available drivers, the highest is selected."""
    device_type: ClassVar[str]
    page_size: ClassVar[int] = DEFAULT_PAGE_SIZE
    """Tokens in a page, unless the engine asks for another size."""
    aligns_every_part: ClassVar[bool] = False
    """Whether `align=` applies to each part of each layer, and not only to the pool."""
    contiguous_parts: ClassVar[bool] = False
    """Whether its kernels need each part contiguous. `hal.Pool` then splits its memory once."""

    @classmethod
    def present(cls) -> bool:
        """Whether the machine has its chip. This must create no device context."""
        return True

    @classmethod
    def unavailable(cls) -> str | None:
        """Why it cannot run on its chip here, if it cannot. This must create no device context."""
        return None

    @classmethod
    def cannot_emulate(cls) -> str | None:
        """Why it cannot run on the CPU instead, if it cannot."""
        return "it has no emulation"

    def __init__(self, device: torch.device) -> None:
        """Given the CPU, this must work on any machine: `layout` is asked of absent chips."""
        self.device = device

    def __repr__(self) -> str:
        return f"{self.name} driver on {self.device}{' (emulated)' if self.emulated else ''}"

    @property
    def emulated(self) -> bool:
        return self.device.type != self.device_type

    @property
    def fp8_dtype(self) -> torch.dtype | None:
        """The 8-bit float to give as `cache_dtype` on this device; None if it converts none."""
        return torch.float8_e4m3fn if self.device_type == "cpu" else None

    @abstractmethod
    def kernels(self) -> Sequence[type[Any]]:
        """Its subclasses of `Kernel`, best first."""

    def fallbacks(self) -> Sequence[type[Any]]:
        """Kernels for what all others decline. `Runtime.explain` shows each use."""
        return ()

    def stream(self) -> torch.Stream | None:
        """The stream that calls now go to; None where they run at once."""
        return None if self.device.type == "cpu" else torch.accelerator.current_stream(self.device)

    def capturing(self) -> bool:
        """Whether launches are now being recorded into a graph."""
        return False

    def record_graph(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Record the function's launches. Returns what replays them, and its result."""
        raise HalError(f"the {self} has no graphs")

    def free_memory(self) -> int:
        """Bytes that could be allocated on the device now."""
        if self.device.type != "cpu":
            return torch.accelerator.get_memory_info(self.device)[0]
        return free_host_memory()

    def layout(
        self, spec: Spec, limits: Limits, dtype: torch.dtype, page_size: int | None = None
    ) -> dict[str, Part]:
        """The parts of one page or slot of a layer. Nothing is allocated.

        These are the standard ones. A driver that gives others needs `write` and `gather` kernels
        with `own_layout` for that spec, and then leaves out no slot's `span`.
        """
        check_spec(spec)
        check_limits(limits)
        require_dtype("dtype", dtype)
        ratio = spec.tokens_per_entry if isinstance(spec, PagedSpec) else 1
        size = math.lcm(self.page_size, ratio) if page_size is None else page_size
        size = require_int("page_size", size)
        require_multiple("page_size", size, "the layer's ratio", ratio)
        parts = spec.parts(limits, dtype, size)
        if isinstance(spec, StateSpec):
            parts.setdefault(SPAN, Part((1,), torch.int32))
        return parts

    def open(
        self,
        layers: Mapping[str, Spec],
        limits: Limits,
        *,
        dtype: torch.dtype,
        page_size: ByGroup[int] | None = None,
        num_pages: ByGroup[int] | None = None,
        num_slots: ByGroup[int] | None = None,
        memory: int | str | None = None,
        align: int | str | None = None,
        shared: Mapping[str, str] | None = None,
        cache_groups: Mapping[str, Sequence[str]] | None = None,
        workspace: torch.Tensor | Callable[[int], torch.Tensor] | None = None,
        context_chunk: int | None = None,
        kernels: Sequence[str] | None = None,
        fallbacks: bool | None = None,
        device_lengths: bool = False,
    ) -> Runtime:
        """Pick kernels, reserve workspace, allocate and compile.

        Args:
            page_size: Tokens in a page, by default the driver's `page_size`, or its least multiple
                that every `ratio` in the cache group divides.
            num_pages, num_slots, memory: How much cache to allocate. Slots default to
                `limits.rows`. A window gets the pages that so many sequences can use, and the
                widest groups the rest of `memory`. With none of the three, the engine allocates
                and calls `Runtime.bind`.
            align: Bytes that each of `Runtime.regions()` starts and ends on a multiple of.
            shared: From a layer that only attends to the layer whose cache it reads.
            cache_groups: From a group's name to its layers, where the default will not do.
            workspace: The engine's own uint8 scratch for all lanes, or a function from the
                bytes that are needed to such a tensor.
            context_chunk: Cached tokens that MLA's prefill expands at a time, by default 4,096
                or `limits.tokens` if that is more.
            kernels: Patterns for kernels' names, by default from HAL_KERNELS. Plain ones, such as
                "triton-*", list the only kernels to use. "!name" forbids one. "+name" forces one
                on every job that it is made for, and refuses a job that it declines.
            fallbacks: False refuses a spec that only a fallback serves, as HAL_FALLBACKS=0 does.
            device_lengths: Let batches keep `past`, `pages`, `slots` and `sources` on the device.
        """
        from hal.runtime import Runtime  # the core's one import that runs upwards

        return Runtime(
            self,
            layers,
            limits,
            dtype=dtype,
            page_size=page_size,
            num_pages=num_pages,
            num_slots=num_slots,
            memory=memory,
            align=align,
            shared=shared or {},
            cache_groups=cache_groups or {},
            workspace=workspace,
            context_chunk=context_chunk,
            kernels=kernels,
            fallbacks=fallbacks,
            device_lengths=device_lengths,
        )
