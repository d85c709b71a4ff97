"""Loading FlashInfer, and making its prefill wrappers with buffers of the size that they need.

The sizes follow its planners, in `attention/scheduler.cuh`. They raise if a buffer is too small.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from hal.plugins import Setup

from ..machine import machine_of
from .library import capability, most_rows, most_tokens

LEAST_RELEASE = "0.7.6.post1"  # the one that vLLM pins
HEAD_SIZES = (64, 64), (128, 128), (256, 256), (192, 128)
NOT_INSTALLED = "FlashInfer is not installed: install hal with the extra [flashinfer]"


@cache
def unusable() -> str | None:
    if not find_spec("flashinfer"):
        return NOT_INSTALLED
    try:
        installed = str(library().__version__)
        from packaging.version import Version  # FlashInfer requires it, and hal does not

        too_old = Version(installed) < Version(LEAST_RELEASE)
    except Exception as error:  # its import probes CUDA, and loads other packages' binaries
        return f"importing FlashInfer raised {type(error).__name__}: {error!s:.200}"
    if too_old:
        return f"it needs FlashInfer {LEAST_RELEASE} or later, and {installed} is installed"
    return None


def library() -> Any:
    return import_module("flashinfer")


def backend(setup: Setup[Any]) -> str:
    """FlashInfer's "fa3" is its Hopper code, and "fa2" its portable code.

    Over pages the first is slow at decode, loads whole tiles from behind a window, and needs keys
    and values of the queries' type, with equal strides.
    """
    spec = setup.spec
    if capability(setup) != 90 or setup.role == "short":
        return "fa2"
    if not hasattr(spec, "window"):
        return "fa3"
    plain = (spec.cache_dtype or setup.dtype) == setup.dtype and spec.head_dim == spec.out_dim
    return "fa3" if plain and not spec.window else "fa2"


def partial_bytes(setup: Setup[Any]) -> int:
    """Scratch for the results of split keys: a float32 output and LSE per query of each tile."""
    if backend(setup) == "fa3":
        return 256
    spec, group = setup.spec, setup.spec.heads // setup.spec.kv_heads
    tile = 128
    if setup.role == "short" and not setup.limits.drafts:
        tile = 16 if group <= 16 else 64 if group <= 64 else 128
    tiles = 2 * machine_of(setup.driver).processors // spec.kv_heads
    if setup.role == "short":  # in a graph every row is split, if only into one piece
        tiles = max(tiles, -(-most_tokens(setup) * group // tile) + most_rows(setup))
    return int(spec.heads * -(-tiles * tile // group) * (spec.out_dim + 1) * 4 + 256)


def schedule_bytes(setup: Setup[Any]) -> int:
    spec, rows, tokens = setup.spec, most_rows(setup) + 1, most_tokens(setup)
    processors = machine_of(setup.driver).processors
    if backend(setup) == "fa3":
        ints = 7 * spec.heads * (tokens // 128 + rows + 1) + processors
    else:
        tiles = 2 * processors + tokens * spec.heads // spec.kv_heads // 16 + rows + 1
        ints = 4 * tiles + tokens + rows
    return int(4 * ints + 256)


def prefill_wrapper(kind: str, setup: Setup[Any], scratch: Tensor, **options: Any) -> Any:
    """A wrapper holds one plan. As made, it would keep 8 MiB of the device and 16 of the host."""
    wrapper = getattr(library(), kind)(scratch, backend=backend(setup), **options)
    schedule = torch.empty(schedule_bytes(setup), dtype=torch.uint8, device=scratch.device)
    wrapper.reset_workspace_buffer(scratch, schedule)
    return wrapper


def scratch_by_lane(setup: Setup[Any], size: int) -> list[Tensor]:
    """A wrapper takes its scratch when it is made, and hal lends workspace only to a call."""
    with torch.inference_mode(False):
        return [
            torch.empty(size, dtype=torch.uint8, device=setup.driver.device)
            for _ in range(setup.limits.lanes)
        ]
