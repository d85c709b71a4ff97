"""Compiles the Triton kernels for GPUs that need not be present, and reports what each uses.

    python benchmarks/compile_matrix.py [--target ARCH]... [--models]

It opens a grid of shapes, and for each kernel and each tile that the tables chose, compiles the
largest shape that chose it. It exits with 1 if one does not compile or fit shared memory. This
says nothing of results or speed.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
import triton
from hal_drivers.cuda import CudaDriver
from hal_drivers.machine import SHARED, Machine
from hal_drivers.triton_kernels.common import program

import hal

BF16 = torch.bfloat16
V32 = hal.SparseAttention(128, 1, 576, value_dim=512, top_k=2048, shared_kv=True, rope_dim=64)
V4 = hal.SparseAttention(
    64, 1, 512, ratio=4, sinks=True, shared_kv=True, scale_block=64, rope_dim=64
)
TILE_FIELDS = ("pairs", "chunk", "block", "run", "warps", "stages", "descriptors", "registers")
PATH_FIELDS = (
    "short",
    "single",
    "latent",
    "quantised",
    "selective",
    "per_channel",
    "wide",
    "precision",
    "gated",
    "bidirectional",
    "entries",
    "products",
    "widened",
    "room",
    "top_k",
)
Case = tuple[hal.Spec, torch.dtype, int]  # with its drafts
Job = tuple[Any, ...]


def indexer_fp8(machine: Machine) -> torch.dtype | None:
    return next((dtype for dtype in machine.fp8 if dtype != torch.float8_e5m2), None)


def models(machine: Machine) -> Iterator[Case]:
    yield hal.Attention(32, 8, 128, window=512, soft_cap=30.0, sinks=True), BF16, 3
    yield hal.LatentAttention(16, 512, 128, 64, 128), BF16, 3
    yield hal.CausalConv(10240, 4), BF16, 3
    yield hal.Mamba2(2, 64, 128, 1), BF16, 3
    yield hal.LinearAttention(2, 128, 128), BF16, 3
    yield hal.GatedDelta(1, 1, 128, 128), BF16, 3  # so few heads that long rows are cut
    yield hal.Indexer(64, 128, 2048, cache_dtype=indexer_fp8(machine)), BF16, 0
    yield replace(V32, cache_dtype=torch.float8_e4m3fn), BF16, 0
    yield hal.Compressor(512, 4, overlap=True), BF16, 0


def grid(machine: Machine) -> Iterator[Case]:
    """Smaller shapes first. Attention's tiles are the same in both 16-bit types."""
    for dim, dtype, group in product((64, 128, 192, 256, 512), (BF16, torch.float32), (1, 32, 64)):
        yield hal.Attention(2 * group, 2, dim, window=1024, soft_cap=30.0, sinks=True), dtype, 0
    yield hal.Attention(40, 8, 128, chunk=8192), BF16, 0
    yield hal.Attention(8, 4, 256, window=1024, bidirectional=True), BF16, 0
    for dtype, heads in product((BF16, torch.float32), (16, 32, 128)):
        yield hal.LatentAttention(heads, 512, 128, 64, 128), dtype, 0
    for stored in machine.fp8[:1]:
        yield hal.Attention(32, 8, 128, cache_dtype=stored), torch.float16, 0
        yield hal.LatentAttention(16, 512, 128, 64, 128, cache_dtype=stored), BF16, 0
    for dtype, stored in product((BF16, torch.float32), {None, indexer_fp8(machine)}):
        yield hal.Indexer(4, 256, 512, ratio=4, cache_dtype=stored), dtype, 0
        yield hal.Indexer(64, 128, 2048, cache_dtype=stored), dtype, 0
    for dtype, stored in product((BF16, torch.float32), (None, torch.float8_e4m3fn)):
        yield hal.SparseAttention(16, 2, 256, top_k=2051), dtype, 0
        for heads in 16, 128:
            yield replace(V4, heads=heads, cache_dtype=stored), dtype, 0
            yield replace(V32, heads=heads, cache_dtype=stored), dtype, 0
    yield hal.Compressor(512, 128), BF16, 0
    for dtype in BF16, torch.float32:
        yield hal.CausalConv(10240, 10), dtype, 3
    yield hal.Mamba2(2, 128, 128, 1, state_dtype=BF16), BF16, 3  # whole, not in planes
    yield hal.LinearAttention(1, 128, 128, state_dtype=BF16), BF16, 3
    dtypes = BF16, torch.float16, torch.float32
    for keys, drafts, dtype in product((64, 128, 256), (3, 7, 31), dtypes):
        yield hal.Mamba2(2, 128, keys, 1), dtype, drafts
        yield hal.LinearAttention(1, keys, 128), dtype, drafts
        for per_channel in (False, True) if keys > 64 else ():
            yield hal.GatedDelta(1, 1, keys, 128, per_channel), dtype, drafts


def jobs_for(target: str, cases: Any) -> dict[str, Job]:
    """By a description of its kernel and tile, what `program.build` takes."""
    machine, found = Machine.emulating(target), {}

    def note(_: torch.device, *job: Any) -> None:
        _, kernel, types, constants = job
        own = vars(constants)
        if own.get("selective") and not own["gated"] and kernel.__name__.startswith("scan_"):
            return  # the gated form is this one and more
        fields = [*TILE_FIELDS, *PATH_FIELDS, "keys" if "pairs" in own else "value_block"]
        tile = [f"{name}={own[name]}" for name in fields if own.get(name)]
        if "ring" in own and "short" in own:  # where `short` counts drafts
            tile.remove(f"short={own['short']}")
        pointee = types[0][0] if isinstance(types[0][0], str) else types[0][0].name
        found[" ".join([kernel.__name__, pointee[1:], *tile]).replace("=True", "")] = job

    driver = CudaDriver(torch.device("cpu"))
    driver.machine = machine
    with patch.object(program, "_load", note):
        for spec, dtype, drafts in cases(machine):
            limits = hal.Limits(1, 512, 1024, drafts)
            sizes: dict[str, Any] = {"dtype": dtype, "num_pages": 1, "num_slots": 1}
            driver.open({"layer": spec}, limits, **sizes)
            if isinstance(
                spec, hal.GatedDelta | hal.SparseAttention
            ):  # also the kernel behind Hopper's own
                driver.open({"layer": spec}, limits, kernels=["!*-hopper"], **sizes)
    return found


def resources(compiled: Any) -> tuple[int, int]:
    """Registers a thread, and the bytes that it spills."""
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            text = subprocess.check_output(command, text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    registers, spilled = (int(re.findall(pattern, text)[0]) for pattern in patterns)
    return registers, spilled


def check_target(target: str, cases: Any) -> int:
    """Print a line per kernel and one for the target. Returns how many failed."""
    jobs, failed, spilling = jobs_for(target, cases), 0, 0
    for name, job in sorted(jobs.items()):
        try:
            compiled = program.build(*job)
        except Exception as error:  # the compiler raises many kinds, and the rest must still run
            failed += 1
            print(f"{target:7} FAILED {name}: {error}", flush=True)
            continue
        registers, spilled = resources(compiled)
        spilling += spilled > 0
        used = f"shared {compiled.metadata.shared:6}  registers {registers:3}  spilled {spilled:5}"
        print(f"{target:7} {used}  {name}", flush=True)
    print(f"{target}: {len(jobs)} kernels, {failed} failed, {spilling} spill", flush=True)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=list(SHARED))
    parser.add_argument("--models", action="store_true", help="only a few real models' shapes")
    args = parser.parse_args()
    if program.INTERPRETED:
        parser.error("TRITON_INTERPRET is set, so nothing would be compiled")
    targets, cases = args.target or list(SHARED), models if args.models else grid
    workers = min(len(targets), os.cpu_count() or 1)
    # A process for each target: Triton 3.6 keeps the 8-bit conversions of the first that it meets.
    with ProcessPoolExecutor(workers, max_tasks_per_child=1) as pool:
        sys.exit(int(any(list(pool.map(check_target, targets, [cases] * len(targets))))))


if __name__ == "__main__":
    main()
