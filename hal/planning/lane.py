"""A lane's fixed buffers: the metadata of one step, and a workspace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hal.fields import Array

if TYPE_CHECKING:
    from hal.plugins.driver import Driver

TABLE_ALIGN = 4  # ints
KEPT_SPANS = 64
PLACE_SHIFT = 32  # of a stand-in for a value on the device; see resident.py


class Lane:
    """Tables grow down from a pivot and lists grow up, so that one copy uploads both.

    A table's address then depends only on the sizes of the tables before it, which a bucket
    fixes. Lists, such as those of pages, whose sizes it does not fix, are found through offsets
    in the tables. Copies of the batch's device tensors come last, from `first_held`.
    """

    def __init__(
        self, driver: "Driver", number: int, tables: int, lists: int, held: int, workspace: Tensor
    ) -> None:
        self.number, self.workspace = number, workspace
        self.serial = 0  # of the step that owns the lane
        self.step: object = None  # keeps its plans' tensors until their kernels are ordered
        self._driver = driver
        self._pivot = self._low = self._high = tables + -tables % TABLE_ALIGN
        self.first_held = self._pivot + lists
        self._held: Sequence[tuple[int, Tensor]] = ()
        self._additions: list[Array] = []  # [2, n]: the places to add to, and those to add
        self._later: list[Callable[[], object]] = []
        self._uploaded: torch.Event | None = None
        self._stream: torch.Stream | None = None  # the last to use the lane
        self._second = torch.Stream(driver.device) if driver.device.type == "cuda" else None
        with torch.inference_mode(False):
            size, device = self.first_held + held, driver.device
            self.device = self._staged = torch.empty(size, dtype=torch.int32, device=device)
            if device.type != "cpu":
                self._staged = torch.empty(
                    self.first_held, dtype=torch.int32, device="cpu", pin_memory=True
                )
        self.host: Array = self._staged.numpy()
        # Slicing a tensor takes microseconds, and successive steps mostly ask for the same slices.
        self.span = lru_cache(KEPT_SPANS)(partial(self.device.narrow, 0))  # of (offset, size)
        self._staged_span = lru_cache(KEPT_SPANS)(partial(self._staged.narrow, 0))
        self.workspace_from = lru_cache(KEPT_SPANS)(lambda offset: workspace[offset:])

    def begin(self, held: Sequence[tuple[int, Tensor]] = ()) -> None:
        """Retire the lane's step. `held` are the next one's device tensors, with their places."""
        if self._uploaded is not None:
            self._uploaded.synchronize()
        self.serial += 1
        self._low = self._high = self._pivot
        self._held, self._additions, self._later = held, [], []

    def reserve(self, size: int) -> int:
        """The offset of a new table of `size` ints."""
        self._low -= size + -size % TABLE_ALIGN
        assert self._low >= 0, "a kernel planned more metadata than it declared"
        return self._low

    def write(self, at: int, *columns: Array) -> None:
        """Fill a table with columns of int64 values, some of which may be stand-ins."""
        rows, width = len(columns[0]), len(columns)
        self.host[at : at + rows * width].reshape(rows, width).T[...] = columns
        if self._held:
            places = np.stack(columns, 1).ravel() >> PLACE_SHIFT
            which = np.flatnonzero(places > 0)
            self._additions.append(np.stack([at + which, places[which]]))

    def add_list(self, values: Array) -> int:
        at, self._high = self._high, self._high + values.size
        self.host[at : self._high].reshape(values.shape)[...] = values
        return at

    def then(self, function: Callable[[], object]) -> None:
        """Call it when the step's tables are complete on the device, in the stream's order."""
        self._later.append(function)

    def upload(self) -> None:
        pairs = np.concatenate(self._additions, 1) if self._additions else None
        at = 0 if pairs is None else self.add_list(pairs)
        if (stream := self._driver.stream()) is not None:
            self.enter(stream)
            used = self._low, self._high - self._low
            self.span(*used).copy_(self._staged_span(*used), non_blocking=True)
            self._uploaded = stream.record_event(self._uploaded)
        for place, tensor in self._held:
            self.device[place : place + tensor.numel()].view(tensor.shape).copy_(tensor)
        if pairs is not None and pairs.size:
            targets, places = self.device[at : at + pairs.size].view(2, -1).clone()
            self.device.index_add_(0, targets, self.device.index_select(0, places))
        self._held = ()
        for function in self._later:
            function()

    def enter(self, stream: torch.Stream) -> None:
        """Order work on `stream` after all that has used the lane's buffers."""
        if stream is self._stream:
            return
        moved = self._stream is None or stream != self._stream  # a stream is never != None
        if moved and not self._driver.capturing():
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream

    @contextmanager
    def aside(self, stream: torch.Stream | None, start: torch.Event | None) -> Iterator[None]:
        """Run the work inside after `start`, beside what `stream` has been given since."""
        if stream is None or start is None or self._second is None:
            yield
            return
        self._second.wait_event(start)
        try:
            with self._second:
                yield
        finally:
            stream.wait_stream(self._second)
