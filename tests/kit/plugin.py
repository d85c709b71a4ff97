"""A plugin with a driver for each planted fault, and for each other kind of trouble."""

import ctypes
import os
import time

import torch
from faults import FAULTS, kernel
from hal_drivers.torch_kernels import KERNELS
from hal_drivers.torch_kernels.conv import TorchConv
from hal_drivers.torch_kernels.merge import TorchMerge

import hal
from hal.plugins import hookimpl


def on_a_long_row(trouble):
    def fault(run):
        if (run.rows.new > 8).any():
            trouble()
        run()

    return fault


def declining(reason):
    return {"decline": classmethod(lambda cls, setup: reason(setup))}


def sound(base, name, **attributes):
    return kernel(base, name, lambda run: run(), **attributes)


def shout():
    raise RuntimeError("\x1b[2J<&>")


def big_heads_only(setup):
    fits = (setup.spec.head_dim, setup.dtype) == (128, torch.bfloat16)
    return None if fits else "it needs heads of 128 in bfloat16"


# By name, the kernels of a driver with another kind of trouble.
OTHERS = {
    "sound": [sound(base, f"sound-{base.name.removeprefix('torch-')}") for base in KERNELS],
    "segfault": [kernel(TorchConv, "segfault", on_a_long_row(lambda: ctypes.string_at(0)))],
    "exit": [kernel(TorchConv, "exit", on_a_long_row(lambda: os._exit(0)))],
    "hang": [kernel(TorchConv, "hang", on_a_long_row(lambda: time.sleep(600)))],
    "shout": [kernel(TorchConv, "shout", on_a_long_row(shout))],
    "second-choice": [sound(TorchConv, "sound-conv"), FAULTS["ignored-source"]],
    "picky": [type("Picky", (FAULTS["base-2-lse"],), declining(big_heads_only))],
    "lazy": [sound(TorchConv, "lazy", **declining(lambda setup: "not today"))],
}


def driver(name, kernels, fallbacks=KERNELS):
    own = {"name": name, "interface": 1, "priority": -1, "device_type": "cpu"}
    lists = {"kernels": lambda self: kernels, "fallbacks": lambda self: fallbacks}
    return type(name, (hal.Driver,), own | lists)


DRIVERS = [
    *(driver(name, [faulty]) for name, faulty in FAULTS.items()),
    *(driver(name, kernels) for name, kernels in OTHERS.items()),
    driver("nothing", OTHERS["lazy"], ()),
    driver("conv-alone", [TorchConv, TorchMerge], ()),
]


@hookimpl
def hal_drivers():
    return DRIVERS
