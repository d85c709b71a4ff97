"""vLLM on hal, on loopback. `make test-vllm` runs these on the CPU."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))  # for tiny_models
    if not torch.cuda.device_count():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton, which has no driver
    os.environ.update(
        HAL_VLLM="1",
        HAL_CHECK="1",  # reports a `past` that a slot cannot give
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_KIMI_K3_GEMM_AR="0",  # which imports CUTLASS even for one rank
        VLLM_CACHE_ROOT=str(Path(sys.prefix) / "vllm-cache"),
    )


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a family's name to its tiny checkpoint."""
    import checkpoints

    return lambda name: checkpoints.saved(tmp_path_factory, name)
