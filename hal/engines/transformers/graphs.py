"""Steps of decode and verify rows, replayed from graphs that are captured at first need."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

import hal
from hal.engines.transformers.mixers import Model

_log = logging.getLogger(__name__)

DEVICE_TYPES = ("cuda",)
_FEWEST_TOKENS = 16  # Up to here a projection costs only the reading of its weights.


class Graphs:
    def __init__(self, model: Model, runtime: hal.Runtime) -> None:
        self._model, self._runtime, limits = model, runtime, runtime.limits
        self._most = min(limits.tokens, limits.rows * limits.short)
        device = runtime.driver.device
        self._inputs = torch.zeros(2, self._most, dtype=torch.long, device=device)
        self._keep = torch.arange(self._most, device=device)
        self._replays: dict[hal.Bucket, Callable[[hal.Batch], Tensor]] = {}
        self._usable = True

    def logits(self, batch: hal.Batch, new: list[int], inputs: Tensor) -> Tensor | None:
        """Of every token, until the next call; None if no graph serves this step.

        `inputs` holds the tokens and their positions, [2, T], on the host.
        """
        limits, count = self._runtime.limits, inputs.shape[1]
        if not self._usable or max(new) > limits.short:
            return None
        tokens = min(self._most, max(_FEWEST_TOKENS, 1 << (count - 1).bit_length()))
        bucket = hal.Bucket(min(limits.rows, tokens), tokens, limits.short if max(new) > 1 else 1)
        if bucket not in self._replays:
            if obstacle := self._obstacle(bucket):
                _log.warning("decoding without graphs: %s", obstacle)
                self._usable = False
                return None
            self._replays[bucket] = self._runtime.capture(self._forward(tokens), bucket)
        self._inputs[:, :count] = inputs  # The rest are earlier tokens, which no row reads.
        return self._replays[bucket](batch)[:count]

    def _forward(self, tokens: int) -> Callable[[hal.Step], Tensor]:
        model, (ids, positions), keep = self._model, self._inputs[:, :tokens], self._keep[:tokens]
        return lambda step: model.logits(step, ids, positions, keep)

    def _obstacle(self, bucket: hal.Bucket) -> str | None:
        """Found by a step of padding, since a capture that fails leaves the device unusable."""
        if not self._runtime.can_capture(bucket):
            return "the launches of a kernel depend on the rows; see explain()"
        if self._replays:
            return None
        forward = self._forward(bucket.tokens)
        step = self._runtime.plan(hal.Batch([0], [0]), lane=0, bucket=bucket)
        forward(step)  # Libraries may wait for the device while they set themselves up.
        try:
            with _waits_forbidden(self._runtime.driver.device):
                forward(step)
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            return "the model's own code waits for the device, as some experts' routing does"
        return None


@contextmanager
def _waits_forbidden(device: torch.device) -> Iterator[None]:
    module = torch.get_device_module(device)
    before = module.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        module.set_sync_debug_mode("error")
        try:
            yield
        finally:
            module.set_sync_debug_mode(before)
