"""Installs vLLM's own wheel into the running environment, without its GPU libraries.

The wheel is a CUDA build that pins torch, but its Python runs on a CPU build of torch too, with the
plugin in `cpu_host`. An argument names another release, such as a bare `vllm` for the newest.
"""

import re
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

VLLM = "vllm==0.36.0"
BESIDE = ["torch==2.13.0", "triton>=3.6", "pytest"]
GPU_ONLY = re.compile(
    "torch|PyNv|flashinfer|apache-tvm|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor"
    "|quack|tokenspeed|humming"
)


def install(*arguments):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    install("--no-deps", "--upgrade", *(sys.argv[1:] or [VLLM]))
    needs = [line for line in requires("vllm") if "extra ==" not in line]
    needs = [line for line in needs if not GPU_ONLY.match(line)]
    here = Path(__file__).parent
    ours = "--editable", here.parents[1], "--editable", here / "cpu_host"
    install("--no-warn-conflicts", *BESIDE, *needs, *ours)
