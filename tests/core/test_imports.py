"""Imports run one way, and start no device."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

import hal
import hal.plugins

ROOT = Path(__file__).parents[2]


def imported(files):
    """(file, dotted name) of everything that the files import."""
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((file.name, f"{node.module}.{alias.name}") for alias in node.names)


def test_no_module_is_in_an_import_cycle():
    """import-linter holds the layers. This looks inside them too, and counts lazy imports."""
    graph = grimp.build_graph("hal", "hal_drivers", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    imports["hal.plugins.driver"].remove("hal.runtime")  # the one exception, for Driver.open
    assert "hal_drivers.cuda" in graphlib.TopologicalSorter(imports).static_order()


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
