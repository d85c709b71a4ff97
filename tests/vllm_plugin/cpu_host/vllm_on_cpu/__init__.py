"""Runs vLLM's CUDA wheel on a CPU: its GPU runner, with its Triton kernels in the interpreter."""

import os
import sys
from importlib.metadata import version
from unittest.mock import MagicMock

# Qwen3.5's text model imports these, and torchvision does not load beside a CPU build of torch.
NEED_TORCHVISION = "qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"


def find_platform():
    """Only where hal is asked for and finds no GPU."""
    from hal.engines import vllm as plugin

    if os.environ.get("HAL_TEST_ANY_VLLM"):
        plugin.SERIES = ".".join(version("vllm").split(".")[:2])
    if not plugin.enabled() or plugin.find_platform():
        return None
    # With no device listed, vLLM keeps Triton although it has no driver.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    for name in NEED_TORCHVISION:
        sys.modules.setdefault(f"transformers.models.{name}", MagicMock())
    return f"{__name__}.platform.CpuPlatform"
