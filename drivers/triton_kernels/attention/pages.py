"""Writing tokens into pages, and reading them back.

A program owns some tokens and some columns of both parts, whose heads it sees laid end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import hal
from hal.plugins import QUANTISED, Cache, Gather, Rows, Setup, Write

from ..common.arguments import Pages, Tokens
from ..common.language import KEYS, NEW, PAST, START, Args, find_row, inline, load_scale, narrow
from ..common.program import (
    INTERPRETED,
    ROWS,
    SCALE,
    Signature,
    TritonKernel,
    by_cache,
    cdiv,
    padded,
    pointer,
    unreadable,
    view,
    view_type,
)


@dataclass(frozen=True)
class Form:
    heads: int
    width: int
    most: float  # what a quantised part saturates at; 0 for the others


@dataclass(frozen=True)
class Constants:
    first: Form
    second: Form
    page_size: int
    tokens: int
    columns: int
    blocks: int  # of columns
    warps: int = 4
    stages: int = 1


@inline
def _addresses(
    flat: Args, part: Args, token: tl.tensor, page: tl.tensor, offset: tl.tensor,
    F: tl.constexpr, S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Of this program's columns in the activation and in the cache, and which of them exist."""
    column = tl.program_id(0) % S.blocks * S.columns + tl.arange(0, S.columns)[None, :]
    head, inner = (column // F.width).to(tl.int64), column % F.width
    cell = page.to(tl.int64) * part.page_stride + offset.to(tl.int64) * part.token_stride
    return (
        flat.base + token.to(tl.int64) * flat.token_stride + head * flat.head_stride + inner,
        part.base + cell + head * part.head_stride + inner,
        column < F.heads * F.width,
    )


@inline
def _write(
    values: Args, part: Args, scale: Args, token: tl.tensor, location: tl.tensor, live: tl.tensor,
    F: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    page, offset = location // S.page_size, location % S.page_size
    source, target, exists = _addresses(values, part, token, page, offset, F, S)
    x = tl.load(source, live & exists, 0.0)
    if F.most > 0:
        x = tl.div_rn(x.to(tl.float32), load_scale(scale))
        x = tl.clamp(x, -F.most, F.most, tl.PropagateNan.ALL)
    tl.store(target, narrow(x, part.base.dtype.element_ty), live & exists)


@triton.jit
def write(
    a: Args, part_a: Args, scale_a: Args, b: Args, part_b: Args, scale_b: Args,
    cells: tl.tensor, locations: tl.tensor, tokens: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) // S.blocks * S.tokens + tl.arange(0, S.tokens)[:, None]
    location = tl.load(locations + token, token < tokens, -1)
    live = (location >= 0) & (location < cells)
    _write(a, part_a, scale_a, token, location, live, S.first, S)
    _write(b, part_b, scale_b, token, location, live, S.second, S)


@inline
def _gather(
    targets: Args, part: Args, scale: Args, token: tl.tensor, page: tl.tensor, offset: tl.tensor,
    live: tl.tensor, F: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    target, source, exists = _addresses(targets, part, token, page, offset, F, S)
    x = tl.load(source, live & exists, 0.0)
    if F.most > 0:
        x = x.to(tl.float32) * load_scale(scale)
    tl.store(target, narrow(x, targets.base.dtype.element_ty), live & exists)


@triton.jit
def gather(
    a: Args, part_a: Args, scale_a: Args, b: Args, part_b: Args, scale_b: Args, rows: Args,
    S: tl.constexpr,
) -> None:  # fmt: skip
    entry, tile = find_row(rows, tl.program_id(0) // S.blocks, 1, S.tokens)
    index = tile * S.tokens + tl.arange(0, S.tokens)[:, None]
    live = index < tl.load(entry + NEW)
    token, position = tl.load(entry + START) + index, tl.load(entry + PAST) + index
    page = tl.load(rows.base + tl.load(entry + KEYS) + position // S.page_size, live, 0)
    _gather(a, part_a, scale_a, token, page, position % S.page_size, live, S.first, S)
    _gather(b, part_b, scale_b, token, page, position % S.page_size, live, S.second, S)


def part_type(setup: Setup[Any], name: str, caches: Sequence[Cache]) -> Signature:
    """Of `part_view(cache[name])`."""
    part = setup.parts[name]
    return Pages(*view_type(part.dtype, part.shape[-1], 3, (cache[name] for cache in caches)))


def part_view(part: Tensor) -> tuple[Any, ...]:
    """By page, offset and head. MLA's tensors lack the heads, and get a stride of 0 for them."""
    return view(part) if part.dim() == 4 else (*view(part), 0)


def _flat(tensor: Tensor) -> tuple[Tensor, int, int]:
    """By token and head, likewise."""
    strides = tensor.stride()
    return tensor, strides[0], strides[1] if len(strides) == 3 else 0


class _PageCopy(TritonKernel[hal.Spec]):
    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        return unreadable(setup)

    def _compile(self, kernel: Any, caches: Sequence[Cache], **types: Signature) -> None:
        forms = []
        for letter, (name, part) in zip("ab", self.setup.parts.items()):
            heads, width = (1, *part.shape[1:])[-2:]
            most = torch.finfo(part.dtype).max if part.dtype in QUANTISED else 0.0
            forms.append(Form(heads, width, most))
            types[letter] = Tokens(*view_type(self.setup.dtype, width, 2))
            types[f"part_{letter}"] = part_type(self.setup, name, caches)
            types[f"scale_{letter}"] = SCALE
        widest = max(form.heads * form.width for form in forms)
        columns = min(padded(widest), 1024)
        sizes = self.setup.page_size, 4096 // columns, columns, cdiv(widest, columns)
        self._constants = Constants(forms[0], forms[1], *sizes)
        self._copy = self.compile(kernel, self._constants, **types)
        self._names = tuple(self.setup.parts)
        self._bound = by_cache(caches, lambda cache: [part_view(cache[n]) for n in self._names])

    def _parts(self, flat: Cache, scales: Any, cache: Cache) -> tuple[Any, ...]:
        """The kernels' first arguments."""
        (a, b), (part_a, part_b) = self._names, self._bound[id(cache)]
        scale_a, scale_b = self.scale(scales[a]), self.scale(scales[b])
        return _flat(flat[a]), part_a, scale_a, _flat(flat[b]), part_b, scale_b


class TritonWrite(_PageCopy):
    name = "triton-write"
    specs = (hal.Attention, hal.LatentAttention)
    roles = ("write",)

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        if INTERPRETED and any(part.dtype in QUANTISED for part in setup.parts.values()):
            return "Triton's interpreter rounds to 8-bit floats wrongly"
        return super()._decline(setup)

    def bind(self, caches: Sequence[Cache]) -> None:
        self._compile(write, caches, locations=pointer(torch.int32, 4))
        self._cells = by_cache(caches, lambda c: len(c[self._names[0]]) * self.setup.page_size)

    def run(self, plan: None, call: Write, cache: Cache, workspace: Tensor) -> None:
        sizes, tokens = self._constants, call.locations.numel()
        programs = cdiv(tokens, sizes.tokens) * sizes.blocks
        parts = self._parts(call.values, call.scales, cache)
        self._copy(programs, *parts, self._cells[id(cache)], call.locations, tokens)


class TritonGather(_PageCopy):
    name = "triton-gather"
    specs = (hal.LatentAttention,)
    roles = ("gather",)

    def bind(self, caches: Sequence[Cache]) -> None:
        self._compile(gather, caches, rows=ROWS)

    def plan(self, rows: Rows) -> tuple[int, Any]:
        sizes = self._constants
        return (rows.tokens // sizes.tokens + rows.count) * sizes.blocks, rows.table

    def run(self, plan: Any, call: Gather, cache: Cache, workspace: Tensor) -> None:
        programs, table = plan
        self._copy(programs, *self._parts(call.targets, call.scales, cache), table)
