"""Steps of decode and verify rows, replayed from graphs that are captured at first need."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

import hal
from hal.engines.transformers.hooks import has_hooks, hook_tables
from hal.engines.transformers.model import PackedModel

_log = logging.getLogger(__name__)

DEVICE_TYPES = ("cuda",)
_FEWEST_TOKENS = 16  # Up to here a projection costs only the reading of its weights.


class Graphs:
    def __init__(self, model: PackedModel, runtime: hal.Runtime) -> None:
        self._model, self._runtime, limits = model, runtime, runtime.limits
        self._most = min(limits.tokens, limits.rows * limits.short)
        device = runtime.driver.device
        self._inputs = torch.zeros(2, self._most, dtype=torch.long, device=device)
        self._keep = torch.arange(self._most, device=device)
        self._replays: dict[hal.Bucket, Callable[[hal.Step], Tensor]] = {}
        self._usable = runtime.driver.device.type in DEVICE_TYPES
        self._hooks = hook_tables(model.module)

    def bucket(self, *, tokens: int, max_new: int) -> hal.Bucket | None:
        """That of the graph for such a step, or None if no graph serves it.

        It may capture the graph, which retires lane 0's step.
        """
        limits = self._runtime.limits
        if not self._usable or max_new > limits.short:
            return None
        if has_hooks(self._hooks):  # at every step, since one may be added at any time
            self._give_up("the model has forward hooks, which a graph would not call")
            return None
        padded = min(self._most, max(_FEWEST_TOKENS, 1 << (tokens - 1).bit_length()))
        bucket = hal.Bucket(
            rows=min(limits.rows, padded), tokens=padded, max_new=limits.short if max_new > 1 else 1
        )
        if bucket not in self._replays:
            if obstacle := self._obstacle(bucket):
                self._give_up(obstacle)
                return None
            self._replays[bucket] = self._runtime.capture(self._forward(padded), bucket)
        return bucket

    def replay(self, step: hal.Step, bucket: hal.Bucket, inputs: Tensor) -> Tensor:
        """The logits of every token. `inputs` holds the tokens and their positions, [2, T]."""
        count = inputs.shape[1]
        self._inputs[:, :count] = inputs  # The rest are earlier tokens, which no row reads.
        return self._replays[bucket](step)[:count]

    def _give_up(self, obstacle: str) -> None:
        _log.warning("decoding without graphs: %s", obstacle)
        self._usable = False

    def _forward(self, tokens: int) -> Callable[[hal.Step], Tensor]:
        model, runtime, keep = self._model, self._runtime, self._keep[:tokens]
        ids, positions = self._inputs[:, None, :tokens]
        return lambda step: model.logits(
            step, runtime=runtime, keep=keep, input_ids=ids, position_ids=positions
        )

    def _obstacle(self, bucket: hal.Bucket) -> str | None:
        """Found by a step of padding, since a capture that fails leaves the device unusable."""
        if not self._runtime.can_capture(bucket):
            return "the launches of a kernel depend on the rows; see explain()"
        if self._replays:
            return None
        forward = self._forward(bucket.tokens)
        step = self._runtime.plan(hal.Batch(past=[0], new=[0]), lane=0, bucket=bucket)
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
