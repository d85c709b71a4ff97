"""Builds the FlashInfer modules that hal's benchmark and tests use on sm_90. It needs no GPU.

    python benchmarks/build_flashinfer.py ARCHIVE.tar.xz [PATTERN]... [--float16]

It needs FlashInfer, nvcc with cuRAND's headers, ninja and a C compiler. Patterns such as "bench/*"
pick among the modules. On the machine with the GPU, unpack the archive in the folder that holds
the package `flashinfer`, which must be the same release.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

BF16 = torch.bfloat16
Module = tuple[str, tuple[Any, ...]]  # FlashInfer's generator, and its arguments


def prefill(
    backend: str, key: int, value: int, *, cache: torch.dtype = BF16, window: bool = False,
    cap: bool = False, generator: str = "_gen_batch_prefill_primary_module",
) -> Module:  # fmt: skip
    arguments = backend, BF16, cache, BF16, torch.int32, key, value, 0, window, cap, False, False
    return "gen_batch_prefill_module" if backend == "fa3" else generator, arguments


MODULES: dict[str, Module] = {
    "bench/absorbed": ("gen_batch_mla_module", ("fa3", *[BF16] * 3, torch.int32, 512, 64, False)),
    "bench/decode-128": prefill("fa2", 128, 128),
    "bench/prefill-128": prefill("fa3", 128, 128),
    "bench/ragged-192": prefill("fa3", 192, 128),
    "bench/ragged-256": prefill("fa3", 256, 256),
    "tests/window-128": prefill("fa2", 128, 128, window=True),
    "tests/capped-window-128": prefill("fa2", 128, 128, window=True, cap=True),
    "tests/e4m3-128": prefill("fa2", 128, 128, cache=torch.float8_e4m3fn),
    "tests/e5m2-128": prefill("fa2", 128, 128, cache=torch.float8_e5m2),
    "tests/paged-192": prefill("fa2", 192, 128),
    "tests/paged-192-strides": prefill(
        "fa2", 192, 128, generator="_gen_batch_prefill_independent_paged_module"
    ),
    "tests/window-64": prefill("fa2", 64, 64, window=True),
    "tests/decode-64": prefill("fa2", 64, 64),
    "tests/prefill-64": prefill("fa3", 64, 64),
    "tests/decode-256": prefill("fa2", 256, 256),
    "tests/capped-decode-128": prefill("fa2", 128, 128, cap=True),
    "tests/capped-prefill-128": prefill("fa3", 128, 128, cap=True),
    "tests/capped-decode-256": prefill("fa2", 256, 256, cap=True),
    "tests/capped-prefill-256": prefill("fa3", 256, 256, cap=True),
}


def prepare(stubs: Path) -> None:
    """Set FlashInfer's variables, and give the linker a driver library that it only has to name."""
    if nvcc := shutil.which("nvcc"):
        os.environ.setdefault("CUDA_HOME", str(Path(nvcc).parents[1]))
    if "CUDA_HOME" not in os.environ:
        sys.exit("nvcc is not on PATH, and CUDA_HOME is not set")
    home = Path(os.environ["CUDA_HOME"])
    source = "void cuGetErrorString(void) {}\nvoid cuTensorMapEncodeTiled(void) {}\n"
    link = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", str(stubs / "libcuda.so")]
    subprocess.run([*link, "-x", "c", "-"], input=source, text=True, check=True)
    runtimes = [path.parent for path in home.glob("*/lib*/libcudart.so")]
    folders = [stubs, home / "lib", *runtimes, *filter(None, [os.environ.get("LIBRARY_PATH")])]
    os.environ["LIBRARY_PATH"] = os.pathsep.join(map(str, folders))
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Modules: {', '.join(MODULES)}")
    parser.add_argument("archive", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--float16", action="store_true", help="in place of bfloat16")
    args = parser.parse_args()
    for pattern in args.patterns:
        if not any(fnmatchcase(name, pattern) for name in MODULES):
            parser.error(f"no module matches {pattern!r}; there are {', '.join(MODULES)}")
    if not args.archive.parent.is_dir():
        parser.error(f"there is no folder {args.archive.parent}")
    built = []
    with tempfile.TemporaryDirectory() as stubs:
        prepare(Path(stubs))
        generators = import_module("flashinfer.jit.attention.modules")
        for name, (generator, arguments) in MODULES.items():
            if any(fnmatchcase(name, pattern) for pattern in args.patterns):
                if args.float16:
                    arguments = tuple(torch.float16 if x is BF16 else x for x in arguments)
                started, spec = time.monotonic(), getattr(generators, generator)(*arguments)
                spec.build()
                built.append(spec.jit_library_path)
                print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
    with tarfile.open(args.archive, "w:xz") as archive:
        for library in built:
            archive.add(library, f"flashinfer/data/aot/{library.parent.name}/{library.name}")
    print(f"{args.archive}: {len(built)} modules, {args.archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
