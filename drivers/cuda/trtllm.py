"""TRT-LLM's ragged attention through FlashInfer, and what its paged kernels share with that."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Array, Rows, Setup

from . import flashinfer_library as flashinfer
from .library import capability, most_rows, sizes_unserved
from .ragged import RaggedKernel, bounds

CAPABILITIES = 100, 103, 107
HEAD_SIZES = (128, 128), (192, 128), (256, 256)
TILE = 256  # queries
GUARD_BYTES = 1 << 20


class Launch(NamedTuple):
    queries: slice
    keys: slice
    arguments: dict[str, Any]


def architecture_unserved(setup: Setup[Any]) -> str | None:
    if capability(setup) in CAPABILITIES:
        return None
    served = ", ".join(f"sm_{number}" for number in CAPABILITIES)
    return f"it is for {served}, not sm_{capability(setup)}"


def tiles(queries: int) -> int:
    return -(-queries // TILE)


def most_tiles(setup: Setup[Any]) -> int:
    """That a step's rows fill."""
    return tiles(setup.limits.tokens) + most_rows(setup) - 1


def lse_bytes(spec: Any, count: int) -> int:
    """The workspace of a launch that gives an LSE, and pads its rows to `count` tiles in all."""
    return int(8 * spec.heads * count * TILE + GUARD_BYTES)


def launch_groups(queries: Array, most: int) -> Iterator[slice]:
    """Runs of rows that have at most `most` tiles, when each is padded to the longest."""
    first = widest = 0
    for row, count in enumerate(queries.tolist()):
        widest = max(widest, tiles(count))
        if (row + 1 - first) * widest > most:
            yield slice(first, row)
            first, widest = row, tiles(count)
    if len(queries):
        yield slice(first, len(queries))


class TrtllmRagged(RaggedKernel):
    """For its LSE a launch takes 8 bytes a head for each row's queries, padded to the longest row's
    tiles. One long row among many would need gigabytes, so such rows take several launches."""

    name = "trtllm-ragged"

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        return architecture_unserved(setup) or sizes_unserved(setup.spec, HEAD_SIZES)

    @classmethod
    def _unusable(cls) -> str | None:
        return flashinfer.unusable()

    def __init__(self, setup: Setup[hal.RaggedAttention]) -> None:
        super().__init__(setup)
        self.workspace = lse_bytes(self.spec, most_tiles(setup))
        self._launch = flashinfer.library().prefill.trtllm_ragged_attention_deepseek

    def _schedule(self, rows: Rows, queries: Array, keys: Array) -> list[Launch]:
        launches, by_query, by_key = [], bounds(queries).tolist(), bounds(keys).tolist()
        for some in launch_groups(queries, most_tiles(self.setup)):
            own, seen, count = queries[some], keys[some], some.stop - some.start
            ints = rows.upload(np.concatenate([bounds(own), bounds(seen), seen]))
            names = "cum_seq_lens_q", "cum_seq_lens_kv", "seq_lens"
            lengths = dict(zip(names, ints.split(count + 1)))
            most = {"batch_size": count, "max_q_len": int(own.max()), "max_kv_len": int(seen.max())}
            tokens = (slice(ends[some.start], ends[some.stop]) for ends in (by_query, by_key))
            launches.append(Launch(next(tokens), next(tokens), lengths | most))
        return launches

    def _attend(
        self, schedule: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None,
        workspace: Tensor,
    ) -> None:  # fmt: skip
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()  # it is not given q's strides
        with torch.cuda.device_of(q):  # nor does it choose the device
            for queries, keys, arguments in schedule:
                self._launch(
                    query=q[queries],
                    key=k[keys],
                    value=v[keys],
                    workspace_buffer=workspace[: self.workspace],
                    **arguments,
                    bmm1_scale=self.spec.softmax_scale,
                    bmm2_scale=1.0,
                    o_sf_scale=1.0,
                    window_left=-1,
                    enable_pdl=False,
                    is_causal=self.spec.causal,
                    return_lse=lse is not None,
                    out=out[queries],
                    lse=None if lse is None else lse[queries],
                    skip_all_rows_active_check=True,
                )
        if lse is not None:
            lse.mul_(math.log(2))
