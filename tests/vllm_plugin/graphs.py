"""CUDA graphs on a CPU. A replay repeats the recorded operators and launches, and no Python.

So whatever a step leaves on the host, or at a new address, is missing from it, as on a GPU. vLLM's
own managers capture these graphs, choose among them and replay them.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor
from vllm.platforms import current_platform

WAITS = ("aten::_local_scalar_dense", "aten::item", "aten::is_nonzero", "aten::nonzero")
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = self.replays = 0
        self._calls = []

    @contextmanager
    def recording(self, *pool, **options):
        original = GridExecutor.__call__

        def launch(*arguments, **named):
            self.launches += 1
            self._calls.append(partial(original, *arguments, **named))
            with _disable_current_modes():
                self._calls[-1]()

        with patch.object(GridExecutor, "__call__", launch), self:
            yield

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
        self.replays += 1
        for call in self._calls:
            call()


def _again(call, recorded):
    for old, new in zip(tree_leaves(recorded), tree_leaves(call())):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


@contextmanager
def emulated_graphs(sizes):
    """Gives the options with which an engine captures its decode steps, in `capture_model`."""
    platform, utilities = type(current_platform), "vllm.v1.worker.gpu.cudagraph_utils"
    stream = nullcontext(SimpleNamespace(stream=None))
    with ExitStack() as stack:
        for each in (
            patch.object(platform, "support_static_graph_mode", lambda *_: True),
            patch.object(platform, "get_global_graph_pool", lambda *_: None),
            patch(f"{utilities}.graph_capture", lambda *_: stream),
            patch(f"{utilities}.capture_pool", lambda *_: nullcontext()),
            patch("vllm.v1.worker.gpu.model_runner.lock_workspace"),  # a CPU's worker makes none
            patch("torch.cuda.CUDAGraph", Graph),
            patch("torch.cuda.graph", Graph.recording),
        ):
            stack.enter_context(each)
        compilation = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        compilation["cudagraph_capture_sizes"] = sizes
        yield {"enforce_eager": False, "compilation_config": compilation}
