"""What the kernels of checkpoints and rings share: rows side by side, a chunk of tokens at a time.

Every step folds all that cannot be withdrawn, since a gathered state is a copy anyway. But a 16-bit
checkpoint would round away what single tokens add, so decode stores one only when the ring is full.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Array, Cache, Kernel, Rows, to_device

GROUP_BYTES = 1 << 27  # of the states of rows that run side by side

S = TypeVar("S", bound=hal.Spec)


class Chunk(NamedTuple):
    tokens: Tensor  # [the rows that reach this chunk, n], padded with each row's last token
    positions: Tensor
    real: Tensor
    written: Tensor  # the entries of tokens.flatten() that are not padding


class Group(NamedTuple):
    """Rows that run side by side, longest first."""

    sources: Tensor
    slots: Tensor
    past: Tensor
    keep: Tensor  # the length that cannot be withdrawn, and the next checkpoint's position
    chunks: list[Chunk]
    held: Tensor | None  # [4, n]: row, slot, position and token of each token that the ring gains
    end: Tensor

    def window(self, cache: Cache) -> tuple[Tensor, Tensor]:
        """The positions [rows, cells] before `past`, and which of them the source's ring holds."""
        cells = cache["ring_keys"].shape[2]
        positions = self.past[:, None] + torch.arange(-cells, 0, device=self.past.device)
        first = torch.where(self.past > 0, cache["position"][self.sources][:, 0, 0], 0)
        return positions, positions >= first[:, None]


class TorchRing(Kernel[S]):
    roles = ("long", "short")
    chunk = 64  # tokens; a short row must fit in one

    @property
    def _defers(self) -> bool:
        return self.setup.role == "short" and self.setup.parts["state"].dtype != torch.float32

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
        for first in range(0, longest, self.chunk):
            some, index = new > first, np.arange(first, min(first + self.chunk, longest))
            real = index < new[some, None]
            tokens = start[some, None] + np.minimum(index, new[some, None] - 1)
            arrays = tokens, past[some, None] + index, real, np.flatnonzero(real)
            chunks.append(Chunk(*(to_device(x, self.device) for x in arrays)))
        gained = np.maximum(drafts, new) if self._defers else drafts
        row, offset = np.nonzero(np.arange(gained.max()) < gained[:, None])
        position = (past + new - gained)[row] + offset
        held = np.stack([row, slots[row], position, start[row] + position - past[row]])
        upload = partial(to_device, device=self.device)
        return Group(
            sources=upload(rows.sources[which]),
            slots=upload(slots),
            past=upload(past),
            keep=upload(keep),
            chunks=chunks,
            held=upload(held) if len(row) else None,
            end=upload(past + new),
        )

    def store(self, group: Group, cache: Cache, checkpoints: Tensor) -> None:
        checkpoints, positions = checkpoints.to(cache["state"].dtype), group.keep.int()
        if self._defers and "position" in cache:
            old, cells = cache["position"][group.sources][:, 0, 0], cache["ring_keys"].shape[2]
            waits = (group.past > 0) & (group.slots == group.sources)
            waits &= group.end - old + self.setup.limits.short <= cells
            unchanged = cache["state"][group.sources]
            checkpoints = torch.where(waits.view(-1, 1, 1, 1), unchanged, checkpoints)
            positions = torch.where(waits, old, positions)
        cache["state"][group.slots] = checkpoints
        if "position" in cache:
            cache["position"][group.slots] = positions[:, None, None]

    def hold(
        self, group: Group, held: Tensor, cache: Cache, new: Mapping[str, tuple[int, Tensor]]
    ) -> None:
        """Put tokens in the ring: older ones from the source's, and others from `new`, which gives
        for each part the axes between its slot and its cell, and an entry per token."""
        row, slot, position, _ = held
        older = (position < group.past[row])[:, None, None]
        source, cell = group.sources[row], position % cache["ring_keys"].shape[2]
        for name, (axes, values) in new.items():
            at = *[slice(None)] * axes, cell
            cache[name][slot, *at] = torch.where(older, cache[name][source, *at], values)
