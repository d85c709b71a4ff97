"""A lane: the buffers of one step at a time, and the order of the streams that use them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hal.errors import HalError
from hal.plugins.driver import Driver
from hal.plugins.tables import KEPT_VIEWS, Tables
from hal.runtime.handles import new_handle


class Lane:
    def __init__(self, driver: Driver, tables: Tables, workspace: Tensor) -> None:
        self.number, self.tables, self.workspace = tables.lane, tables, workspace
        self.handle = new_handle(self)
        # The dispatcher of its step. This keeps the step's tensors until its kernels are ordered.
        self.step: Any = None
        self.in_use = threading.RLock()
        self.stream: torch.Stream | None = None  # the last to use the lane
        self._driver = driver
        self._second = torch.Stream(driver.device) if driver.device.type == "cuda" else None
        self.workspace_from = lru_cache(KEPT_VIEWS)(lambda offset: workspace[offset:])

    def __enter__(self) -> None:
        """For the length of a plan or a call."""
        if not self.in_use.acquire(blocking=False):
            raise self.busy()

    def busy(self) -> HalError:
        return HalError(
            f"another thread is using lane {self.number}: give each thread a lane of its own"
        )

    def __exit__(self, *error: object) -> None:
        self.in_use.release()

    def retire_step(self) -> None:
        if self.step is not None:
            self.step.retire()

    def upload(self) -> None:
        if (stream := self._driver.stream()) is not None:
            self.enter(stream)
        self.tables.upload()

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
