"""The int32 buffer that takes a step's metadata to the device."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from hal.utils.fields import Array

TABLE_ALIGN = 4  # ints
KEPT_VIEWS = 64


class Tables:
    """Tables grow down from a pivot and lists grow up, so that one copy uploads both.

    A table's address then depends only on the sizes of the tables before it, which a bucket
    fixes. Lists, such as those of pages, whose sizes it does not fix, are found through offsets
    in the tables. Copies of the batch's device tensors come last, from `first_copy`. A *place* is
    an offset in this buffer.
    """

    def __init__(
        self, device: torch.device, lane: int, *, tables: int, lists: int, copies: int = 0
    ) -> None:
        """The three sizes are in ints."""
        self.lane = lane
        self._pivot = tables + -tables % TABLE_ALIGN
        self.first_copy = self._pivot + lists
        with torch.inference_mode(False):
            self.device = torch.empty(self.first_copy + copies, dtype=torch.int32, device=device)
        self._on_host = self.device.is_cpu
        self.host: Array = (
            self.device.numpy() if self._on_host else np.empty(self.first_copy, np.int32)
        )
        # Slicing a tensor takes microseconds, and successive steps mostly ask for the same slices.
        self.view = lru_cache(KEPT_VIEWS)(partial(self.device.narrow, 0))  # of (place, size)
        self.clear()

    def clear(self, copies: Sequence[tuple[int, Tensor]] = ()) -> None:
        """Begin a step. `copies` are its device tensors, each with the place to copy it to."""
        self._low = self._high = self._pivot
        self._copies = copies
        self._additions: list[Array] = []  # [2, n]: the places to add to, and those to add
        self._later: list[Callable[[], object]] = []

    def reserve(self, size: int) -> int:
        """The place of a new table of `size` ints."""
        self._low -= size + -size % TABLE_ALIGN
        assert self._low >= 0, "a kernel planned more metadata than it declared"
        return self._low

    def add_list(self, values: Array) -> int:
        at, self._high = self._high, self._high + values.size
        self.host[at : self._high].reshape(values.shape)[...] = values
        return at

    def add_on_device(self, at: int, places: Array) -> None:
        """After the upload, add the value at `places[i]` to that at `at + i`. 0 adds nothing."""
        (which,) = places.nonzero()
        if len(which):
            self._additions.append(np.array([at + which, places[which]]))

    def then(self, function: Callable[[], object]) -> None:
        """Call it when the step's tables are complete on the device, in the stream's order."""
        self._later.append(function)

    def upload(self) -> None:
        pairs = np.concatenate(self._additions, 1) if self._additions else None
        at = 0 if pairs is None else self.add_list(pairs)
        if not self._on_host:
            self._send()
        if self._copies:
            self._make_copies()
        if pairs is not None:
            targets, places = self.view(at, pairs.size).clone().chunk(2)
            self.device.index_add_(0, targets, self.device.index_select(0, places))
        self._copies = ()
        for function in self._later:
            function()

    def _send(self) -> None:
        """Through pinned memory that torch reuses only after the copy, so no later plan waits."""
        size = self._high - self._low
        pinned = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=True)
        pinned.numpy()[:] = self.host[self._low : self._high]
        self.view(self._low, size).copy_(pinned, non_blocking=True)

    def _make_copies(self) -> None:
        """Their places follow each other, so one launch copies a whole run of columns."""
        for axes, run in groupby(self._copies, lambda entry: entry[1].dim()):
            places, tensors = zip(*run)
            if axes == 1:
                size = places[-1] + tensors[-1].numel() - places[0]
                torch.cat(tensors, out=self.view(places[0], size))
            else:
                for place, table in zip(places, tensors):
                    self.view(place, table.numel()).view(table.shape).copy_(table)
