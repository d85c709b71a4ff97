"""The `ascend` driver: torch_npu's operators on Atlas A2 and A3, with plain torch behind them."""

import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import hal
from hal.plugins import Kernel, hookimpl

from .. import torch_kernels
from .attention import AscendAbsorbed, AscendAttention
from .batched import AscendBatched
from .graphs import Graph, npu
from .limits import BLOCK, impossible, unknown_chip
from .merge import AscendMerge
from .pages import AscendGather, AscendWrite
from .ragged import AscendRagged

NO_WHEEL = "torch_npu is not installed: install CANN, then hal with the extra [ascend]"


class AscendDriver(hal.Driver):
    name = "ascend"
    interface = 1
    priority = 90
    device_type = "npu"
    page_size = BLOCK
    aligns_every_part = True  # memory registered for a transfer must start on a device page
    contiguous_parts = True

    @classmethod
    def present(cls) -> bool:
        return any(Path("/dev").glob("davinci[0-9]*"))

    @classmethod
    def unavailable(cls) -> str | None:
        if not find_spec("torch_npu"):
            return NO_WHEEL
        if not cls.present():
            return "no Ascend NPU is visible"
        if "torch_npu" not in sys.modules:
            return "torch did not load torch_npu: import it, or unset TORCH_DEVICE_BACKEND_AUTOLOAD"
        return None

    @classmethod
    def cannot_emulate(cls) -> str | None:
        if "torch_npu" in sys.modules:
            operator = torch.ops.npu.npu_fused_infer_attention_score_v2.default
            if operator.has_kernel_for_dispatch_key(torch.DispatchKey.CPU):
                return None
        return "torch_npu's operators have CPU kernels only in hal's tests: see docs/ascend.md"

    def __init__(self, device: torch.device) -> None:
        if device.type != "cpu":
            count = npu().device_count()
            if (device.index or 0) >= count:
                raise hal.HalError(f"there is no {device}: this machine has {count} NPUs")
            if device.index is None:
                device = torch.device(device.type, npu().current_device())
            with npu().device(device):
                if reason := unknown_chip(npu().get_soc_version()):
                    raise hal.HalError(f"the ascend driver cannot use {device}: {reason}")
        super().__init__(device)

    def kernels(self) -> Sequence[type[Kernel[Any]]]:
        return (
            AscendWrite,
            AscendGather,
            AscendAttention,
            AscendBatched,
            AscendRagged,
            AscendAbsorbed,
            AscendMerge,
        )

    def fallbacks(self) -> Sequence[type[Kernel[Any]]]:
        return torch_kernels.KERNELS

    def layout(
        self, spec: hal.Spec, limits: hal.Limits, dtype: torch.dtype, page_size: int | None = None
    ) -> dict[str, hal.Part]:
        parts = super().layout(spec, limits, dtype, page_size)
        if reason := impossible(spec, dtype, page_size or self.page_size):
            raise hal.HalError(f"the ascend driver cannot hold {spec}: {reason}")
        return parts

    def stream(self) -> torch.Stream:
        stream: torch.Stream = npu().current_stream(self.device)
        return stream

    def capturing(self) -> bool:
        return bool(npu().is_current_stream_capturing())

    def record_graph(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph = Graph(self.device)
        return graph.replay, graph.record(function)

    def free_memory(self) -> int:
        return super().free_memory() if self.emulated else int(npu().mem_get_info(self.device)[0])


@hookimpl
def hal_drivers() -> list[type[hal.Driver]]:
    return [AscendDriver]
