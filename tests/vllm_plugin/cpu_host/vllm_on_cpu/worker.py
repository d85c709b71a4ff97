from vllm.v1.worker import cpu_worker  # first: it replaces torch's streams and events

# isort: split
from hal.engines.vllm.worker import HalWorker
from vllm_on_cpu import interpreter, operators

interpreter.install()
operators.install()


class CpuWorker(HalWorker, cpu_worker.CPUWorker):
    pass
