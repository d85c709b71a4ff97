"""vLLM's CPU worker, with hal's runner."""

from unittest.mock import patch

from vllm.v1.worker import cpu_worker  # first: it replaces torch's streams and events

# isort: split
from hal.engines.vllm.runner import HalRunner, HalWorker


class CpuRunner(HalRunner, cpu_worker.CPUModelRunner):
    pass


class CpuWorker(HalWorker, cpu_worker.CPUWorker):
    def init_device(self) -> None:
        with patch.object(cpu_worker, "CPUModelRunner", CpuRunner):  # it has no hook for this
            super().init_device()
