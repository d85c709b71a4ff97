"""The call that a compiled graph cannot hold. Importing this loads Dynamo, which takes seconds."""

import torch
from torch import Tensor

from hal.ops.base import Call
from hal.runtime.dispatch import Dispatcher


@torch.compiler.disable(reason="an operator of hal's takes no function: leave expand= out")
def run_eagerly(
    step: Dispatcher, layer: str, kind: type, call: Call, out: Tensor | None, lse: bool
) -> tuple[Tensor, Tensor | None]:
    return step.run(layer, kind, call, out, lse), call.lse
