"""The device matrix: which drivers and dtypes the tests run on, and why any is skipped."""

import importlib
import os
import sys
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton
os.environ.pop("HAL_DRIVER", None)
torch.set_num_threads(1)  # a second thread on a busy core costs ten times what it gains

import hal  # noqa: E402
from hal.conformance.harness import ENTRIES, STATEFUL  # noqa: E402

DTYPES = ["float32", "bfloat16", "float16"]
# The contract's plain layers that a driver has no kernels of its own for.
LEFT_TO_TORCH = {"ascend": (*STATEFUL, "mamba2-odd", *ENTRIES)}


def pytest_addoption(parser):
    parser.addoption("--driver", action="append", help="test only this driver; may be repeated")
    parser.addoption("--all-dtypes", action="store_true", help="on emulated drivers too")
    parser.addoption("--offline", action="store_true", help="skip tests that download a model")
    parser.addoption(
        "--model-sized",
        action="store_true",
        help="give the contract's plain layers the head sizes of real models, and prefer bfloat16",
    )


def pytest_configure(config):
    sys.path.insert(0, str(config.rootpath / "tests"))
    if os.environ.get("TRITON_INTERPRET") and find_spec("triton"):
        importlib.import_module("quick_interpreter")
    if "ascend" in (config.getoption("driver") or ()):
        importlib.import_module("ascend.plugin")


def pytest_generate_tests(metafunc):
    if "driver" in metafunc.fixturenames:
        names = metafunc.config.getoption("driver") or ["cpu", "cuda"]
        metafunc.parametrize("driver", names, indirect=True, scope="session")


def available(name):
    return any(status.name == name and status.available for status in hal.drivers())


def pytest_collection_modifyitems(config, items):
    on_device = {status.name for status in hal.drivers() if status.available}
    usual = "bfloat16" if config.getoption("model_sized") else "float32"
    # The whole kit takes minutes in the interpreter: `make matrix` runs it, and so does --driver.
    examined = config.getoption("driver") or on_device
    kept, dropped = [], []
    for item in items:
        params = getattr(item, "callspec", None) and item.callspec.params
        name, dtype = (params.get(key) if params else None for key in ("driver", "dtype"))
        slow = name and name not in on_device and dtype in DTYPES and dtype != usual
        wanted = config.getoption("all_dtypes") or item.get_closest_marker("every_dtype")
        unasked = item.path.name == "test_kit.py" and item.originalname[5:] not in examined
        (dropped if unasked or (slow and not wanted) else kept).append(item)
        if item.get_closest_marker("gpu") and not on_device & ({name or "cuda"} - {"cpu"}):
            item.add_marker(pytest.mark.skip(reason="needs a driver on a real accelerator"))
        if item.get_closest_marker("hub") and config.getoption("offline"):
            item.add_marker(pytest.mark.skip(reason="--offline, and it downloads a model"))
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(scope="session")
def driver(request):
    """On its own device where there is one, and emulated otherwise."""
    return hal.select(request.param, device=None if available(request.param) else "cpu")


@pytest.fixture
def left_to_torch(driver):
    return LEFT_TO_TORCH.get(driver.name, ())


@pytest.fixture(params=DTYPES)
def dtype(request):
    return getattr(torch, request.param)
