"""S ← exp(g)·S; S ← S + k⊗β(v - k·S); y = K^-½·q·S, a chunk of tokens at a time.

Token i adds k_i⊗u_i, with k as given and r_i the inverse of its length. With d_ij the decay after
token j through token i, and d_i the decay from the chunk's start, the u of a chunk solve

    u_i + β_i·r_i²·Σ_{j < i} (d_ij·k_i·k_j)·u_j = β_i·r_i·(v_i - r_i·d_i·k_i·S)

No exponent is ever positive, or a difference of sums. With β near 2 and no decay the state never
forgets an error, and where keys repeat, each token makes the same one. Thousands of float32's then
add up to more than a float16 or float32 model allows, so those compute in float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from hal.plugins import Cache, DeltaCall, Setup

from .precision import without_autocast
from .ring import TorchRing, ring_window
from .rows import Chunk, Groups

LONG_CHUNK = 32  # tokens
LEAST_DECAY = -200.0  # its exponential is 0
WITH_FLOAT64 = "cpu", "cuda"  # types of device


class Writes(NamedTuple):
    """What a run of tokens does to the state."""

    k: Tensor  # [rows, H, n, K]
    u: Tensor  # [rows, H, n, V]
    g: Tensor  # [rows, H, n, 1 or K]

    def only(self, kept: Tensor) -> "Writes":
        """With the tokens outside `kept` [rows, n] made to change nothing, whatever they held."""
        return Writes(*(torch.where(kept[:, None, :, None], x, 0) for x in self))

    def folded(self, state: Tensor) -> Tensor:
        """The state [rows, H, K, V] after these tokens."""
        since = self.g.flip(2).cumsum(2).flip(2)
        keys = self.k * pad(since[:, :, 1:], (0, 0, 0, 1)).exp()
        return (keys.mT @ self.u).addcmul_(state, since[:, :, :1].mT.exp())


class Level(NamedTuple):
    """A chunk in blocks of 2, 4, 8... tokens. Each pair j < i straddles one block's middle."""

    pairs: Tensor  # [i, j]: those that straddle a middle of this level
    between: Tensor  # [i, t]: 1 for the tokens whose decay lies between i and its block's middle


class TorchDelta(TorchRing[hal.GatedDelta]):
    name = "torch-delta"
    specs = (hal.GatedDelta,)

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        self.chunk = LONG_CHUNK if setup.role == "long" else setup.limits.short
        exact = setup.dtype != torch.bfloat16 and self.device.type in WITH_FLOAT64
        self._real = torch.float64 if exact else torch.float32
        self._levels = []
        j = torch.arange(self.chunk)
        i = j[:, None]
        for level in range((self.chunk - 1).bit_length()):
            half, other = i >> level, j >> level
            late = half % 2 == 1
            between = (half == other) & torch.where(late, j <= i, j > i)
            found = late & (other == half - 1), between.to(self._real)
            self._levels.append(Level(*(x.to(self.device) for x in found)))

    @without_autocast
    def run(self, plan: Groups, call: DeltaCall, cache: Cache, workspace: Tensor) -> None:
        uses_ring = self.uses_ring(plan, cache)
        for group in plan.of(call):
            state = cache["state"][group.sources].to(self._real)
            checkpoint = state.masked_fill_(group.past.view(-1, 1, 1, 1) == 0, 0)
            if "position" in cache:
                positions, held = ring_window(group, cache)
                slot, cell = group.sources[:, None], positions % positions.shape[1]
                names = "ring_keys", "ring_values", "ring_decays"
                ring = Writes(*(self._by_head(cache[name][slot, :, cell]) for name in names))
                state = ring.only(held).folded(checkpoint)
                if not uses_ring:
                    checkpoint = state
                else:
                    kept = held & (positions < group.keep[:, None])
                    checkpoint = ring.only(kept).folded(checkpoint)
            for chunk in group.chunks:
                some = len(chunk.tokens)
                writes = self._emit(call, chunk, state[:some])
                kept = chunk.positions < group.keep[:some, None]
                checkpoint[:some] = writes.only(kept).folded(checkpoint[:some])
            self.store(group, cache, checkpoint)
            if uses_ring:
                new = {
                    "ring_keys": (2, call.k[group.chunks[0].tokens]),
                    "ring_values": (2, writes.u.transpose(1, 2).float()),
                    "ring_decays": (2, writes.g.transpose(1, 2).float()),
                }
                self.store_ring(group, cache, new)

    def _by_head(self, x: Tensor) -> Tensor:
        """[rows, n, heads or key heads, ...] as [rows, H, n, width]"""
        x = x.to(self._real).reshape(*x.shape[:3], -1).transpose(1, 2)
        return x[:, :, None].expand(-1, -1, self.spec.heads // x.shape[1], -1, -1).flatten(1, 2)

    def _emit(self, call: DeltaCall, chunk: Chunk, state: Tensor) -> Writes:
        """Write the chunk's outputs. Padding comes last in a row, so no real token sees it."""
        inputs = call.q, call.k, call.v, call.g, call.beta
        q, k, v, g, beta = (self._by_head(x[chunk.tokens]) for x in inputs)
        rq, r = ((x.square().sum(-1, keepdim=True) + self.spec.epsilon).rsqrt() for x in (q, k))
        n = q.shape[2]
        levels = [Level(*(x[:n, :n] for x in each)) for each in self._levels]
        levels = levels[: (n - 1).bit_length()]
        both = torch.stack([k, q], 2)
        overlaps, scores = _decayed_products(both, k, g, levels).unbind(2)
        carried = (both * g.cumsum(2).exp()[:, :, None]).flatten(2, 3) @ state
        overlaps = overlaps * (beta * r * r)
        u, y = beta * r * (v - r * carried[:, :, :n]), carried[:, :, n:]
        if self.setup.role == "long":
            u = _inverse(overlaps, levels) @ u
            y = y + scores @ u
        else:  # token by token, so that not even a NaN in a draft reaches those before it
            for j in range(n - 1):
                later = slice(j + 1, None)
                u[:, :, later] -= overlaps[:, :, later, j, None] * u[:, :, j, None]
                y[:, :, later] += scores[:, :, later, j, None] * u[:, :, j, None]
        y = (y + (q * k).sum(-1, keepdim=True) * u) * (rq * self.spec.key_dim**-0.5)
        chunk.store(call.out, y.transpose(1, 2))
        return Writes(k, u, g)


def _decayed_products(both: Tensor, k: Tensor, g: Tensor, levels: list[Level]) -> Tensor:
    """d_ij·x_i·k_j for j < i and otherwise 0, for the x of `both` [rows, H, 2, n, K]."""
    n = k.shape[2]
    if g.shape[-1] == 1:
        decays = g.expand(*g.shape[:3], n).tril(-1).cumsum(2).exp()
        return (both @ k[:, :, None].mT * decays[:, :, None]).tril(-1)
    g = g.nan_to_num(LEAST_DECAY).clamp(LEAST_DECAY, -LEAST_DECAY)  # or a product would meet 0·inf
    products = both.new_zeros(*both.shape[:4], n)
    for pairs, between in levels:
        decays = (between @ g).exp()[:, :, None]
        products = torch.where(pairs, (both * decays) @ (k[:, :, None] * decays).mT, products)
    return products


def _inverse(lower: Tensor, levels: list[Level]) -> Tensor:
    """Of I + lower, from those of its diagonal blocks. A series of powers would overflow."""
    inverse = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    for pairs, _ in levels:
        inverse = inverse - inverse @ torch.where(pairs, lower, 0) @ inverse
    return inverse
