"""Every Triton kernel goes through Triton's real launchers, with whichever Triton is installed."""

import json
from pathlib import Path

import pytest

LAUNCH_ALL = Path(__file__).with_name("launch_all.py")


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_grids_and_arguments_reach_the_driver_library(python, tmp_path, architecture):
    found = json.loads(python(LAUNCH_ALL, architecture, tmp_path, TRITON_INTERPRET=None))
    assert found["launched"] == found["compiled"], "add a step that reaches the others"
    if architecture == "sm_90":  # some kernels are only for it
        assert {*found["defined"]} <= {*found["launched"]}, "add a layer that the others serve"
    else:
        assert len(found["launched"]) > len(found["defined"]) / 2


TENSOR_MEMORY = """
import torch, hal
from hal_drivers.cuda import CudaDriver
from hal_drivers.machine import Machine
from hal_drivers.triton_kernels.common import program

driver = CudaDriver(torch.device("cpu"))
driver.machine = Machine.emulating("sm_100")
program._load = lambda device, *job: program.build(*job)
layers = {"layer": hal.RaggedAttention(1, 1, 64)}
driver.open(layers, hal.Limits(1, 256, 256), dtype=torch.bfloat16)
program.TENSOR_COLUMNS = 32
driver.open(layers, hal.Limits(1, 256, 256), dtype=torch.bfloat16)
"""


def test_a_tile_that_passes_tensor_memory_is_refused_when_compiled(python):
    error = python("-c", TENSOR_MEMORY, ok=False, TRITON_INTERPRET=None).splitlines()[-1]
    assert "HalError" in error and "columns of tensor memory" in error and error.endswith("has 32")
