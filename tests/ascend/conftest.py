"""These tests need `--driver ascend`, except those of a machine without torch_npu."""

import sys
from pathlib import Path

import pytest
import torch

from hal.conformance.harness import Rig
from hal.conformance.harness.catalogue import CATALOGUE, MODEL_SIZED

sys.path.append(str(Path(__file__).parents[1] / "engine"))  # for tiny_models


def pytest_ignore_collect(collection_path, config):
    if "ascend" not in (config.getoption("driver") or ()):
        return collection_path.name != "test_ascend_absent.py" or None


@pytest.fixture
def open_rig(driver):
    """Opens a rig on model-sized layers by name, or on others by keyword."""

    def open_rig(*names, layers=None, dtype=torch.bfloat16, **options):
        named = {name: (CATALOGUE | MODEL_SIZED)[name] for name in names}
        return Rig(driver, dtype, layers or named, **options)

    return open_rig


@pytest.fixture
def calls(driver):
    """How often each of the vendor's operators has run in this test."""
    if not driver.emulated:
        pytest.skip("only the emulation counts calls")
    from .emulation import CALLS

    CALLS.clear()
    return CALLS
