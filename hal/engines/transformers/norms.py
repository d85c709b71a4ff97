"""transformers' plain RMS norms, on torch's fused operator.

Each takes eight operators as transformers writes it, which in decode is about a third of all. Only
its own unchanged classes are replaced, and only once they have been seen to compute the same.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

_EPSILONS = ({"variance_epsilon"}, {"eps"})
_TRIAL_SIZE = 16


def norm_changes(model: Any) -> list[tuple[Any, str, Any]]:
    """A `forward` for each norm of the model that the fused operator can compute."""
    changes = []
    for module in model.modules():
        kind: Any = type(module)
        if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith("RMSNorm")):
            continue
        # Any other attribute, such as a replaced `forward`, may change what it computes.
        settings = {name for name in vars(module) if name[0] != "_"} - {"training"}
        if settings not in _EPSILONS or [name for name, _ in module.named_parameters()] != [
            "weight"
        ]:
            continue
        [name] = settings
        if (offset := _weight_offset(kind, kind.forward, name)) is not None:
            changes.append((module, "forward", partial(_fused, module, name, offset)))
    return changes


def _fused(module: Any, epsilon: str, offset: int, *given: Any, **named: Any) -> Tensor:
    weight = module.weight
    if named or len(given) != 1 or given[0].dtype != weight.dtype:
        own: Tensor = type(module).forward(module, *given, **named)
        return own
    [x] = given
    if not offset:
        return rms_norm(x, weight.shape, weight, getattr(module, epsilon))
    # The sum would lose the weight's low bits in a 16-bit type.
    return rms_norm(x.float(), weight.shape, weight.float() + offset, getattr(module, epsilon)).to(
        x.dtype
    )


@cache
def _weight_offset(kind: Any, forward: Any, epsilon: str) -> int | None:
    """What the class adds to its weight, 0 or 1; None if it is no plain RMS norm."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.no_grad():
        weight = torch.randn(_TRIAL_SIZE, generator=generator, dtype=torch.float32)
        x = torch.randn(2, 3, _TRIAL_SIZE, generator=generator, dtype=torch.float32) + 1
        x = x * torch.tensor([0.1, 1, 1000], dtype=torch.float32)[:, None]
        try:
            trial = kind(_TRIAL_SIZE)
            trial.weight = torch.nn.Parameter(weight)
            setattr(trial, epsilon, 0.1)
            theirs = forward(trial, x)
        except (TypeError, AttributeError):  # It needs more than a size, or more than one input.
            return None
    for offset in 0, 1:
        if torch.allclose(theirs, rms_norm(x, weight.shape, weight + offset, 0.1), atol=1e-6):
            return offset
    return None
