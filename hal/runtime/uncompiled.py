"""Calls that a compiled graph cannot hold. Importing this loads Dynamo, which takes seconds."""

import torch
from torch import Tensor

from hal.ops.base import Call
from hal.runtime.dispatch import Dispatcher

REASON = (
    "hal has no operator for this call. Either it has a function, as expand= is, or its layer or "
    "an argument is wrong, which the call will say without fullgraph=True"
)


@torch.compiler.disable(reason=REASON)
def run_eagerly(
    step: Dispatcher, layer: str, kind: type, call: Call, out: Tensor | None, lse: bool
) -> tuple[Tensor, Tensor | None]:
    return step.run(layer, kind, call, out, lse), call.lse
