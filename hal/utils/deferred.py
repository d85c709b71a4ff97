"""Checks of values that are on the device. They run once a copy has reached the host."""

import threading
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from hal.errors import HalError


def download(tensor: Tensor) -> Tensor:
    """Start a copy, which only a check that is deferred after this may read."""
    return tensor.detach().to("cpu", non_blocking=True)


class Deferred:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._checks: deque[tuple[torch.Event, Callable[[], object]]] = deque()
        self._running = threading.Lock()

    def add(self, check: Callable[[], object]) -> None:
        arrived = torch.accelerator.current_stream(self._device).record_event()
        self._checks.append((arrived, check))

    def run(self, wait: bool = False) -> None:
        """Those whose values have arrived, or with `wait` all."""
        if not self._checks:
            return
        with self._running:
            while self._checks and (wait or self._checks[0][0].query()):
                arrived, check = self._checks.popleft()
                if wait:
                    arrived.synchronize()
                try:
                    check()
                except HalError as error:
                    raise HalError(f"an earlier step's results are wrong: {error}") from None

    def clear(self) -> None:
        with self._running:
            self._checks.clear()
