"""Storing entries: of the tokens that end a group of `ratio`, as they are or in 8 bits.

A program owns some tokens, and of their vectors some columns, or one block with its scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import hal
from hal.plugins import Cache, EntrySpec, Record, Setup, Write

from ..attention.pages import part_type, part_view
from ..common.arguments import Pages, Tokens
from ..common.language import Args, inline
from ..common.program import TritonKernel, by_cache, cdiv, padded, pointer, view_type
from .records import Fp8, quantise, store_bytes

TILE = 2048  # elements
MOST_COLUMNS = 1024
MOST_BLOCK = 8192  # channels that share a scale, or that follow the 8-bit ones
LOCATIONS = pointer(torch.int32, 4)


@dataclass(frozen=True)
class Tile:
    page_size: int
    ratio: int
    tokens: int
    columns: int
    blocks: int  # programs for the same tokens


@dataclass(frozen=True)
class PlainConstants(Tile):
    heads: int
    first_width: int
    second_width: int  # 0 where a token brings one vector
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True)
class QuantisedConstants(Tile):
    """The fields from `channels` to `bytes` are a `Record`'s."""

    fp8: Fp8
    channels: int
    block: int
    plain: int
    scales_at: int
    plain_at: int
    bytes: int  # 0 where the scales are a part of their own, and nothing is padded
    warps: int = 4
    stages: int = 1


@inline
def _own_tokens(
    locations: tl.tensor, tokens: tl.tensor, pages: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's tokens as a column, their pages and rows there, and which are stored."""
    token = tl.program_id(0) // S.blocks * S.tokens + tl.arange(0, S.tokens)[:, None]
    location = tl.load(locations + token, token < tokens, -1)
    page, row = location // S.page_size, location % S.page_size // S.ratio
    stored = (location >= 0) & (page < pages) & (location % S.ratio == S.ratio - 1)
    return token.to(tl.int64), page.to(tl.int64), row.to(tl.int64), stored


@inline
def _copy(
    source: Args, part: Args, token: tl.tensor, page: tl.tensor, row: tl.tensor, stored: tl.tensor,
    width: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) % S.blocks * S.columns + tl.arange(0, S.columns)[None, :]
    head, inner = (column // width).to(tl.int64), column % width
    stored &= column < S.heads * width
    x = tl.load(
        source.base + token * source.token_stride + head * source.head_stride + inner, stored
    )
    cell = part.base + page * part.page_stride + row * part.token_stride
    tl.store(cell + head * part.head_stride + inner, x, stored)


@triton.jit
def write_entries(
    first: Args, first_part: Args, second: Args, second_part: Args, locations: tl.tensor,
    tokens: tl.tensor, pages: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    token, page, row, stored = _own_tokens(locations, tokens, pages, S)
    _copy(first, first_part, token, page, row, stored, S.first_width, S)
    if S.second_width > 0:
        _copy(second, second_part, token, page, row, stored, S.second_width, S)


@inline
def _pad(record: tl.tensor, stored: tl.tensor, begin: tl.constexpr, end: tl.constexpr) -> None:
    if begin < end:
        byte = begin + tl.arange(0, 16)[None, :]
        tl.store(record + byte, 0, stored & (byte < end))


@triton.jit
def write_quantised(
    source: Args, values: Args, scales: Args, locations: tl.tensor, tokens: tl.tensor,
    pages: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """`values` and `scales` address bytes. A record's last program stores all but its blocks."""
    token, page, row, stored = _own_tokens(locations, tokens, pages, S)
    block, column = tl.program_id(0) % S.blocks, tl.arange(0, S.columns)[None, :]
    vector = source.base + token * source.token_stride
    record = values.base + page * values.page_stride + row * values.token_stride
    if block < S.channels // S.block:
        held, channel = stored & (column < S.block), block * S.block + column
        narrowed, scale = quantise(tl.load(vector + channel, held, 0.0), S.fp8)
        tl.store(record + channel, narrowed, held)
        cell = scales.base + page * scales.page_stride + row * scales.token_stride
        store_bytes(cell + S.scales_at + 4 * block, scale[:, None], stored)
    elif S.bytes > 0:
        size: tl.constexpr = source.base.dtype.element_ty.primitive_bitwidth // 8
        kept = stored & (column < S.plain)
        plain = tl.load(vector + S.channels + column, kept, 0.0)
        store_bytes(record + S.plain_at + size * column, plain, kept)
        _pad(record, stored, S.channels, S.scales_at)
        _pad(record, stored, S.scales_at + 4 * (S.channels // S.block), S.plain_at)
        _pad(record, stored, S.plain_at + size * S.plain, S.bytes)


def _by_token(x: Tensor) -> tuple[Tensor, int, int]:
    """An activation's `Tokens`, whether or not it has an axis of heads."""
    return x, x.stride(0), x.stride(1) if x.dim() == 3 else 0


def _record(setup: Setup[Any]) -> Record | None:
    """An indexer's 8-bit key is one block, whose scale lies apart."""
    spec = setup.spec
    if isinstance(spec, hal.SparseAttention):
        return spec.record(setup.dtype)
    if isinstance(spec, hal.Indexer) and spec.cache_dtype is not None:
        return Record(spec.head_dim, spec.head_dim, 0, spec.cache_dtype, setup.dtype)
    return None


class TritonEntryWrite(TritonKernel[EntrySpec]):
    name = "triton-entry-write"
    specs = (hal.Indexer, hal.SparseAttention, hal.Compressor)
    roles = ("write",)

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        record = _record(setup)
        if record and (widest := max(record.block, record.plain)) > MOST_BLOCK:
            return f"it takes blocks of at most {MOST_BLOCK} channels, not {widest}"
        return None

    def bind(self, caches: Sequence[Cache]) -> None:
        record = _record(self.setup)
        self._tile: Tile
        if record is None:
            self._bind_plain(caches)
        else:
            self._bind_quantised(caches, record)
        self._quantised = record is not None

    def _source_type(self, name: str) -> Tokens:
        return Tokens(*view_type(self.setup.dtype, self.spec.vectors()[name][-1], 2))

    def _bind_plain(self, caches: Sequence[Cache]) -> None:
        shapes = self.spec.vectors()
        names = list(shapes)
        first, second = self._names = names[0], names[-1]
        heads = shapes[first][0] if len(shapes[first]) == 2 else 1
        widest = heads * max(shape[-1] for shape in shapes.values())
        columns = min(padded(widest), MOST_COLUMNS)
        self._tile = PlainConstants(
            page_size=self.setup.page_size,
            ratio=self.spec.tokens_per_entry,
            tokens=TILE // columns,
            columns=columns,
            blocks=cdiv(widest, columns),
            heads=heads,
            first_width=shapes[first][-1],
            second_width=shapes[second][-1] if second != first else 0,
        )
        self._write = self.compile(
            write_entries,
            self._tile,
            first=self._source_type(first),
            first_part=part_type(self.setup, first, caches),
            second=self._source_type(second),
            second_part=part_type(self.setup, second, caches),
            locations=LOCATIONS,
        )
        self._bound = by_cache(caches, lambda c: (part_view(c[first]), part_view(c[second])))

    def _bind_quantised(self, caches: Sequence[Cache], record: Record) -> None:
        apart = "scales" in self.setup.parts
        columns = padded(max(record.block, record.plain))
        self._tile = QuantisedConstants(
            page_size=self.setup.page_size,
            ratio=self.spec.tokens_per_entry,
            tokens=max(1, TILE // columns),
            columns=columns,
            blocks=record.blocks + (not apart),
            fp8=Fp8.of(record.dtype),
            channels=record.channels,
            block=record.block,
            plain=record.plain,
            scales_at=0 if apart else record.scales_at,
            plain_at=record.plain_at,
            bytes=0 if apart else record.bytes,
        )
        width = self.setup.parts["k"].shape[-1]
        self._write = self.compile(
            write_quantised,
            self._tile,
            source=self._source_type("k"),
            values=Pages(*view_type(torch.uint8, width, 3, (cache["k"] for cache in caches))),
            scales=Pages(*view_type(torch.uint8, 1, 3)),
            locations=LOCATIONS,
        )

        def bytes_of(cache: Cache) -> tuple[Any, ...]:
            values = cache["k"].view(torch.uint8)
            scales = cache["scales"][..., None].view(torch.uint8) if apart else values
            return part_view(values), part_view(scales)

        self._bound = by_cache(caches, bytes_of)

    def run(self, plan: None, call: Write, cache: Cache, workspace: Tensor) -> None:
        tokens, (first, second) = call.locations.numel(), self._bound[id(cache)]
        programs = cdiv(tokens, self._tile.tokens) * self._tile.blocks
        where = call.locations, tokens, len(first[0])
        if self._quantised:
            self._write(programs, _by_token(call.values["k"]), first, second, *where)
        else:
            a, b = (_by_token(call.values[name]) for name in self._names)
            self._write(programs, a, first, b, second, *where)
