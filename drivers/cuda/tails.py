"""Making the tail of each row's last page finite, for kernels that mask by multiplying.

This runs before each launch, so it does not matter how the page was filled: by a step, an import, a
copy, the engine, or drafts that were withdrawn. It stores only over NaN and infinities. A tail may
hold the tokens of a later row of the same sequence, which zeroing all of it would lose.

A program owns some columns of one row's last page, whose heads it sees laid end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import hal
from hal.plugins import Cache, Rows

from ..triton_kernels.attention.pages import part_view
from ..triton_kernels.common.arguments import Pages
from ..triton_kernels.common.language import COLUMNS, KEYS, NEW, PAST, Args, inline
from ..triton_kernels.common.program import (
    ROWS,
    VECTOR_BYTES,
    TritonKernel,
    Type,
    by_cache,
    cdiv,
)

EXPONENT_BITS = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00}  # all set in what is not finite
TILE = 8192  # elements
PART = Pages(Type("*i16", VECTOR_BYTES), *[Type("i64", VECTOR_BYTES // 2)] * 3)


@dataclass(frozen=True)
class Constants:
    heads: int
    first_width: int
    second_width: int
    exponent: int
    page_size: int
    columns: int
    blocks: int  # of columns
    warps: int = 4
    stages: int = 1


@inline
def _clear(
    part: Args, page: tl.tensor, used: tl.tensor, width: tl.constexpr, S: tl.constexpr
) -> None:
    column = tl.program_id(0) % S.blocks * S.columns + tl.arange(0, S.columns)[None, :]
    offset = tl.arange(0, S.page_size)[:, None]
    cells = part.base + page.to(tl.int64) * part.page_stride + offset * part.token_stride
    inside = column < S.heads * width
    cells = cells + tl.where(inside, column // width * part.head_stride + column % width, 0)
    bits = tl.load(cells, (offset >= used) & inside, 0)
    spoilt = (bits & S.exponent) == S.exponent
    if tl.max(spoilt.to(tl.int32)) > 0:
        # Another lane may store a token here meanwhile, which a plain store could overwrite.
        zeros = tl.zeros_like(bits)
        tl.atomic_cas(cells, tl.where(spoilt, bits, zeros), zeros, sem="relaxed")


@triton.jit
def clear_tails(first: Args, second: Args, rows: Args, S: tl.constexpr) -> None:
    entry = rows.base + rows.offset + tl.program_id(0) // S.blocks * COLUMNS
    new = tl.load(entry + NEW)
    length = tl.load(entry + PAST) + new
    used = length % S.page_size
    if (new > 0) & (used > 0):
        page = tl.load(rows.base + tl.load(entry + KEYS) + length // S.page_size)
        _clear(first, page, used, S.first_width, S)
        _clear(second, page, used, S.second_width, S)


class ClearTails(TritonKernel[hal.Spec]):
    """For two 16-bit parts that are aligned to vectors, in pages whose size is a power of two."""

    def bind(self, caches: Sequence[Cache]) -> None:
        parts, page_size = self.setup.parts, self.setup.page_size
        first, second = (part.shape for part in parts.values())
        heads, columns = first[1] if len(first) == 3 else 1, TILE // page_size
        self._blocks = cdiv(heads * max(first[-1], second[-1]), columns)
        constants = Constants(
            heads=heads,
            first_width=first[-1],
            second_width=second[-1],
            exponent=EXPONENT_BITS[self.setup.dtype],
            page_size=page_size,
            columns=columns,
            blocks=self._blocks,
        )
        self._clear = self.compile(clear_tails, constants, first=PART, second=PART, rows=ROWS)
        self._bound = by_cache(
            caches, lambda cache: [part_view(cache[name].view(torch.int16)) for name in parts]
        )

    def plan(self, rows: Rows) -> tuple[int, Any]:
        return rows.count * self._blocks, rows.table

    def run(self, plan: Any, call: None, cache: Cache, workspace: Tensor) -> None:
        programs, table = plan
        self._clear(programs, *self._bound[id(cache)], table)
