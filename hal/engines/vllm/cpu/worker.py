"""vLLM's CPU worker, with hal's runner."""

from typing import Any
from unittest.mock import patch

from vllm.v1.worker import cpu_worker  # first: it replaces torch's streams and events

# isort: split
from hal.engines.vllm.runner import HalRunner, HalWorker


class CpuRunner(HalRunner, cpu_worker.CPUModelRunner):
    """A row that is still in its prompt must not use up its seed. vLLM winds such a generator back
    in a way that only CUDA's allows."""

    def _sample(self, *arguments: Any) -> Any:
        seeded, unfinished = self.input_batch.generators, self.discard_request_mask.np
        states = [(each, each.get_state()) for row, each in seeded.items() if unfinished[row]]
        sampled = super()._sample(*arguments)
        for generator, state in states:
            generator.set_state(state)
        return sampled

    def _bookkeeping_sync(self, *arguments: Any) -> Any:
        with patch.object(self.input_batch, "generators", {}):
            return super()._bookkeeping_sync(*arguments)


class CpuWorker(HalWorker, cpu_worker.CPUWorker):
    def init_device(self) -> None:
        with patch.object(cpu_worker, "CPUModelRunner", CpuRunner):  # it has no hook for this
            super().init_device()
