"""What the kernels of checkpoints and rings share: rows side by side, a chunk of tokens at a time.

Every step folds all that cannot be withdrawn, so the ring only ever gains drafts. That needs no
decision from the device, and a gathered state is a copy anyway.
"""

import math
from collections.abc import Mapping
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
    drafts: Tensor | None  # [4, n]: row, slot, position and token of each draft

    def window(self, cache: Cache) -> tuple[Tensor, Tensor]:
        """The positions [rows, cells] before `past`, and which of them the source's ring holds."""
        cells = cache["ring_keys"].shape[2]
        positions = self.past[:, None] + torch.arange(-cells, 0, device=self.past.device)
        first = torch.where(self.past > 0, cache["position"][self.sources][:, 0, 0], 0)
        return positions, positions >= first[:, None]

    def store(self, cache: Cache, checkpoints: Tensor) -> None:
        cache["state"][self.slots] = checkpoints.to(cache["state"].dtype)
        if "position" in cache:
            cache["position"][self.slots] = self.keep.int()[:, None, None]


class TorchRing(Kernel[S]):
    roles = ("long", "short")
    chunk = 64  # tokens; a short row must fit in one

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
        row, offset = np.nonzero(np.arange(drafts.max()) < drafts[:, None])
        position = keep[row] + offset
        held = np.stack([row, slots[row], position, start[row] + position - past[row]])
        sources, own, begun, kept = (
            to_device(x, self.device) for x in (rows.sources[which], slots, past, keep)
        )
        return Group(
            sources, own, begun, kept, chunks, to_device(held, self.device) if len(row) else None
        )

    def hold(
        self, group: Group, drafts: Tensor, cache: Cache, new: Mapping[str, tuple[int, Tensor]]
    ) -> None:
        """Put the drafts in the ring: older ones from the source's, and others from `new`, which
        gives for each part the axes between its slot and its cell, and an entry per draft."""
        row, slot, position, _ = drafts
        older = (position < group.past[row])[:, None, None]
        source, cell = group.sources[row], position % cache["ring_keys"].shape[2]
        for name, (axes, values) in new.items():
            at = *[slice(None)] * axes, cell
            cache[name][slot, *at] = torch.where(older, cache[name][source, *at], values)
