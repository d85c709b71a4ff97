"""Imports run one way, and start no device."""

import ast
from pathlib import Path

import pytest

import hal
import hal.plugins

ROOT = Path(__file__).parents[2]
OUTSIDE_CORE = ("cli", "engines", "bench", "conformance", "__main__.py")
LIBRARIES = ("hal_drivers", "triton", "flashinfer", "torch_npu", "transformers", "vllm")


def imported(files):
    """(file, dotted name) of everything that the files import."""
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((file.name, f"{node.module}.{alias.name}") for alias in node.names)


def test_the_core_imports_no_driver_engine_or_vendor_library():
    sources = (ROOT / "hal").rglob("*.py")
    core = [f for f in sources if f.relative_to(ROOT / "hal").parts[0] not in OUTSIDE_CORE]
    banned = (*LIBRARIES, *(f"hal.{name}." for name in OUTSIDE_CORE))
    assert len(core) > 20
    assert [found for found in imported(core) if found[1].startswith(banned)] == []


@pytest.mark.parametrize("folder", ["drivers", "hal/engines"])
def test_drivers_and_the_engine_use_only_public_names(folder):
    public = {f"{module.__name__}.{n}" for module in (hal, hal.plugins) for n in module.__all__}
    own = (folder.replace("/", "."), *(["hal.models"] if folder == "hal/engines" else []))
    used = {
        name
        for _, name in imported((ROOT / folder).rglob("*.py"))
        if name.split(".")[0] == "hal" and not name.startswith(own)
    }
    assert "hal" in used
    assert used - public - {"hal", "hal.plugins"} == set()


def test_listing_drivers_loads_no_kernel_library_and_a_forked_child_works(python):
    script = """
import os, sys, torch, hal
assert {"cpu", "cuda"} <= {status.name for status in hal.drivers()}
assert not torch.cuda.is_initialized()
assert not {"triton", "flashinfer", "torch_npu", "transformers"} & set(sys.modules)
if not os.fork():
    driver = hal.select()
    layers = {"conv": hal.CausalConv(1, 2, None)}
    runtime = driver.open(layers, hal.Limits(1, 2, 2), dtype=torch.float32, num_slots=1)
    x, weight = torch.ones(2, 1, device=driver.device), torch.ones(1, 2, device=driver.device)
    y = runtime.plan(hal.Batch([0], [2], slots=[0])).causal_conv("conv", x, weight)
    print(y.flatten().tolist(), flush=True)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python("-c", script) == "[1.0, 2.0]\n"
