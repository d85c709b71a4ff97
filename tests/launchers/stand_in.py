"""Triton's real driver and launcher, over a driver library that only reports its launches."""

import contextlib
import ctypes
import os
import re
import struct
import subprocess
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
import triton


class Vendor(NamedTuple):
    backend: str
    driver: str
    source: str
    library: str
    warp: int  # threads


VENDORS = {
    "sm_90": Vendor("nvidia", "CudaDriver", "cuda.c", "libcuda.so.1", 32),
    "gfx942": Vendor("amd", "HIPDriver", "hip.c", "libamdhip64.so", 64),
}
REPORT = ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p))
FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}  # all others are pointers
SCRATCH_POINTERS = 2  # that Triton adds to every kernel's parameters


def leaves(value):
    if not isinstance(value, tuple | list):
        return [value]
    return [leaf for item in value for leaf in leaves(item)]


class StandIn:
    def __init__(self, architecture, folder):
        self.vendor = vendor = VENDORS[architecture]
        headers = Path(triton.__file__).parent / "backends" / vendor.backend / "include"
        library, source = Path(folder, vendor.library), Path(__file__).with_name(vendor.source)
        options = "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{vendor.library}"
        subprocess.run(["cc", *options, source, "-o", library], check=True)
        # Loaded first, it is also what its name finds on a machine that has the real one.
        self._library, self._report = ctypes.CDLL(str(library)), REPORT(self._receive)
        hook = ctypes.c_void_p.in_dll(self._library, "report_launch")
        hook.value = ctypes.cast(self._report, ctypes.c_void_p).value
        os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_LIBHIP_PATH=str(library))

        driver = getattr(import_module(f"triton.backends.{vendor.backend}.driver"), vendor.driver)()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        torch.cuda.current_device = lambda: None  # the index of the CPU, where the tensors are
        torch.cuda.device = lambda device: contextlib.nullcontext()

    def _receive(self, programs, threads, shared, pointers):
        sizes = map(struct.calcsize, self._formats)
        values = [ctypes.string_at(pointers[at], size) for at, size in enumerate(sizes)]
        self._received.append(((programs, threads, shared), values))

    def check(self, kernel, programs, arguments, launch):
        """`launch` must bring exactly this grid and these arguments to the driver library."""
        names = [name for name in leaves([*kernel.src.signature.values()]) if name != "constexpr"]
        given = [x.data_ptr() if torch.is_tensor(x) else x for x in leaves(arguments)]
        definition = re.search(rf"define .*@{kernel.name}\((.*)\)", kernel.asm["llir"])[1]
        declared = len(re.findall(r"%\w+", definition)) - SCRATCH_POINTERS
        assert len(given) == len(names) == declared, f"{kernel.name} takes {declared} arguments"

        self._formats, self._received = [FORMATS.get(name, "Q") for name in names], []
        launch()
        grid = programs, kernel.metadata.num_warps * self.vendor.warp, kernel.metadata.shared
        sent = [struct.pack(*pair) for pair in zip(self._formats, given)]
        assert self._received == [(grid, sent)] * (programs > 0), kernel.name
