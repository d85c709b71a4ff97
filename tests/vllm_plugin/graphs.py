"""CUDA graphs on a CPU. A replay repeats the recorded operators and launches, and no Python.

So whatever a step leaves on the host, or at a new address, is missing from it, as on a GPU.
"""

from functools import partial
from unittest.mock import patch

import torch
from hal_drivers.triton_kernels.program import Program
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

WAITS = ("aten::_local_scalar_dense", "aten::item", "aten::is_nonzero", "aten::nonzero")
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Graph(TorchDispatchMode):
    def __init__(self, function):
        super().__init__()
        self.launches = 0
        self._calls = []
        original = Program.__call__

        def launch(*arguments):
            self.launches += 1
            self._calls.append(partial(original, *arguments))

        with patch.object(Program, "__call__", launch), self:
            self._result = function()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator.name() not in WAITS, f"{operator} waits for the device during a capture"
        if operator.namespace == "vllm":  # a wrapper around Python
            with self:
                return operator.redispatch(ON_CPU, *arguments, **options or {})
        call = partial(operator, *arguments, **options or {})
        result = call()
        self._calls.append(call if operator._schema.is_mutable else partial(_again, call, result))
        return result

    def replay(self):
        for call in self._calls:
            call()
        return self._result


def _again(call, recorded):
    for old, new in zip(tree_leaves(recorded), tree_leaves(call())):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class Graphs:
    """Stands where vLLM's CUDAGraphWrapper does, and has the runner capture as it would."""

    def __init__(self, runner, sizes):
        self.graphs, self.replays, self.eager = {}, [], []  # each by its count of tokens
        self._forward = runner.model.forward
        runner.model.forward = self
        config = runner.compilation_config
        config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE  # the pieces only pad here
        config.cudagraph_capture_sizes, config.max_cudagraph_capture_size = sizes, max(sizes)
        groups = runner.kv_cache_config.kv_cache_groups
        runner._check_and_update_cudagraph_mode([set() for _ in groups], groups)
        self._capturing = True
        for mode, batches in runner.cudagraph_dispatcher.get_capture_descs():
            for batch in batches:
                runner._warmup_and_capture(batch, mode, num_warmups=1)
        self._capturing, self.eager = False, []

    def __call__(self, **inputs):
        context = get_forward_context()
        if context.cudagraph_runtime_mode != CUDAGraphMode.FULL:
            self.eager.append(len(inputs["positions"]))
            return self._forward(**inputs)
        tokens = context.batch_descriptor.num_tokens
        if self._capturing:
            self.graphs[tokens] = Graph(lambda: self._forward(**inputs))
        else:
            self.replays.append(tokens)
        return self.graphs[tokens].replay()
