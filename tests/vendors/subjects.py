"""A cuda driver for each library, on which that library's kernels come first."""

import contextlib
import os
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from hal_drivers.cuda import CudaDriver, fa3_operator
from hal_drivers.cuda.ranking import RANKING
from hal_drivers.gpu import TritonDriver
from hal_drivers.machine import Machine
from hal_drivers.planes import PlanesCopy
from hal_drivers.torch_kernels import TorchEntryWrite, TorchWrite

from .emulation import device, fa3, flashinfer_host, flashmla

ON_A_GPU = not CudaDriver.unavailable()


class Subject(NamedTuple):
    library: str
    architecture: str
    build: str | None = None  # of FlashAttention-3 or FlashMLA, when emulated
    joined: bool = False  # whether the driver lays out MLA's cache as one part


SUBJECTS = {
    "fa3": Subject("fa3", "sm_90", "_vllm_fa3_C"),
    "fa3-standalone": Subject("fa3", "sm_90", "flash_attn_3"),
    "flashinfer": Subject("flashinfer", "sm_90"),
    "flashinfer-sm80": Subject("flashinfer", "sm_80"),
    "trtllm": Subject("trtllm", "sm_100", joined=True),
    "flashmla": Subject("flashmla", "sm_90", "_flashmla_C"),
    "flashmla-standalone": Subject("flashmla", "sm_90", "flash_mla"),
}


class RecordedWrite(TorchWrite):
    capturable = True  # the emulated graph records torch's operators, and not Triton's


class RecordedEntryWrite(TorchEntryWrite):
    capturable = True


class Leading(CudaDriver):
    _emulates_libraries = True

    def __init__(self, subject):
        self.subject = subject
        with patch.dict(os.environ, HAL_CUDA_JOIN_LATENT=str(int(subject.joined))):
            super().__init__(torch.device("cuda" if ON_A_GPU else "cpu"))

    def _describe(self, properties):
        if properties is None:
            return Machine.emulating(self.subject.architecture)
        return super()._describe(properties)

    def kernels(self):
        own = [kernel for kernel in RANKING if kernel.name.startswith(self.subject.library)]
        recorded = [RecordedWrite, RecordedEntryWrite, PlanesCopy]
        others = TritonDriver.kernels(self) if ON_A_GPU else recorded
        return self._for_its_layouts([*own, *others])

    def stream(self):
        return super().stream() if ON_A_GPU else device.STREAM

    def capturing(self):
        return super().capturing() if ON_A_GPU else bool(device.RECORDING)

    def record_graph(self, function):
        if ON_A_GPU:
            return super().record_graph(function)
        graph = device.Graph(function)
        return graph.replay, graph.result


@contextlib.contextmanager
def leading(name, **changes):
    subject = SUBJECTS[name]._replace(**changes)
    driver = Leading(subject)
    with contextlib.ExitStack() as stack:
        if ON_A_GPU:
            if name.endswith("-standalone") or driver.machine.architecture != subject.architecture:
                pytest.skip(f"{name} is only emulated on this GPU")
        elif subject.library == "flashmla":
            stack.enter_context(flashmla.installed(subject.build))
        elif subject.build:
            stack.enter_context(fa3.installed(subject.build))
            stack.callback(fa3_operator.load.cache_clear)
            fa3_operator.load.cache_clear()
        else:
            flashinfer_host.install()
            flashinfer_host.CHIP.capability = divmod(int(subject.architecture[3:]), 10)
        yield driver
