"""Finding the forward hooks that a user has put on a model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

GLOBAL_HOOKS = (_global_forward_pre_hooks, _global_forward_hooks)


def hook_tables(model: torch.nn.Module) -> list[Mapping[int, Any]]:
    """The tables in which torch keeps them, so these also show any that are added later."""
    tables: list[Mapping[int, Any]] = list(GLOBAL_HOOKS)
    for module in model.modules():
        tables += [module._forward_pre_hooks, module._forward_hooks]
    return tables


def has_hooks(tables: Iterable[Mapping[int, Any]]) -> bool:
    """transformers' own hooks act only when hidden states or attention weights are asked for."""
    hooks = [hook for table in filter(None, tables) for hook in table.values()]
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
