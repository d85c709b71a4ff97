"""Launching the delta rule's kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, DeltaCall, Rows, Scratch, Setup

from . import delta_decode_kernel, delta_prefill_kernel, tiles
from .delta_language import Shape
from .program import INT, STRIDE, Signature, Type, floats_type, pointer, view
from .ring import TritonRing, layout_of

LONG_ROW = 512  # tokens, from which the tiles for few programs repay their longer start

T = TypeVar("T", bound=Shape)


class TritonDelta(TritonRing[hal.GatedDelta]):
    specs = (hal.GatedDelta,)
    decays = "ring_decays"

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        self._run = math.gcd(8, self.keys) if self.spec.per_channel else 1  # of g's channels

    def constants(self, kind: type[T], value_block: int, **more: Any) -> T:
        return kind(
            **self.shape(value_block),
            key_major=True,
            scale=self.keys**-0.5,
            per_channel=self.spec.per_channel,
            exact=self.setup.dtype == torch.float32,
            **more,
        )

    def types(self, caches: Sequence[Cache]) -> dict[str, Signature]:
        g = Type("*i16", 2 * self._run), INT, *[Type("i64", self._run)] * 2
        return super().types(caches) | {"g": g, "beta": floats_type(2)}

    def gates(self, call: DeltaCall) -> tuple[Any, ...]:
        """g and β. A g whose channels cannot be loaded in runs is copied."""
        g = call.g
        if self.spec.per_channel:
            tokens, heads, channels = g.stride()
            if channels != 1 or math.gcd(g.data_ptr() // 2, tokens, heads) % self._run:
                g = g.clone(memory_format=torch.contiguous_format)
        return self.floats(g)[:4], self.floats(call.beta)


class TritonDeltaPrefill(TritonDelta):
    name = "triton-delta-prefill"
    roles = ("long",)

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        limits, self._sizes = setup.limits, {}
        for few in {False, limits.tokens >= LONG_ROW}:
            found = tiles.delta_prefill(self.machine, self.spec, setup.dtype, few)
            levels = found.chunk.bit_length() - 1
            self._sizes[few] = self.constants(
                delta_prefill_kernel.Constants, levels=levels, **found._asdict()
            )
        sizes, chunks = self._sizes[False], [each.chunk for each in self._sizes.values()]
        self._operands = torch.float32 if sizes.wide else torch.bfloat16
        tokens = self.heads, limits.tokens
        pieces = limits.tokens // min(chunks) + limits.rows, self.heads
        decayed = (*tokens, sizes.key_block * sizes.per_channel), self._operands
        self._scratch = Scratch(
            mixes=((*tokens, max(chunks)), self._operands),
            writes=((*tokens, sizes.key_block), self._operands),
            queries=decayed,
            keys=decayed,
            scales=((*pieces, 2 * max(chunks) * (not sizes.per_channel)), torch.float32),
            carries=((*pieces, sizes.key_block if sizes.per_channel else 1), torch.float32),
        )
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        scratch = (pointer(self._operands),) * 4 + (pointer(torch.float32),) * 2 + (STRIDE,)
        types = self.types(caches) | {"scratch": scratch}
        self._prepare, self._scan = {}, {}
        for few, sizes in self._sizes.items():
            found = tiles.delta_prepare(self.spec, self.setup.dtype, sizes.chunk)
            own = replace(sizes, **found._asdict(), stages=1, descriptors=False)
            self._prepare[few] = self.compile(delta_prefill_kernel.delta_prepare, own, **types)
            for layout in set(map(layout_of, caches)):
                own = replace(sizes, **layout._asdict())
                self._scan[few, layout] = self.compile(
                    delta_prefill_kernel.delta_prefill, own, **types
                )

    def plan(self, rows: Rows) -> tuple[bool, int, int, Any]:
        few = rows.max_new >= LONG_ROW and True in self._sizes
        few = few and rows.count * self.heads * self._sizes[True].slices <= self.machine.processors
        sizes = self._sizes[few]
        chunks = rows.tokens // sizes.chunk + rows.count
        return few, chunks * self.heads, rows.count * self.heads * sizes.slices, rows.table

    def run(self, plan: Any, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        few, chunks, programs, table = plan
        q, k, v, out = map(view, (call.q, call.k, call.v, call.out))
        scratch = *self._scratch.views(workspace).values(), self.setup.limits.tokens
        self._prepare[few](chunks, q, k, *self.gates(call), scratch, table)
        self._scan[few, layout_of(cache)](programs, q, k, v, out, self.parts(cache), scratch, table)


class TritonDeltaDecode(TritonDelta):
    name = "triton-delta-decode"
    roles = ("short",)

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        limits, found = setup.limits, tiles.delta_decode(self.machine, setup.dtype, self.ring)
        self._sizes = self.constants(
            delta_decode_kernel.Constants, short=limits.short, **found._asdict()
        )
        tokens = min(limits.tokens, limits.rows * limits.short) * self.spec.per_channel
        probes = tokens, self.heads, 2, self._sizes.key_block + self.ring
        self._scratch = Scratch(probes=(probes, torch.float32))
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        types = self.types(caches) | {"scratch": pointer(torch.float32)}
        self._probe, self._decode = {}, {}
        for layout in set(map(layout_of, caches)):
            own = replace(self._sizes, **layout._asdict())
            self._decode[layout] = self.compile(delta_decode_kernel.delta_decode, own, **types)
            if self.spec.per_channel:
                own = replace(own, **tiles.delta_probe(self.ring)._asdict())
                self._probe[layout] = self.compile(delta_decode_kernel.delta_probe, own, **types)

    def plan(self, rows: Rows) -> tuple[int, Any]:
        return rows.count * self.heads, rows.table

    def run(self, plan: Any, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        heads, table = plan
        q, k, v, out = map(view, (call.q, call.k, call.v, call.out))
        (g, beta), parts, layout = self.gates(call), self.parts(cache), layout_of(cache)
        scratch = self.nothing
        if self.spec.per_channel:
            scratch = self._scratch.views(workspace)["probes"]
            self._probe[layout](heads, q, k, g, parts, scratch, table)
        self._decode[layout](
            heads * self._sizes.slices, q, k, v, out, g, beta, parts, scratch, table
        )
