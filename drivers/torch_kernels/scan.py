"""S ← exp(decay)·S + step·k⊗v, y = q·S, a chunk of tokens at a time, for rows side by side."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from hal.plugins import Cache, ScanCall, ScanSpec

from .precision import without_autocast
from .ring import TorchRing, ring_window
from .rows import Chunk, Group, Groups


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


class TorchScan(TorchRing[ScanSpec]):
    name = "torch-scan"
    specs = (ScanSpec,)

    @without_autocast
    def run(self, plan: Groups, call: ScanCall, cache: Cache, workspace: Tensor) -> None:
        shape = self.spec.scan
        stored, uses_ring = cache["state"], self.uses_ring(plan, cache)

        def turned(states: Tensor) -> Tensor:
            """Never the cache itself: an NPU may copy all of a strided tensor to index it."""
            return states.mT if shape.key_major else states

        for group in plan.of(call):
            state = turned(stored[group.sources]).float().unflatten(1, (shape.groups, -1))
            state.masked_fill_(group.past.view(-1, 1, 1, 1, 1) == 0, 0)
            checkpoint = state
            if "position" in cache:
                ring, positions = self._ring(group, cache)
                state = ring.folded(checkpoint)
                if not uses_ring:
                    checkpoint = state
                else:
                    checkpoint = ring.only(positions < group.keep[:, None]).folded(checkpoint)
            for chunk in group.chunks:
                some = len(chunk.tokens)
                inputs = self._inputs(call, chunk.tokens).only(chunk.real)
                self._emit(call, chunk, inputs, state[:some])
                if uses_ring:  # short rows, so this is the only chunk
                    inputs = inputs.only(chunk.positions < group.keep[:some, None])
                checkpoint[:some] = inputs.folded(checkpoint[:some])
            self.store(group, cache, turned(checkpoint.flatten(1, 2)))
            if uses_ring:
                self._store_ring(group, call, cache)

    def _ring(self, group: Group, cache: Cache) -> tuple[Inputs, Tensor]:
        """What lies between each source's checkpoint and `past`, and its positions."""
        positions, held = ring_window(group, cache)
        slot, cell = group.sources[:, None], positions % positions.shape[1]
        k, v = (self._by_head(cache[name][slot, :, cell]) for name in ("ring_keys", "ring_values"))
        gates = self._by_head(cache["ring_gates"][slot, :, :, cell])
        return Inputs(k, v, *gates.unbind(-1)).only(held), positions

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
        y = y.flatten(1, 2).transpose(1, 2) * self.spec.scan.scale
        if call.D is not None:
            y += call.D.float()[:, None] * call.v[chunk.tokens]
        if call.z is not None:
            y *= silu(call.z[chunk.tokens].float())
        chunk.store(call.out, y)

    def _store_ring(self, group: Group, call: ScanCall, cache: Cache) -> None:
        tokens = group.chunks[0].tokens
        new = {"ring_keys": (2, call.k[tokens]), "ring_values": (2, call.v[tokens])}
        gates = torch.stack(self._gates(call, tokens), -1)
        self.store_ring(group, cache, new | {"ring_gates": (3, gates)})
