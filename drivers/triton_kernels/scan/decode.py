"""Decode and verify from a checkpoint and a ring.

A program owns one (row, head, slice of the values). It sees the ring and the new tokens as one
window that ends at the row's last token, reads the checkpoint, and writes it only when the next
step might not fit the ring. That is also what keeps it from writing a cell that a sibling reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hal.plugins import Cache, Rows, ScanCall

from ..common.language import (
    Args,
    at_token,
    dot,
    entry_of,
    load_entry,
    load_floats,
    narrow,
    silu,
    steps,
    when,
)
from ..common.program import checks_of
from ..common.ring_language import (
    admits_tile,
    conclude,
    faded,
    in_base2,
    load_position,
    load_rows,
    load_state,
    product,
    store_checkpoint,
    summable,
    summed,
)
from . import tiles
from .host import TritonScan
from .language import Shape, fold, rate_of, ring_cells, step_of


@dataclass(frozen=True)
class Constants(Shape):
    short: int  # the most new tokens of any step
    single: bool  # every row has one new token, so sums beat the matrix unit
    block: int  # values that a program takes at a time
    warps: int
    registers: int | None
    stages: int = 1


@triton.jit
def scan_decode(
    q: Args, k: Args, v: Args, z: Args, out: Args, dt: Args, dt_bias: Args, A: Args, D: Args,
    parts: Args, rows: Args, checks: Args, S: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) % S.slices * S.value_block
    head = (tl.program_id(0) // S.slices % S.heads).to(tl.int64)
    entry = entry_of(rows, tl.program_id(0) // (S.slices * S.heads))
    new, past, drafts, start, slot, source = load_entry(entry)
    if new == 0:
        return
    block: tl.constexpr = min(S.block, S.value_block)
    key, value = tl.arange(0, S.key_block), first + tl.arange(0, block)
    position = load_position(parts, source, head, first, past, S)
    admitted = admits_tile(parts, entry, head, first, rows, checks)
    if block == S.value_block:  # start the one large load before all the small ones
        state = load_state(parts.state, source, head, value, past, S)

    end, group = past + new, head // S.group
    at = end - S.ring + tl.arange(0, S.ring)
    fresh, token = at >= past, start + at - past
    live = fresh | (at >= position)
    keys_at, values_at = (
        at_token(k, token, group),
        at_token(v, token, head),
    )
    step = tl.where(fresh, 1.0, 0.0)
    if S.selective:
        step = step_of(dt, dt_bias, token, head, fresh, S)
    decay = tl.where(fresh, step * rate_of(A, head, new > 0, S), 0.0)
    if not S.bare:
        old_keys, old_values, old_decays, old_steps = ring_cells(parts, source, head, at, S)
        keys_at = tl.where(fresh, keys_at, old_keys)
        values_at = tl.where(fresh, values_at, old_values)
        decay += tl.where(live, tl.load(old_decays, ~fresh, 0.0), 0.0)
        step += tl.where(live, tl.load(old_steps, ~fresh, 0.0), 0.0)
    keys = load_rows(keys_at, live, key, S.keys)
    if block == S.value_block:
        values = load_rows(values_at, live, value, S.values)

    skip = load_floats(D, head * D.stride, new > 0)
    since = summed(in_base2(decay), S)
    if S.single:
        query = tl.load(at_token(q, start, group) + key, key < S.keys, 0.0).to(tl.float32)
        total = tl.sum(summable(in_base2(decay), S), 0)
        mix = tl.sum(keys.to(tl.float32) * query[None, :], 1) * step * faded(total - since)
        mix += tl.where(fresh, skip, 0.0)
    else:
        queries = tl.trans(load_rows(at_token(q, token, group), fresh, key, S.keys))
        mix = dot(keys, queries, tl.zeros([S.ring, S.ring], tl.float32), "ieee")
        mix *= step[:, None] * faded(tl.where(at[:, None] <= at, since - since[:, None], 0.0))
        mix = tl.where(at[:, None] <= at, mix, 0.0)

    keep, forks = end - drafts, (past == 0) | (slot != source)
    folds = admitted & (forks | (end - position + S.short > S.ring) | S.bare)
    scale = tl.where(admitted, S.scale, float("nan"))
    if not S.bare:
        held = when(admitted, tl.where(forks, live, fresh) & (at >= tl.where(folds, keep, 0)))
        new_keys, new_values, new_decays, new_steps = ring_cells(parts, slot, head, at, S)
        if first == 0:
            tl.store(new_decays, decay, held)
            tl.store(new_steps, step, held)
            if head % S.group == 0:
                tl.store(new_keys[:, None] + key, keys, held[:, None] & (key < S.keys))
    kept = live & (at < keep)
    decay, step = tl.where(kept, in_base2(decay), 0.0), tl.where(kept, step, 0.0)

    for low in steps(0, S.value_block, block):
        some = value + low
        if block < S.value_block:
            state = load_state(parts.state, source, head, some, past, S)
            values = load_rows(values_at, live, some, S.values)
        if S.single:
            y = tl.sum(values.to(tl.float32) * mix[:, None], 0)
            y += tl.sum(state * query[None, :], 1) * faded(total)
            token_at, column, written = start, some, some < S.values
        else:  # y is [values, window]
            y = product(state, queries, tl.zeros([block, S.ring], tl.float32), S)
            y = product(tl.trans(values), mix, y * faded(since)[None, :], S)
            if S.selective:
                y += skip * tl.trans(values).to(tl.float32)
            token_at, column = token[None, :], some[:, None]
            written = fresh[None, :] & (column < S.values)
        y *= scale
        if S.gated:
            gate = tl.load(at_token(z, token_at, head) + column, written, 0.0)
            y *= silu(gate.to(tl.float32), S.nvidia)
        target = at_token(out, token_at, head) + column
        tl.store(target, narrow(y, out.base.dtype.element_ty), written)
        if not S.bare:
            tl.store(new_values[:, None] + some, values, held[:, None] & (some < S.values))
        if folds:
            kept_keys = load_rows(keys_at, kept, key, S.keys)
            folded = fold(state, kept_keys, tl.where(kept[:, None], values, 0.0), decay, step, S)
            store_checkpoint(parts, slot, head, first + low, folded, keep, S)
    conclude(parts, entry, slot, head, first, end, drafts, admitted, rows, checks, S)


class TritonScanDecode(TritonScan):
    name = "triton-scan-decode"
    roles = ("short",)

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        short, dtype, types = self.setup.limits.short, self.setup.dtype, self.types(caches)
        self._programs, self._per_row = {}, {}
        for single in {True, short == 1}:
            found = tiles.scan_decode(self.machine, self.spec.scan, dtype, self.ring, single)
            sizes = self.constants(Constants, short=short, single=single, **found._asdict())
            self._per_row[single] = sizes.heads * sizes.slices
            for layout, gated in self.variants(caches):
                own = replace(sizes, **layout._asdict(), gated=gated)
                self._programs[single, layout, gated] = self.compile(scan_decode, own, **types)

    def plan(self, rows: Rows) -> tuple[bool, int, Any, int]:
        single = rows.max_new == 1
        return single, rows.count * self._per_row[single], rows.table, int(rows.linked)

    def run(self, plan: Any, call: ScanCall, cache: Cache, workspace: Tensor) -> None:
        single, programs, table, linked = plan
        (layout, parts), floats = self.bound[id(cache)], self.floats
        numbers = floats(call.dt, 2), floats(call.dt_bias), floats(call.A), floats(call.D)
        program = self._programs[single, layout, call.z is not None]
        checks = checks_of(call.fault, cache, linked)
        program(programs, *self.activations(call), *numbers, parts, table, checks)
