"""A lane's fixed buffers: the metadata of one step, and a workspace."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hal.fields import Array

if TYPE_CHECKING:
    from hal.plugins.driver import Driver

TABLE_ALIGN = 4  # ints


class Lane:
    """Tables grow down from a pivot and page lists grow up, so that one copy uploads both.

    A table's address then depends only on the sizes of the tables before it, which a bucket
    fixes. Page lists, whose sizes it does not fix, are found through offsets in the tables.
    """

    def __init__(self, driver: "Driver", tables: int, pages: int, workspace: Tensor) -> None:
        self.workspace = workspace
        self.serial = 0  # of the step that owns the lane
        self.step: object = None  # keeps its plans' tensors until their kernels are ordered
        self._driver = driver
        self._pivot = self._low = self._high = tables + -tables % TABLE_ALIGN
        self._uploaded: torch.Event | None = None
        self._stream: torch.Stream | None = None  # the last to use the lane
        accelerated = driver.device.type != "cpu"
        with torch.inference_mode(False):
            size, device = self._pivot + pages, driver.device
            self._staged = torch.empty(
                size, dtype=torch.int32, device="cpu", pin_memory=accelerated
            )
            self.device = (
                torch.empty_like(self._staged, device=device) if accelerated else self._staged
            )
        self.host: Array = self._staged.numpy()

    def begin(self) -> None:
        """Retire the lane's step."""
        if self._uploaded is not None:
            self._uploaded.synchronize()
        self.serial += 1
        self._low = self._high = self._pivot

    def reserve(self, size: int) -> int:
        """The offset of a new table of `size` ints."""
        self._low -= size + -size % TABLE_ALIGN
        assert self._low >= 0, "a kernel planned more metadata than it declared"
        return self._low

    def add_pages(self, pages: Array) -> int:
        at, self._high = self._high, self._high + len(pages)
        self.host[at : self._high] = pages
        return at

    def upload(self) -> None:
        stream = self._driver.stream()
        if stream is None:
            return
        self.enter(stream)
        used = slice(self._low, self._high)
        self.device[used].copy_(self._staged[used], non_blocking=True)
        self._uploaded = stream.record_event(self._uploaded)

    def enter(self, stream: torch.Stream) -> None:
        """Order work on `stream` after all that has used the lane's buffers."""
        moved = self._stream is None or stream != self._stream  # a stream is never != None
        if moved and not self._driver.capturing():
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream
