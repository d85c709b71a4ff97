"""Σ_i softmax_i(gates[i] + bias[i % ratio])·x[i] for each channel, at a token that ends a group.

A program owns some channels of one token. It reads the group back from the cache, some of its
tokens at a time, with an online softmax.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

import hal
from hal.plugins import Cache, CompressCall, Rows

from ..attention.pages import part_type, part_view
from ..common.arguments import Tokens
from ..common.language import LOG2E, Args, inline, load_floats, narrow, steps
from ..common.program import HEAD_FLOATS, ROWS, TritonKernel, by_cache, cdiv, padded, view_type
from ..common.token_language import find_token
from .language import cells_of

TILE = 2048  # elements
MOST_TOKENS = 32  # of a group at a time


@dataclass(frozen=True)
class Constants:
    page_entries: int
    channels: int
    ratio: int
    reach: int  # tokens in a pool
    gated: bool
    overlap: bool
    tokens: int
    columns: int
    blocks: int  # of columns
    warps: int = 4
    stages: int = 1


@inline
def _load(
    part: Args, page: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    cells = part.base + page * part.page_stride + row * part.token_stride
    return tl.load(cells + column, mask, 0.0).to(tl.float32)


@triton.jit
def compress(x: Args, gates: Args, bias: Args, out: Args, rows: Args, S: tl.constexpr) -> None:
    token = find_token(rows, tl.program_id(0) // S.blocks)
    if not token.exists:
        return
    channel = tl.program_id(0) % S.blocks * S.columns + tl.arange(0, S.columns)
    pooled = tl.zeros([S.columns], tl.float32)
    if (token.position + 1) % S.ratio == 0:
        top = tl.full([S.columns], float("-inf"), tl.float32)
        total = tl.zeros([S.columns], tl.float32)
        for low in steps(0, S.reach, S.tokens):
            member = low + tl.arange(0, S.tokens)[:, None]
            position = token.position + 1 - S.reach + member
            held = (member < S.reach) & (position >= 0)
            page, row = cells_of(token, position, held, S)
            column, mask = channel[None, :], held & (channel < S.channels)[None, :]
            if S.overlap:  # the group before gives its first halves
                column += member // S.ratio * S.channels
            logit = tl.zeros([S.tokens, S.columns], tl.float32)
            if S.gated:
                within = member % S.ratio * bias.token_stride + column * bias.head_stride
                logit = _load(gates, page, row, column, mask) + load_floats(bias, within, mask)
            logit = tl.where(held, logit, float("-inf"))
            new_top = tl.maximum(top, tl.max(logit, 0))
            shift = tl.where(new_top == float("-inf"), 0.0, new_top)
            weight = tl.exp2((logit - shift[None, :]) * LOG2E)
            shrink = tl.exp2((top - shift) * LOG2E)
            top, total = new_top, total * shrink + tl.sum(weight, 0)
            pooled = pooled * shrink + tl.sum(weight * _load(x, page, row, column, mask), 0)
        pooled /= total
    target = out.base + token.at * out.token_stride + channel
    tl.store(target, narrow(pooled, out.base.dtype.element_ty), channel < S.channels)


class TritonCompressor(TritonKernel[hal.Compressor]):
    name = "triton-compressor"
    specs = (hal.Compressor,)
    roles = ("long", "short")

    def bind(self, caches: Sequence[Cache]) -> None:
        spec, gates = self.spec, "gates" if self.spec.gated else "x"
        tokens = min(padded(spec.reach, 1), MOST_TOKENS)
        columns = min(padded(spec.channels), TILE // tokens)
        self._blocks = cdiv(spec.channels, columns)
        constants = Constants(
            page_entries=self.setup.page_size,
            channels=spec.channels,
            ratio=spec.ratio,
            reach=spec.reach,
            gated=spec.gated,
            overlap=spec.overlap,
            tokens=tokens,
            columns=columns,
            blocks=self._blocks,
        )
        self._compress = self.compile(
            compress,
            constants,
            x=part_type(self.setup, "x", caches),
            gates=part_type(self.setup, gates, caches),
            bias=HEAD_FLOATS,
            out=Tokens(*view_type(self.setup.dtype, spec.channels, 2)),
            rows=ROWS,
        )
        self._bound = by_cache(
            caches, lambda cache: (part_view(cache["x"]), part_view(cache[gates]))
        )

    def plan(self, rows: Rows) -> tuple[int, Any]:
        return min(rows.tokens, rows.count * rows.max_new) * self._blocks, rows.table

    def run(self, plan: Any, call: CompressCall, cache: Cache, workspace: Tensor) -> None:
        programs, table = plan
        bias, out = self.floats(call.bias, 2), (call.out, call.out.stride(0), 0)
        self._compress(programs, *self._bound[id(cache)], bias, out, table)
