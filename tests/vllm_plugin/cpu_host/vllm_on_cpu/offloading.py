"""The copies of vLLM's offloading, for which it has engines only on accelerators."""

import ctypes

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


class Stream(CopyStream):
    """It copies at once, so there is nothing to wait for."""

    def _nothing(self, *others):
        pass

    wait_for_compute = make_compute_wait = wait_for = abort = synchronize = _nothing
    elapsed_seconds = _nothing

    def submit(self, batch, num_ops):
        for at in range(num_ops):
            ctypes.memmove(int(batch.dst_ptrs[at]), int(batch.src_ptrs[at]), int(batch.sizes[at]))

    def done(self):
        return True


class Engine(CopyEngine):
    def __init__(self, device_to_cpu):
        self.device_to_cpu = device_to_cpu

    def new_stream(self):
        return Stream()

    def new_batch(self, num_ops):
        return CopyBatch(*np.zeros((2, num_ops), np.uint64), np.zeros(num_ops, np.int64))


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu, **for_accelerators):
        return Engine(device_to_cpu)
