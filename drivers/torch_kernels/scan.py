"""S ← exp(decay)·S + step·k⊗v, y = q·S, a chunk of tokens at a time, for rows side by side.

Every step folds all that cannot be withdrawn, so the ring only ever gains drafts. That needs no
decision from the device, and a gathered state is a copy anyway.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from hal.plugins import Array, Cache, Kernel, Rows, ScanCall, ScanSpec, to_device

from .precision import without_autocast

CHUNK = 64
GROUP_BYTES = 1 << 27  # of the states of rows that run side by side


class Inputs(NamedTuple):
    """A run of tokens, in float32. Heads are [groups, heads in a group]."""

    k: Tensor  # [rows, G, 1, n, K]
    v: Tensor  # [rows, G, h, n, V]
    decay: Tensor  # [rows, G, h, n]
    step: Tensor

    def only(self, kept: Tensor) -> "Inputs":
        """With the tokens outside `kept` [rows, n] made to change nothing, whatever they held."""
        kept = kept[:, None, None]
        k, v = (torch.where(kept[..., None], x, 0) for x in (self.k, self.v))
        return Inputs(k, v, torch.where(kept, self.decay, 0), torch.where(kept, self.step, 0))

    def folded(self, state: Tensor) -> Tensor:
        """The state [rows, G, h, V, K] after these tokens."""
        since = self.decay.flip(-1).cumsum(-1).flip(-1)
        weights = self.step * pad(since[..., 1:], (0, 1)).exp()
        added: Tensor = (self.v * weights[..., None]).mT.flatten(2, 3) @ self.k[:, :, 0]
        return torch.unflatten(added, 2, state.shape[2:4]).addcmul_(
            state, since[..., :1, None].exp()
        )

    def outputs(self, state: Tensor, q: Tensor) -> Tensor:
        """y [rows, G, h, n, V] for the queries q [rows, G, 1, n, K]."""
        n = q.shape[-2]
        # Summed per pair, not as a difference of running sums, which would lose small decays.
        between = self.decay[..., None].expand(*self.decay.shape, n).tril(-1).cumsum(-2)
        mixed = ((q @ self.k.mT) * between.exp() * self.step[..., None, :]).tril()
        carried: Tensor = (state.flatten(2, 3) @ q[:, :, 0].mT).unflatten(2, state.shape[2:4]).mT
        return mixed @ self.v + carried * self.decay.cumsum(-1).exp()[..., None]


class Group(NamedTuple):
    """Rows that run side by side, longest first."""

    sources: Tensor
    slots: Tensor
    past: Tensor
    keep: Tensor  # the length that cannot be withdrawn, and the next checkpoint's position
    chunks: list["Chunk"]
    drafts: Tensor | None  # [4, n]: row, slot, position and token of each draft


class Chunk(NamedTuple):
    tokens: Tensor  # [the rows that reach this chunk, n], padded with each row's last token
    positions: Tensor
    real: Tensor
    written: Tensor  # the entries of tokens.flatten() that are not padding


class TorchScan(Kernel[ScanSpec]):
    name = "torch-scan"
    specs = (ScanSpec,)
    roles = ("long", "short")

    def plan(self, rows: Rows) -> list[Group]:
        order = np.argsort(-rows.new, kind="stable")
        size = max(1, GROUP_BYTES // (4 * math.prod(self.setup.parts["state"].shape)))
        return [self._group(rows, order[at : at + size]) for at in range(0, len(order), size)]

    def _group(self, rows: Rows, which: Array) -> Group:
        start, new, past, drafts = (
            x[which] for x in (rows.start, rows.new, rows.past, rows.drafts)
        )
        slots, keep = rows.slots[which], past + new - drafts
        chunks = []
        longest = int(new[0])
        for first in range(0, longest, CHUNK):
            some, index = new > first, np.arange(first, min(first + CHUNK, longest))
            real = index < new[some, None]
            tokens = start[some, None] + np.minimum(index, new[some, None] - 1)
            arrays = tokens, past[some, None] + index, real, np.flatnonzero(real)
            chunks.append(Chunk(*(to_device(x, self.device) for x in arrays)))
        row, offset = np.nonzero(np.arange(drafts.max()) < drafts[:, None])
        position = keep[row] + offset
        held = np.stack([row, slots[row], position, start[row] + position - past[row]])
        sources, own, begun, kept = (
            to_device(x, self.device) for x in (rows.sources[which], slots, past, keep)
        )
        return Group(
            sources, own, begun, kept, chunks, to_device(held, self.device) if len(row) else None
        )

    @without_autocast
    def run(self, plan: list[Group], call: ScanCall, cache: Cache, workspace: Tensor) -> None:
        shape = self.spec.scan
        stored = cache["state"]

        def turned(states: Tensor) -> Tensor:
            """Never the cache itself: an NPU may copy all of a strided tensor to index it."""
            return states.mT if shape.key_major else states

        for group in plan:
            state = turned(stored[group.sources]).float().unflatten(1, (shape.groups, -1))
            state.masked_fill_(group.past.view(-1, 1, 1, 1, 1) == 0, 0)
            checkpoint = state
            if "position" in cache:
                ring, positions = self._ring(group, cache)
                state = ring.folded(checkpoint)
                if group.drafts is None:
                    checkpoint = state
                else:
                    checkpoint = ring.only(positions < group.keep[:, None]).folded(checkpoint)
            for chunk in group.chunks:
                some = len(chunk.tokens)
                inputs = self._inputs(call, chunk.tokens).only(chunk.real)
                self._emit(call, chunk, inputs, state[:some])
                if group.drafts is not None:  # short rows, so this is the only chunk
                    inputs = inputs.only(chunk.positions < group.keep[:some, None])
                checkpoint[:some] = inputs.folded(checkpoint[:some])
            stored[group.slots] = turned(checkpoint.flatten(1, 2)).to(stored.dtype)
            if "position" in cache:
                cache["position"][group.slots] = group.keep.int()[:, None, None]
            if group.drafts is not None:
                self._hold(group, group.drafts, call, cache)

    def _ring(self, group: Group, cache: Cache) -> tuple[Inputs, Tensor]:
        """What lies between each source's checkpoint and `past`, and its positions."""
        cells = cache["ring_gates"].shape[-1]
        positions = group.past[:, None] + torch.arange(-cells, 0, device=self.device)
        slot, cell = group.sources[:, None], positions % cells
        k, v = (self._by_head(cache[name][slot, :, cell]) for name in ("ring_keys", "ring_values"))
        gates = self._by_head(cache["ring_gates"][slot, :, :, cell])
        first = torch.where(group.past > 0, cache["position"][group.sources][:, 0, 0], 0)
        return Inputs(k, v, *gates.unbind(-1)).only(positions >= first[:, None]), positions

    def _gates(self, call: ScanCall, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The log-decay and the step, [*tokens.shape, H]."""
        if call.dt is None:
            decay = -call.A.float().expand(*tokens.shape, -1)
            return decay, torch.ones_like(decay)
        dt = call.dt[tokens].float()
        step = softplus(dt if call.dt_bias is None else dt + call.dt_bias)
        step = step.clamp(*(self.spec.scan.dt_limit or ()))
        return step * call.A, step

    def _by_head(self, x: Tensor) -> Tensor:
        """[rows, n, heads or groups, ...] as [rows, G, h or 1, n, ...]"""
        return torch.unflatten(x.float().transpose(1, 2), 1, (self.spec.scan.groups, -1))

    def _inputs(self, call: ScanCall, tokens: Tensor) -> Inputs:
        parts = call.k[tokens], call.v[tokens], *self._gates(call, tokens)
        return Inputs(*map(self._by_head, parts))

    def _emit(self, call: ScanCall, chunk: Chunk, inputs: Inputs, state: Tensor) -> None:
        y = inputs.outputs(state, self._by_head(call.q[chunk.tokens]))
        y = y.flatten(1, 2).transpose(1, 2).flatten(0, 1)[chunk.written] * self.spec.scan.scale
        tokens = chunk.tokens.flatten()[chunk.written]
        if call.D is not None:
            y += call.D.float()[:, None] * call.v[tokens]
        if call.z is not None:
            y *= silu(call.z[tokens].float())
        call.out[tokens] = y.to(call.out.dtype)

    def _hold(self, group: Group, drafts: Tensor, call: ScanCall, cache: Cache) -> None:
        """Put the drafts in the ring: new ones from the call, older ones from the source's ring."""
        row, slot, position, token = drafts
        older = (position < group.past[row])[:, None, None]
        token, cell = token.clamp(min=0), position % cache["ring_gates"].shape[-1]
        source, every = group.sources[row], slice(None)
        for ring, at, values in (
            (cache["ring_keys"], (every, cell), call.k[token]),
            (cache["ring_values"], (every, cell), call.v[token]),
            (cache["ring_gates"], (every, every, cell), torch.stack(self._gates(call, token), -1)),
        ):
            ring[slot, *at] = torch.where(older, ring[source, *at], values)
