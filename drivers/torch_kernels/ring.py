"""What the kernels of checkpoints and rings share: rows side by side, a chunk of tokens at a time.

Every step folds all that cannot be withdrawn, since a gathered state is a copy anyway. But a 16-bit
checkpoint would round away what single tokens add, so decode stores one only when the ring is full.
"""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Rows

from .rows import Group, Groups, StateKernel

GROUP_BYTES = 1 << 27  # of the states of rows that run side by side

S = TypeVar("S", bound=hal.Spec)


def ring_window(group: Group, cache: Cache) -> tuple[Tensor, Tensor]:
    """The positions [rows, cells] before `past`, and which of them the source's ring holds."""
    cells = cache["ring_keys"].shape[2]
    positions = group.past[:, None] + torch.arange(-cells, 0, device=group.past.device)
    first = torch.where(group.past > 0, cache["position"][group.sources][:, 0, 0], 0)
    return positions, positions >= first[:, None]


class TorchRing(StateKernel[S]):
    chunk = 64  # tokens; a short row must fit in one

    @property
    def _defers(self) -> bool:
        return self.setup.role == "short" and self.setup.parts["state"].dtype != torch.float32

    def plan(self, rows: Rows) -> Groups:
        size = max(1, GROUP_BYTES // (4 * math.prod(self.setup.parts["state"].shape)))
        return Groups(rows, size, self.chunk, fixed=self.capturable)

    def uses_ring(self, plan: Groups, cache: Cache) -> bool:
        """Whether the step may leave tokens outside the checkpoint. Its rows are then short."""
        drafts = plan.may_draft and self.setup.limits.drafts > 0
        return "position" in cache and (drafts or self._defers)

    def store(self, group: Group, cache: Cache, checkpoints: Tensor) -> None:
        checkpoints, positions = checkpoints.to(cache["state"].dtype), group.keep.int()
        if self._defers and "position" in cache:
            old, cells = cache["position"][group.sources][:, 0, 0], cache["ring_keys"].shape[2]
            waits = (group.past > 0) & (group.slots == group.sources)
            waits &= group.end - old + self.setup.limits.short <= cells
            unchanged = cache["state"][group.sources]
            checkpoints = torch.where(waits.view(-1, 1, 1, 1), unchanged, checkpoints)
            positions = torch.where(waits, old, positions)
        group.store(cache["state"], checkpoints)
        if "position" in cache:
            group.store(cache["position"], positions[:, None, None])

    def store_ring(self, group: Group, cache: Cache, new: Mapping[str, tuple[int, Tensor]]) -> None:
        """Copy the sources' rings, with the new tokens. `new` gives for each part the axis of its
        cells, and an entry for each token: [rows, n, ...]."""
        for name, (axis, entries) in new.items():
            ring = cache[name][group.sources].movedim(axis, 1)
            group.store(cache[name], group.ring_after(ring, entries).movedim(1, axis))
