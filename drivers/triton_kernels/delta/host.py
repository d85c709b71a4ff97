"""Launching the delta rule's kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, DeltaCall, Rows, Scratch, Setup

from ..common import tiles
from ..common.program import INT, STRIDE, Signature, Type, checks_of, floats_type, pointer, view
from ..common.ring import TritonRing, layout_of
from . import prefill_kernel as delta_prefill_kernel
from .decode_kernel import delta_decode
from .language import Shape
from .prefill_kernel import delta_prefill, delta_prepare
from .verify_kernel import delta_probe, delta_verify
from .window import Constants

T = TypeVar("T", bound=Shape)


class TritonDelta(TritonRing[hal.GatedDelta]):
    specs = (hal.GatedDelta,)
    decays = "ring_decays"

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        self._run = math.gcd(8, self.keys) if self.spec.per_channel else 1  # of g's channels
        self.raw_gates = not self.spec.per_channel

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
        raw = g, floats_type(1), floats_type(1)  # with A_log and dt_bias
        return {**super().types(caches), "g": raw, "beta": floats_type(2)}

    def gates(self, call: DeltaCall) -> tuple[Any, ...]:
        """g with its parameters, and β. A g whose channels cannot be loaded in runs is copied."""
        g = call.g
        if self.spec.per_channel:
            tokens, heads, channels = g.stride()
            if channels != 1 or math.gcd(g.data_ptr() // 2, tokens, heads) % self._run:
                g = g.clone(memory_format=torch.contiguous_format)
        floats = self.floats
        return (floats(g)[:4], floats(call.A_log), floats(call.dt_bias)), floats(call.beta)


class TritonDeltaPrefill(TritonDelta):
    name = "triton-delta-prefill"
    roles = ("long",)

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        limits, found = setup.limits, tiles.delta_prefill(self.machine, self.spec, setup.dtype)
        self._sizes = sizes = self.constants(
            delta_prefill_kernel.Constants, levels=found.chunk.bit_length() - 1, **found._asdict()
        )
        self._operands = torch.float32 if sizes.wide else torch.bfloat16
        tokens = self.heads, limits.tokens
        pieces = limits.tokens // sizes.chunk + limits.rows, self.heads
        decayed = (*tokens, sizes.key_block * sizes.per_channel), self._operands
        self._scratch = Scratch(
            mixes=((*tokens, sizes.chunk), self._operands),
            writes=((*tokens, sizes.key_block), self._operands),
            queries=decayed,
            keys=decayed,
            scales=((*pieces, 2 * sizes.chunk * (not sizes.per_channel)), torch.float32),
            carries=((*pieces, sizes.key_block if sizes.per_channel else 1), torch.float32),
        )
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        scratch = (pointer(self._operands),) * 4 + (pointer(torch.float32),) * 2 + (STRIDE,)
        types = self.types(caches) | {"scratch": scratch}
        found = tiles.delta_prepare(self.spec, self.setup.dtype)
        own = replace(self._sizes, **found._asdict(), stages=1, descriptors=False)
        self._prepare, self._scan = self.compile(delta_prepare, own, **types), {}
        for layout in set(map(layout_of, caches)):
            own = replace(self._sizes, **layout._asdict())
            self._scan[layout] = self.compile(delta_prefill, own, **types)

    def plan(self, rows: Rows) -> tuple[int, int, Any, int]:
        chunks = rows.tokens // self._sizes.chunk + rows.count
        programs = rows.count * self.heads * self._sizes.slices
        return chunks * self.heads, programs, rows.table, int(rows.linked)

    def run(self, plan: Any, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        (chunks, programs, table, linked), (layout, parts) = plan, self.bound[id(cache)]
        checks = checks_of(call.fault, cache, linked)
        q, k, v, out = map(view, (call.q, call.k, call.v, call.out))
        scratch = *self._scratch.views(workspace).values(), self.setup.limits.tokens
        self._prepare(chunks, q, k, *self.gates(call), scratch, table)
        self._scan[layout](programs, q, k, v, out, parts, scratch, table, checks)


class TritonDeltaDecode(TritonDelta):
    name = "triton-delta-decode"
    roles = ("short",)

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        limits = setup.limits
        found = {True: tiles.delta_decode(self.machine, self.spec, setup.dtype, self.ring)}
        if limits.short > 1:
            found[False] = tiles.delta_verify(self.machine, setup.dtype, self.ring)
        self._sizes = {
            single: self.constants(Constants, short=limits.short, **each._asdict())
            for single, each in found.items()
        }
        self._probes = self.spec.per_channel and limits.short > 1
        tokens = min(limits.tokens, limits.rows * limits.short) * self._probes
        probes = tokens, self.heads, 2, self._sizes[True].key_block + self.ring
        self._scratch = Scratch(probes=(probes, torch.float32))
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        types = self.types(caches) | {"scratch": pointer(torch.float32)}
        self._probe, self._programs = {}, {}
        for layout in set(map(layout_of, caches)):
            for single, sizes in self._sizes.items():
                kernel = delta_decode if single else delta_verify
                own = replace(sizes, **layout._asdict())
                self._programs[single, layout] = self.compile(kernel, own, **types)
                if self._probes and not single:
                    own = replace(own, **tiles.delta_probe(self.ring)._asdict())
                    self._probe[layout] = self.compile(delta_probe, own, **types)

    def plan(self, rows: Rows) -> tuple[bool, int, Any, int]:
        return rows.max_new == 1, rows.count * self.heads, rows.table, int(rows.linked)

    def run(self, plan: Any, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        (single, heads, table, linked), (layout, parts) = plan, self.bound[id(cache)]
        checks = checks_of(call.fault, cache, linked)
        q, k, (g, beta) = view(call.q), view(call.k), self.gates(call)
        args = q, k, view(call.v), view(call.out), g, beta, parts
        program, programs = self._programs[single, layout], heads * self._sizes[single].slices
        if single:
            program(programs, *args, table, checks)
            return
        scratch = self.nothing
        if self._probes:
            scratch = self._scratch.views(workspace)["probes"]
            self._probe[layout](heads, q, k, g, parts, scratch, table)
        program(programs, *args, scratch, table, checks)
