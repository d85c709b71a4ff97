"""Launching sparse attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Rows, Scratch, Setup, SparseCall

from ...machine import machine_of
from ..attention.language import Columns, LogTotals
from ..attention.pages import part_type
from ..common.arguments import Tokens
from ..common.program import (
    INT,
    ROWS,
    VECTOR,
    Signature,
    TritonKernel,
    by_cache,
    cdiv,
    padded,
    pointer,
    view,
    view_type,
)
from . import tiles
from .attention_kernel import Constants, Partial, attend_entries, join_splits
from .language import Indices, Reader
from .records import Packing

MOST_SCANNED = 2048  # indices at a time
MOST_RESIDENT = 4  # programs to a processor that splits are made for
JOINED_VALUES = 2048  # by one program


class Plan(NamedTuple):
    table: tuple[Any, ...]
    tokens: int
    splits: int


def reader_of(setup: Setup[hal.SparseAttention]) -> Reader:
    spec = setup.spec
    return Reader(
        page_entries=setup.page_size // spec.ratio,
        ratio=spec.ratio,
        top_k=spec.top_k or 0,
        scanned=min(padded(spec.top_k or 1), MOST_SCANNED),
        window=spec.window or 0,
    )


def indices_type(spec: hal.SparseAttention) -> Indices:
    return Indices(*view_type(torch.int32, spec.top_k or 1, 1))


def most_reads(setup: Setup[hal.SparseAttention]) -> int:
    """Of one token."""
    spec, context = setup.spec, setup.limits.context
    return spec.top_k or max(1, min(spec.window or context, context // spec.ratio))


def _columns(count: int, first: int = 0) -> Columns:
    return Columns(first, count, padded(count))


def key_parts(setup: Setup[hal.SparseAttention]) -> tuple[Columns, Columns]:
    """The main part and the tail."""
    width, record = setup.spec.head_dim, setup.spec.record(setup.dtype)
    main, half = width, padded(width) // 2
    if record is not None:
        main = record.channels
    elif half >= 16 and padded(width - half) < half:
        main = half
    return _columns(main), _columns(width - main, main)


class SplitAttention(TritonKernel[hal.SparseAttention]):
    """For a kernel that has the arguments and the grid of `attend_entries`."""

    specs = (hal.SparseAttention,)
    roles = ("long", "short")

    def __init__(self, setup: Setup[hal.SparseAttention], found: tiles.Tiles) -> None:
        super().__init__(setup)
        spec, (main, tail), record = self.spec, key_parts(setup), self.spec.record(setup.dtype)
        group = spec.heads // spec.kv_heads
        self.sizes = Constants(
            **vars(reader_of(setup)),
            heads=spec.heads,
            group=group,
            main=main,
            tail=tail,
            values=_columns(spec.out_dim),
            shared_kv=spec.shared_kv,
            quantised=record is not None,
            record=None if record is None else Packing.of(record),
            scale=spec.softmax_scale,
            sinks=spec.sinks,
            tiles=cdiv(group, found.pairs),
            chained=self.machine.architecture == "sm_90",
            **found._asdict(),
        )
        self._by_split = spec.kv_heads * self.sizes.tiles
        self._blocks = cdiv(most_reads(setup), found.keys)
        self._most_resident = (
            1 if found.pairs * spec.out_dim > tiles.SMALL_RESULT else MOST_RESIDENT
        )
        pieces = min(
            tiles.MOST_WAVES * self._most_resident * self.machine.processors // self._by_split,
            min(tiles.MOST_SPLITS, self._blocks) * setup.limits.tokens,
        )
        self._scratch = Scratch(
            results=((pieces, spec.heads, spec.out_dim), torch.float32),
            log_totals=((pieces, spec.heads), torch.float32),
        )
        self.workspace = self._scratch.bytes

    def compile_with(self, kernel: Any, sizes: Constants, caches: Sequence[Cache]) -> None:
        spec, dtype, floats = self.spec, self.setup.dtype, pointer(torch.float32)
        values = "k" if spec.shared_kv else "v"
        types: dict[str, Signature] = {
            "q": Tokens(*view_type(dtype, spec.head_dim, 2)),
            "k": part_type(self.setup, "k", caches),
            "v": part_type(self.setup, values, caches),
            "indices": indices_type(spec),
            "sinks": VECTOR,
            "out": Tokens(*view_type(dtype, spec.out_dim, 2)),
            "lse": LogTotals(pointer(torch.float32, 4), INT),
            "partial": Partial(floats, floats),
            "rows": ROWS,
        }
        self._attend = self.compile(kernel, sizes, **types)
        heads = max(1, JOINED_VALUES // sizes.values.block)
        tile = tiles.Tiles(pairs=heads, keys=0, warps=4, stages=1)
        joining = replace(self.sizes, **tile._asdict(), follows=sizes.chained)
        self._join = self.compile(join_splits, joining, **types)
        self._joiners = cdiv(spec.heads, heads)  # programs for a token
        resident = min(self._most_resident, self._attend.resident(self.machine))
        self._at_once = resident * self.machine.processors
        self._bound = by_cache(caches, lambda cache: (view(cache["k"]), view(cache[values])))
        self._no_indices = self.nothing.view(torch.int32), 0

    def plan(self, rows: Rows) -> Plan:
        tokens = min(rows.tokens, rows.count * rows.max_new)
        splits = tiles.splits_for(tokens * self._by_split, self._blocks, self._at_once)
        return Plan(rows.table, tokens, splits)

    def run(self, plan: Plan, call: SparseCall, cache: Cache, workspace: Tensor) -> None:
        table, tokens, splits = plan
        indices = self._no_indices if call.indices is None else view(call.indices)
        inputs = view(call.q), *self._bound[id(cache)], indices, self.floats(call.sinks)
        lse = (self.nothing, 0) if call.lse is None else (call.lse, 1)
        partial = tuple(self._scratch.views(workspace).values())
        outputs = view(call.out), lse, partial, table, splits
        self._attend(tokens * splits * self._by_split, *inputs, *outputs)
        if splits > 1:
            self._join(tokens * self._joiners, *outputs)


def _tiles(setup: Setup[hal.SparseAttention]) -> tiles.Tiles | None:
    spec, (main, tail) = setup.spec, key_parts(setup)
    key_dim = main.block + tail.block * (tail.count > 0)
    shared = key_dim if spec.out_dim > main.count else main.block
    shape = tiles.Shape(
        group=spec.heads // spec.kv_heads,
        key_dim=key_dim,
        value_dim=shared if spec.shared_kv else padded(spec.out_dim),
        shared_kv=spec.shared_kv,
        quantised=spec.cache_dtype is not None,
        itemsize=setup.dtype.itemsize,
        lookups=1 + (spec.top_k is not None),
    )
    return tiles.tiles_for(machine_of(setup.driver), shape)


class TritonSparse(SplitAttention):
    name = "triton-sparse"

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        if _tiles(setup) is None:
            return "no tile of heads this wide fits the device's registers and shared memory"
        return None

    def __init__(self, setup: Setup[hal.SparseAttention]) -> None:
        found = _tiles(setup)
        assert found is not None
        super().__init__(setup, found)

    def bind(self, caches: Sequence[Cache]) -> None:
        sizes = self.sizes
        if sizes.record is not None and not records_aligned(self.setup, caches, 4):
            sizes = replace(sizes, record=replace(sizes.record, aligned=False))
        self.compile_with(attend_entries, sizes, caches)


def records_aligned(setup: Setup[Any], caches: Sequence[Cache], alignment: int) -> bool:
    """Whether every key starts on a multiple of so many bytes."""
    part = setup.parts["k"]
    base, *_ = view_type(part.dtype, part.shape[-1], 0, (cache["k"] for cache in caches))
    return base.multiple % alignment == 0
