"""A lane's fixed buffers: the metadata of one step, and a workspace."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hal.errors import HalError
from hal.utils.fields import Array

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
        self.in_use = threading.RLock()
        self._driver = driver
        self._pivot = self._low = self._high = tables + -tables % TABLE_ALIGN
        self.first_held = self._pivot + lists
        self._held: Sequence[tuple[int, Tensor]] = ()
        self._additions: list[Array] = []  # [2, n]: the places to add to, and those to add
        self._later: list[Callable[[], object]] = []
        self.stream: torch.Stream | None = None  # the last to use the lane
        self._second = torch.Stream(driver.device) if driver.device.type == "cuda" else None
        with torch.inference_mode(False):
            size = self.first_held + held
            self.device = torch.empty(size, dtype=torch.int32, device=driver.device)
        self._on_host = self.device.is_cpu
        self.host: Array = (
            self.device.numpy() if self._on_host else np.empty(self.first_held, np.int32)
        )
        # Slicing a tensor takes microseconds, and successive steps mostly ask for the same slices.
        self.span = lru_cache(KEPT_SPANS)(partial(self.device.narrow, 0))  # of (offset, size)
        self.workspace_from = lru_cache(KEPT_SPANS)(lambda offset: workspace[offset:])

    def __enter__(self) -> None:
        """For the length of a plan or a call."""
        if not self.in_use.acquire(blocking=False):
            raise HalError(
                f"another thread is using lane {self.number}: give each thread a lane of its own"
            )

    def __exit__(self, *error: object) -> None:
        self.in_use.release()

    def begin(self, held: Sequence[tuple[int, Tensor]] = ()) -> None:
        """Retire the lane's step. `held` are the next one's device tensors, with their places."""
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
            places = np.array(columns).T.ravel() >> PLACE_SHIFT
            (which,) = (places > 0).nonzero()
            self._additions.append(np.array([at + which, places[which]]))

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
        if not self._on_host:
            self._send_tables()
        if self._held:
            self._copy_held()
        if pairs is not None and pairs.size:
            targets, places = self.span(at, pairs.size).clone().chunk(2)
            self.device.index_add_(0, targets, self.device.index_select(0, places))
        self._held = ()
        for function in self._later:
            function()

    def _send_tables(self) -> None:
        """Through pinned memory that torch reuses only after the copy, so no later plan waits."""
        size = self._high - self._low
        pinned = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=True)
        pinned.numpy()[:] = self.host[self._low : self._high]
        self.span(self._low, size).copy_(pinned, non_blocking=True)

    def _copy_held(self) -> None:
        """Their places follow each other, so one launch copies a whole run of columns."""
        for axes, run in groupby(self._held, lambda entry: entry[1].dim()):
            places, tensors = zip(*run)
            if axes == 1:
                size = places[-1] + tensors[-1].numel() - places[0]
                torch.cat(tensors, out=self.span(places[0], size))
            else:
                for place, table in zip(places, tensors):
                    self.span(place, table.numel()).view(table.shape).copy_(table)

    def enter(self, stream: torch.Stream) -> None:
        """Order work on `stream` after all that has used the lane's buffers."""
        if stream is self.stream:
            return
        moved = self.stream is None or stream != self.stream  # a stream is never != None
        if moved and not self._driver.capturing():
            if self.stream is not None:
                stream.wait_stream(self.stream)
            self.stream = stream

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
