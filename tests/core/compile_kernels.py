"""Compiles a model's Triton kernels for an architecture, with no GPU, and prints their names."""

import sys

import torch
from hal_drivers.cuda import CudaDriver
from hal_drivers.triton_kernels import machine, program

import hal

capability, shared = map(int, sys.argv[1:])
machine.EMULATED = machine.Machine(capability, 100, shared * 1024)
program._load = lambda *args: print(program.build(*args).name)  # which refuses what does not fit
layers = {
    "attention": hal.Attention(32, 8, 128, window=512, soft_cap=30.0, sinks=True),
    "mla": hal.LatentAttention(16, 512, 128, 64, 128),
    "conv": hal.CausalConv(10240, 4),
    "mamba2": hal.Mamba2(16, 64, 128, 1),
    "linear": hal.LinearAttention(64, 128, 128),
}
runtime = CudaDriver(torch.device("cpu")).open(
    layers, hal.Limits(4, 512, 512, drafts=3), dtype=torch.bfloat16, num_pages=1, num_slots=1
)
assert "fallback" not in runtime.explain()
