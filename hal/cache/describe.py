"""Specs as JSON, with defaults spelt out, so that two spellings of one layer read the same."""

from dataclasses import asdict, fields
from numbers import Real
from typing import Any

import torch

from hal.ops.base import Spec
from hal.ops.shard import Shard
from hal.plugins.features import BASELINE

_RESOLVED = {"value_dim": "out_dim", "scale": "softmax_scale"}
_UNBOUNDED = torch.finfo(torch.float32).max  # kernels compute in float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(spec: Spec, dtype: torch.dtype) -> dict[str, Any]:
    """The spec's `kind` and fields. `dtype` is the activations'.

    A feature that is not used is left out, so that adding one changes no layer's description.
    """
    baseline = BASELINE[type(spec)].split() if type(spec) in BASELINE else None
    found: dict[str, Any] = {"kind": type(spec).__name__}
    for field in fields(spec):
        value = getattr(spec, field.name)
        if baseline and field.name not in baseline and value == field.default:
            continue
        if value is None and field.name == "cache_dtype":
            value = dtype
        elif value is None and field.name in _RESOLVED:
            value = getattr(spec, _RESOLVED[field.name], None)
        found[field.name] = _plain(value)
    return found


def _plain(value: object) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, Shard):
        return asdict(value)
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Real):
        return float(value) if float(value) < _UNBOUNDED else None
    return repr(value)
