"""What works on any machine: listing the driver, and sizing its caches."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hal_drivers.ascend import AscendDriver

import hal

LIMITS = hal.Limits(rows=4, tokens=64, context=1024)
GQA, MLA = hal.Attention(8, 2, 128), hal.LatentAttention(16, 512, 128, 64, 128)


def layout(spec, page_size=None):
    return AscendDriver(torch.device("cpu")).layout(spec, LIMITS, torch.bfloat16, page_size)


def test_listing_and_sizing_do_not_import_torch_npu():
    script = """
import sys, torch, hal
from hal.cli import main
from hal_drivers.ascend import AscendDriver
AscendDriver(torch.device("cpu")).layout(hal.Attention(1, 1, 128), hal.Limits(1, 1, 1), torch.half)
try:
    hal.select("ascend", device="cpu")
except hal.HalError as error:
    print(error)
sys.argv = ["hal", "drivers"]
try:
    main()
finally:
    assert "torch_npu" not in sys.modules
"""
    env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "COLUMNS": "200"}
    refusal, *listing = subprocess.check_output(
        [sys.executable, "-c", script], env=env, text=True
    ).splitlines()
    assert "only in hal's tests" in refusal
    [line] = [line for line in listing if line.split()[:1] == ["ascend"]]
    assert "torch_npu" in line or "no Ascend NPU" in line


def test_parts_are_separate_with_their_own_widths_and_dtypes():
    assert layout(replace(GQA, head_dim=192, value_dim=128)) == {
        "k": hal.Part((128, 2, 192), torch.bfloat16),
        "v": hal.Part((128, 2, 128), torch.bfloat16),
    }
    assert layout(replace(MLA, cache_dtype=torch.int8), 256) == {
        "latent": hal.Part((256, 512), torch.int8),
        "rope": hal.Part((256, 64), torch.bfloat16),
    }


@pytest.mark.parametrize("spec", [GQA, MLA], ids=["gqa", "mla"])
def test_caches_that_the_chip_cannot_serve_are_refused(spec):
    with pytest.raises(hal.HalError, match=r"544 tokens .* 128"):
        layout(spec, 544)
    with pytest.raises(hal.HalError, match=r"cannot convert torch\.float8_e4m3fn"):
        layout(replace(spec, cache_dtype=torch.float8_e4m3fn))
