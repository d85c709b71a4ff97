"""Inputs as engines pass them: views into larger tensors, whose other cells hold NaN."""

import math
from collections.abc import Callable

from torch import Tensor

from .layers import Tokens
from .memory import poisoned


def fuse_tokens(inputs: Tokens, offset: int) -> Tokens:
    """Columns of one [tokens, width] projection, with `offset` NaNs before each."""
    integers = {name: x for name, x in inputs.items() if not x.is_floating_point()}
    if integers and len(integers) < len(inputs):
        floats = {name: x for name, x in inputs.items() if name not in integers}
        return fuse_tokens(floats, offset) | fuse_tokens(integers, offset)
    first = next(iter(inputs.values()))
    widths = [-(-math.prod(tensor.shape[1:]) // 16) * 16 + offset for tensor in inputs.values()]
    fused = poisoned((len(first), sum(widths)), first.dtype, first.device).split(widths, dim=1)
    return {
        name: columns[:, offset:][:, : tensor[0].numel()].view(tensor.shape).copy_(tensor)
        for (name, tensor), columns in zip(inputs.items(), fused)
    }


def widen_heads(tensor: Tensor, extra: int = 16) -> Tensor:
    """A view whose heads are not adjacent, as when q and k are interleaved per head."""
    wide = poisoned((*tensor.shape[:-1], tensor.shape[-1] + extra), tensor.dtype, tensor.device)
    return wide[..., extra:].copy_(tensor)


LAYOUTS: dict[str, Callable[[Tokens], Tokens]] = {
    "aligned": lambda inputs: fuse_tokens(inputs, 16),
    "unaligned": lambda inputs: fuse_tokens(inputs, 1),
    "per-head": lambda inputs: {name: widen_heads(tensor) for name, tensor in inputs.items()},
}
