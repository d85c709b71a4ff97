"""Launching the attention kernel for paged keys, ragged keys and MLA's latent."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import (
    QUANTISED,
    AbsorbedCall,
    AttentionCall,
    Cache,
    RaggedCall,
    Rows,
    Scale,
    Scratch,
    Setup,
)

from ...machine import machine_of
from ..common.arguments import Tokens
from ..common.program import (
    INT,
    ROWS,
    SCALE,
    VECTOR,
    VECTOR_BYTES,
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
from . import tiles
from .kernel import CUT_FIELDS, LEAST_SHARE, Partial, attend_shares, attend_tiles, combine
from .language import Columns, Constants, LogTotals, RowsAhead
from .pages import part_type, part_view

S = TypeVar("S", bound=hal.Attention | hal.RaggedAttention | hal.LatentAttention)

WORTH_SHARING = 1024  # keys that a long row must be able to see
WHOLE = hal.Shard(rank=0, ranks=1)


class Plan(NamedTuple):
    table: tuple[Any, ...]
    programs: int
    row_tiles: int = 0
    shares: int = 0  # 0 where a program owns a tile
    pairs: int = 0  # the most that exist in a tile


def _columns(count: int, first: int = 0) -> Columns:
    return Columns(first, count, padded(count))


def _constants(setup: Setup[Any]) -> Constants | None:
    """None if no tile fits the device."""
    spec = setup.spec
    latent = isinstance(spec, hal.LatentAttention)
    if latent:
        kv_heads, main, tail = 1, _columns(spec.latent_dim), _columns(spec.rope_dim)
        value = main
    else:
        kv_heads, main, tail = spec.kv_heads, _columns(spec.head_dim), _columns(0)
        half = main.block // 2
        if half >= 16 and padded(spec.head_dim - half) < half:
            main, tail = _columns(half), _columns(spec.head_dim - half, half)
        value = _columns(spec.out_dim)
    group = spec.heads // kv_heads
    stored = getattr(spec, "cache_dtype", None) or setup.dtype
    paged = not isinstance(spec, hal.RaggedAttention)
    shard = getattr(spec, "shard", None) or WHOLE
    shape = tiles.AttentionShape(
        key_dim=main.block + tail.block * (tail.count > 0),
        value_dim=value.block,
        latent=latent,
        paged=paged,
        itemsize=max(setup.dtype.itemsize, stored.itemsize),
        aligned=math.gcd(main.count, tail.count, value.count) * stored.itemsize % VECTOR_BYTES == 0,
    )
    if setup.role == "long":
        found = tiles.attention_prefill(machine_of(setup.driver), shape)
    else:
        found = tiles.attention_decode(machine_of(setup.driver), shape, group * setup.limits.short)
    return found and Constants(
        kv_heads=kv_heads,
        group=group,
        main=main,
        tail=tail,
        values=value,
        latent=latent,
        page_size=setup.page_size if paged else 0,
        causal=getattr(spec, "causal", True),
        window=getattr(spec, "window", None) or 0,
        chunk=getattr(spec, "chunk", None) or 0,
        bidirectional=getattr(spec, "bidirectional", False),
        sharded=shard is not WHOLE,
        rank=shard.rank,
        ranks=shard.ranks,
        interleave=shard.interleave,
        soft_cap=float(getattr(spec, "soft_cap", None) or 0),
        scale=spec.softmax_scale,
        sinks=getattr(spec, "sinks", False) and shard.rank == 0,
        quantised=stored in QUANTISED,
        **found._asdict(),
    )


def _upload_ahead(rows: Rows) -> Tensor:
    """Also where it is all 0, so that a bucket's steps make the same launches."""
    ahead = np.zeros(rows.tokens, np.int32)
    if rows.ahead is not None:
        ahead[: len(rows.ahead)] = rows.ahead
    return rows.upload(ahead)


class _Softmax(TritonKernel[S]):
    features: ClassVar[tuple[str, ...]] = ("shard",)

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        if _constants(setup) is None:
            return "no tile of heads this wide fits the device's registers and shared memory"
        return None if isinstance(setup.spec, hal.RaggedAttention) else unreadable(setup)

    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        sizes = _constants(setup)
        assert sizes is not None
        self._sizes, self._long, limits = sizes, setup.role == "long", setup.limits
        reach = sizes.window or sizes.chunk
        keys = min(limits.context, reach + limits.short if reach else limits.context)
        keys = min(keys, cdiv(keys, sizes.ranks) + sizes.interleave)
        self._row_units = 2 + cdiv(keys, sizes.keys)  # at most
        self._shares = not self._long or (sizes.page_size > 0 and keys >= WORTH_SHARING)
        programs = sizes.resident * self.machine.processors * self._shares
        self._scratch = Scratch(
            out=((2 * programs * sizes.pairs, sizes.values.block), torch.float32),
            lse=((2 * programs * sizes.pairs,), torch.float32),
            cuts=((programs, CUT_FIELDS.value), torch.int32),
        )
        self.workspace = self._scratch.bytes
        self._no_numbers = self.floats(None), self.scale(None), self.scale(None)

    def _flat(self, width: int) -> Signature:
        return Tokens(*view_type(self.setup.dtype, width, 2))

    def _compile(self, **types: Signature) -> None:
        floats, sizes = pointer(torch.float32), self._sizes
        types |= {
            "out": self._flat(sizes.values.count),
            "lse": LogTotals(pointer(torch.float32, 4), INT),
            "sinks": VECTOR,
            "k_scale": SCALE,
            "v_scale": SCALE,
            "partial": Partial(floats, floats, pointer(torch.int32)),
            "rows": RowsAhead(*ROWS, ahead=pointer(torch.int32)) if sizes.bidirectional else ROWS,
        }
        if self._long:
            self._by_tile = self.compile(attend_tiles, sizes, **types)
        if self._shares:
            self._by_share = self.compile(attend_shares, sizes, **types)
            warps = tiles.combine_warps(sizes.values.block)
            small = replace(sizes, warps=warps, stages=1, follows=sizes.chained)
            self._combine = self.compile(combine, small, **types)
            # Even shares end together only if all of them run at once.
            resident = min(sizes.resident, self._by_share.resident(self.machine))
            self._most_programs = resident * self.machine.processors

    def plan(self, rows: Rows) -> Plan:
        sizes = self._sizes
        table = (*rows.table, _upload_ahead(rows)) if sizes.bidirectional else rows.table
        if self._long:
            programs = (rows.tokens * sizes.group // sizes.pairs + rows.count) * sizes.kv_heads
            if not self._shares or 2 * programs > self.machine.processors:
                return Plan(table, programs)
        pairs = rows.max_new * sizes.group
        row_tiles = cdiv(pairs, sizes.pairs)
        each = row_tiles * sizes.kv_heads
        useful = cdiv(rows.count * self._row_units, LEAST_SHARE.value)
        shares = max(1, min(self._most_programs // each, useful))
        return Plan(table, shares * each, row_tiles, shares, min(pairs, sizes.pairs))

    def _launch(
        self,
        plan: Plan,
        call: Any,
        workspace: Tensor,
        tensors: tuple[Any, ...],
        scales: tuple[Scale, Scale] = (None, None),
        sinks: Tensor | None = None,
    ) -> None:
        table, programs, row_tiles, shares, pairs = plan
        out, lse = view(call.out), (self.nothing, 0) if call.lse is None else (call.lse, 1)
        numbers = self._no_numbers
        if sinks is not None or self._sizes.quantised:
            numbers = self.floats(sinks), self.scale(scales[0]), self.scale(scales[1])
        if not shares:
            self._by_tile(programs, *tensors, out, lse, *numbers, table)
            return
        partial = tuple(self._scratch.views(workspace).values())
        self._by_share(programs, *tensors, out, lse, *numbers, table, partial, row_tiles, shares)
        if owners := programs - programs // shares:  # the last share leaves nothing unfinished
            self._combine(owners * pairs, out, lse, partial, row_tiles, pairs)


class TritonAttention(_Softmax[hal.Attention]):
    name = "triton-attention"
    features = ("chunk", "bidirectional", "shard")
    specs = (hal.Attention,)
    roles = ("long", "short")

    def __init__(self, setup: Setup[hal.Attention]) -> None:
        super().__init__(setup)
        self.second_stream = self.machine.nvidia
        self.metadata = setup.limits.tokens + 4 if setup.spec.bidirectional else 0

    def bind(self, caches: Sequence[Cache]) -> None:
        q, (k, v) = self._flat(self.spec.head_dim), (part_type(self.setup, n, caches) for n in "kv")
        self._compile(q=q, q_tail=q, k=k, k_tail=k, v=v)
        self._bound = by_cache(caches, lambda cache: (view(cache["k"]), view(cache["v"])))

    def run(self, plan: Plan, call: AttentionCall, cache: Cache, workspace: Tensor) -> None:
        q, (k, v) = view(call.q), self._bound[id(cache)]
        scales = call.k_scale, call.v_scale
        self._launch(plan, call, workspace, (q, q, k, k, v), scales, call.sinks)


class TritonRagged(_Softmax[hal.RaggedAttention]):
    name = "triton-ragged"
    specs = (hal.RaggedAttention,)
    roles = ("long",)

    def bind(self, caches: Sequence[Cache]) -> None:
        keys = self._flat(self.spec.head_dim)
        self._compile(q=keys, q_tail=keys, k=keys, k_tail=keys, v=self._flat(self.spec.out_dim))

    def run(self, plan: Plan, call: RaggedCall, cache: Cache, workspace: Tensor) -> None:
        q, k = view(call.q), view(call.k)
        self._launch(plan, call, workspace, (q, q, k, k, view(call.v)))


class TritonAbsorbed(_Softmax[hal.LatentAttention]):
    name = "triton-absorbed"
    specs = (hal.LatentAttention,)
    roles = ("absorbed",)

    def bind(self, caches: Sequence[Cache]) -> None:
        latent, rope = (part_type(self.setup, name, caches) for name in ("latent", "rope"))
        q, q_tail = self._flat(self.spec.latent_dim), self._flat(self.spec.rope_dim)
        self._compile(q=q, q_tail=q_tail, k=latent, k_tail=rope, v=latent)
        self._bound = by_cache(caches, lambda c: [part_view(c[n]) for n in ("latent", "rope")])

    def run(self, plan: Plan, call: AbsorbedCall, cache: Cache, workspace: Tensor) -> None:
        latent, rope = self._bound[id(cache)]
        tensors = view(call.q_latent), view(call.q_rope), latent, rope, latent
        self._launch(plan, call, workspace, tensors, (call.latent_scale, call.latent_scale))
