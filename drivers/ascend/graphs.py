"""Graphs whose attention calls get new lengths before each replay.

The attention operator takes its lengths as host lists, which a graph freezes. So each call is
recorded as a task group that waits on an event. A replay issues the call again on a second stream,
which rewrites the group, and then sets the event.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor


def npu() -> Any:
    """torch.npu, loaded on first use: listing drivers and sizing caches do without it."""
    return import_module("torch_npu").npu


@dataclass
class Lengths:
    """An entry per request, without a leading zero."""

    queries: list[int] = field(default_factory=list)  # cumulative if they are packed
    keys: list[int] = field(default_factory=list)  # plain with a block table, else cumulative

    def keywords(self) -> dict[str, list[int]]:
        return {"actual_seq_qlen": self.queries, "actual_seq_kvlen": self.keys}


class _Task(NamedTuple):
    launch: Callable[[], Any]
    handle: Any
    updated: Any  # the event that the graph waits on


class Graph:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tasks: list[_Task] = []
        self._workspace: Tensor | None = None
        with npu().device(device):
            self._graph, self._updates = npu().NPUGraph(), npu().Stream()

    def record(self, function: Callable[[], Any]) -> Any:
        token = RECORDING.set(self)
        try:
            with npu().device(self._device), npu().graph(self._graph, stream=npu().Stream()):
                return function()
        finally:
            RECORDING.reset(token)

    def attend(
        self, inputs: tuple[Tensor, ...], lengths: Lengths, options: dict[str, Any], width: int
    ) -> tuple[Tensor, Tensor]:
        """Record one call. Each replay uses what `lengths` holds by then."""
        operators, q = torch.ops.npu, inputs[0]
        workspace = operators._npu_fused_infer_attention_score_v2_get_max_workspace(
            *inputs, **lengths.keywords(), **options
        )
        if self._workspace is None or workspace.nbytes > self._workspace.nbytes:
            self._workspace = workspace
        out = q.new_empty((*q.shape[:-1], width))
        # The LSE is [tokens, heads, 1] if packed, and [requests, heads, tokens, 1] if batched.
        shape = (*q.shape[:2], 1) if q.dim() == 3 else (len(q), q.shape[2], q.shape[1], 1)
        lse = q.new_empty(shape if options["return_softmax_lse"] else (1,), dtype=torch.float32)
        fixed = options | {"workspace": self._workspace, "out": [out, lse]}

        def launch() -> None:
            operators.npu_fused_infer_attention_score_v2.out(*inputs, **lengths.keywords(), **fixed)

        stream, updated = npu().current_stream(), npu().ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        npu().graph_task_group_begin(stream)
        launch()
        self._tasks.append(_Task(launch, npu().graph_task_group_end(stream), updated))
        return out, lse

    def replay(self) -> None:
        updates = self._updates
        with npu().device(self._device):
            updates.wait_stream(npu().current_stream())  # the last replay may still be running
            with npu().stream(updates):
                for task in self._tasks:
                    npu().graph_task_update_begin(updates, task.handle)
                    task.launch()
                    npu().graph_task_update_end(updates)
                    task.updated.record(updates)
            self._graph.replay()


RECORDING: ContextVar[Graph | None] = ContextVar("recording", default=None)
