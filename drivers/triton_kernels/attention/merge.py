"""out = (e^a·out_a + e^b·out_b) / (e^a + e^b). A program owns some (token, head) pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hal.plugins import Cache, Merge, MergeCall

from ..common.language import Args, inline, load_floats, steps, store_floats
from ..common.program import HEAD_FLOATS, STRIDE, TritonKernel, cdiv, floats_type


@dataclass(frozen=True)
class Constants:
    pairs: int = 4
    columns: int = 128
    warps: int = 4
    stages: int = 1


class Outputs(NamedTuple):
    """Floats [tokens, heads, width] of the type that `code` names."""

    base: Any
    code: Any
    token_stride: Any
    head_stride: Any
    column_stride: Any


@inline
def _at(floats: Args, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return token * floats.token_stride + head * floats.head_stride


@triton.jit
def merge(
    out_a: Args, lse_a: Args, out_b: Args, lse_b: Args, out: Args, lse: Args,
    pairs: tl.tensor, heads: tl.tensor, width: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(0).to(tl.int64) * S.pairs + tl.arange(0, S.pairs)[:, None]
    token, head, live = pair // heads, pair % heads, pair < pairs
    a = load_floats(lse_a, _at(lse_a, token, head), live)
    b = load_floats(lse_b, _at(lse_b, token, head), live)
    has_a, has_b = a != float("-inf"), b != float("-inf")
    top = tl.where(has_a | has_b, tl.maximum(a, b), 0.0)
    a, b = tl.exp(a - top), tl.exp(b - top)
    total = tl.where(has_a | has_b, a + b, 1.0)
    joined = tl.where(has_a | has_b, top + tl.log(total), float("-inf"))
    store_floats(lse, _at(lse, token, head), joined, live)
    for low in steps(0, width, S.columns):
        column = (low + tl.arange(0, S.columns)).to(tl.int64)
        mask = live & (column < width)
        x = load_floats(out_a, _at(out_a, token, head) + column * out_a.column_stride, mask & has_a)
        y = load_floats(out_b, _at(out_b, token, head) + column * out_b.column_stride, mask & has_b)
        store_floats(
            out, _at(out, token, head) + column * out.column_stride, (x * a + y * b) / total, mask
        )


class TritonMerge(TritonKernel[Merge]):
    name = "triton-merge"
    specs = (Merge,)
    roles = ("merge",)
    alignment = 1

    def bind(self, caches: Sequence[Cache]) -> None:
        outputs = Outputs(*floats_type(3))
        types = {name: outputs if "out" in name else HEAD_FLOATS for name in MergeCall._fields}
        self._merge = self.compile(merge, Constants(), pairs=STRIDE, **types)

    def run(self, plan: None, call: MergeCall, cache: Cache, workspace: Tensor) -> None:
        tokens, heads, width = call.out.shape
        pairs = tokens * heads
        self._merge(cdiv(pairs, Constants.pairs), *map(self.floats, call), pairs, heads, width)
