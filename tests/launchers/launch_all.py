"""Runs small layers of every kind on a stand-in, and prints which kernels were launched, as JSON.

    python launch_all.py sm_90|gfx942 FOLDER_FOR_THE_LIBRARY

Nothing is computed. It needs a process of its own, in which Triton does not interpret.
"""

import dis
import json
import pkgutil
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from inspect import signature
from itertools import pairwise
from unittest.mock import patch

import torch
import triton
from hal_drivers import triton_kernels
from hal_drivers.cuda import CudaDriver, flashmla_library, tails, trial
from hal_drivers.machine import Machine
from hal_drivers.triton_kernels.common import program
from stand_in import StandIn, leaves

import hal
from hal.conformance.harness.catalogue import CATALOGUE, STAND_INS
from hal.conformance.harness.entry_layers import Sparse
from hal.conformance.harness.layers import Delta
from hal.runtime import dispatch

BF16 = torch.bfloat16
OLDEST = 3, 6  # of Triton
DENSE = "attention", "mla", "conv", "mamba2", "delta-channel"
LAYERS = {name: CATALOGUE[name] for name in (*DENSE, "indexer", "sparse-compressed", "compressor")}
LAYERS["packed"] = Sparse(replace(CATALOGUE["sparse-fp8"].spec, ratio=16))
WIDE_SPARSE = {"wide-sparse": STAND_INS["sparse-fp8"]}
ON_HOPPER = {"wide-delta": Delta(hal.GatedDelta(2, 1, 128, 128)), **WIDE_SPARSE}
LIMITS = hal.Limits(rows=2, tokens=2048, context=4096, drafts=1)
# (past, new, drafts): rows that are cut into segments, whole rows, decode, and verify.
STEPS = (
    ([0], [2048], [0]),
    ([2048, 0], [20, 9], [0, 0]),
    ([2068, 9], [1, 1], [0, 0]),
    ([2069, 10], [2, 1], [1, 0]),
)


class Clearing(tails.ClearTails):
    """What TRT-LLM's kernels launch first."""

    name, specs, roles = "clearing", (hal.Attention,), ("short",)


class NoFlashMla:
    """In the library's place, between the kernels that surround it."""

    def prefill(self, given):
        return given.out, torch.empty(given.q.shape[:2])

    def decode(self, given, schedule):
        return *self.prefill(given), schedule


def entry_points():
    """The Triton functions that no other names, and so the host must launch."""
    if program.RELEASE == OLDEST:  # a newer one may not import what declines it
        for found in pkgutil.walk_packages(triton_kernels.__path__, f"{triton_kernels.__name__}."):
            import_module(found.name)
    modules = [module for name, module in sys.modules.items() if name.startswith("hal_drivers")]
    functions = {
        value.fn
        for module in modules
        for value in vars(module).values()
        if isinstance(value, triton.JITFunction) and value.__module__.startswith("hal_drivers")
    }
    # A kernel's last argument is its constants. Device functions are private, or have callers.
    kernels = {f.__name__ for f in functions if [*signature(f).parameters][-1:] == ["S"]}
    code = (line for function in functions for line in dis.get_instructions(function))
    named = set()
    for line, following in pairwise(code):
        if line.opname == "LOAD_GLOBAL" and line.argval not in ("tl", "gl"):
            named.add(line.argval)
            if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):  # as in `module.function`
                named.add(following.argval)
    return {name for name in kernels - named if not name.startswith("_")}


def run(driver, layers):
    specs = {name: layer.spec for name, layer in layers.items()}
    runtime = driver.open(specs, LIMITS, dtype=BF16, num_pages=512, num_slots=2, fallbacks=False)
    generator, pages = torch.Generator().manual_seed(0), [range(256), range(256, 512)]
    for past, new, drafts in STEPS:
        rows = len(new)
        step = runtime.plan(hal.Batch(past, new, pages[:rows], range(rows), drafts=drafts))
        for name, layer in layers.items():
            tokens = layer.tokens(generator, sum(new))
            tokens = {key: x.to(BF16) if x.is_floating_point() else x for key, x in tokens.items()}
            layer.call(step, name, tokens | layer.parameters(generator))


def main(architecture, folder):
    stand_in, compiled, launched = StandIn(architecture, folder), {}, set()
    load, call = program._load, program.Program.__call__

    def load_once(device, machine, kernel, types, constants):
        """To a launcher, tiles of one kernel differ only in these, so one stands for all."""
        names = tuple(name for name in leaves(types) if isinstance(name, str))
        ways = (bool(getattr(constants, way, False)) for way in ("descriptors", "follows"))
        if (key := (kernel.__name__, names, *ways)) not in compiled:
            compiled[key] = load(device, machine, kernel, types, constants)
        return compiled[key]

    def checked_call(self, programs, *arguments):
        launch = partial(call, self, programs, *arguments)
        stand_in.check(self._kernel, programs, arguments, launch)
        if programs:
            launched.add(self._kernel.name)

    program._load, program.Program.__call__ = load_once, checked_call
    dispatch.check_indices = lambda *_: None  # they are drawn for one sequence
    driver = CudaDriver(torch.device("cpu"))
    driver.machine = Machine.emulating(architecture)._replace(processors=128)
    with patch("hal.cache.history.verify"):  # no kernel runs, so none writes a slot's span
        run(driver, LAYERS | (ON_HOPPER if driver.machine.nvidia else {}))
    if driver.machine.nvidia:
        with patch.object(driver, "kernels", return_value=[Clearing, *driver.kernels()]):
            run(driver, {"attention": LAYERS["attention"]})
        driver._emulates_libraries = True
        with patch.object(flashmla_library, "load", NoFlashMla), patch.object(trial, "failure"):
            trial.failure.return_value = None
            run(driver, WIDE_SPARSE)
    names = {
        "defined": entry_points(),
        "compiled": {key[0] for key in compiled},
        "launched": launched,
    }
    print(json.dumps({kind: sorted(found) for kind, found in names.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
