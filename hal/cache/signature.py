"""What an export says of the model that made it. Equal shapes do not make caches compatible."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hal.cache.describe import describe, dtype_name
from hal.cache.groups import Group
from hal.errors import HalError

# Engines reach one scale by different arithmetic, some of it in float32.
_TOLERANCE = 1e-6


class Signature:
    def __init__(self, groups: Mapping[str, Group], dtype: torch.dtype) -> None:
        self._dtype = dtype_name(dtype)
        self._layers: dict[str, dict[str, Any]] = {}
        for group in groups.values():
            for layer in group.layers:
                entry = self._layers[str(layer.name)] = describe(layer.spec, dtype)
                entry.pop("state_dtype", None)  # states travel in float32
                if layer.owner:
                    entry["shares"] = str(layer.owner.name)
        model = {"dtype": self._dtype, "layers": self._layers}
        self._text = json.dumps(model, separators=(",", ":")).encode()

    def tensor(self) -> Tensor:
        return torch.frombuffer(bytearray(self._text), dtype=torch.uint8).clone()

    def check(self, sent: Tensor) -> None:
        """Refuse another model's, naming the first difference."""
        if sent.dtype != torch.uint8 or sent.ndim != 1:
            raise HalError(f"'model' is {sent.dtype} {list(sent.shape)}, and must be uint8 [n]")
        text = sent.cpu().numpy().tobytes()
        if text == self._text:
            return
        try:
            model = json.loads(text)
            dtype, layers = model["dtype"], {n: {**x} for n, x in model["layers"].items()}
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            raise HalError("the sequence's 'model' is cut short or damaged") from None
        if dtype != self._dtype:
            raise HalError(f"the sequence has dtype {dtype!r:.80}, and this runtime {self._dtype}")
        other = "the sequence is from another model"
        if extra := layers.keys() - self._layers.keys():
            raise HalError(f"{other}: it has the layer {min(extra)!r:.80}, and this one has not")
        for name, ours in self._layers.items():
            if name not in layers:
                raise HalError(f"{other}: it lacks the layer {name!r}")
            for key in ours | layers[name]:
                there, here = layers[name].get(key), ours.get(key)
                if not _same(there, here):
                    raise HalError(
                        f"{other}: layer {name!r} has {key!r:.80} = {there!r:.80} there, "
                        f"and {here!r} here"
                    )


def _same(a: object, b: object) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    if isinstance(a, int) and isinstance(b, float):
        return abs(a) < 2**63 and math.isclose(a, b, rel_tol=_TOLERANCE)
    return a == b
