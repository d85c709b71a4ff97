"""The scale that each quantised part was first used with. Any other would misread it."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from hal.cache.groups import Layer
from hal.errors import HalError
from hal.limits import Bucket
from hal.ops.paged import QUANTISED, PagedSpec, Scale
from hal.utils.deferred import Deferred, download

TOLERANCE = 1e-6  # a number and the float32 made of it are one scale

Key: TypeAlias = tuple[str, str]  # the layer that owns the cache, and the part
Graph: TypeAlias = tuple[int, Bucket | None]  # a lane, and the bucket of its step


def quantised_parts(layer: Layer) -> list[str]:
    scaled = layer.spec.scaled_parts if isinstance(layer.spec, PagedSpec) else ()
    return [name for name in scaled if layer.standard[name].dtype in QUANTISED]


class Scales:
    """A number is refused at its call, and a tensor on an accelerator by a deferred check."""

    def __init__(self, deferred: Deferred) -> None:
        self._deferred = deferred
        self.clear()

    def clear(self) -> None:
        self._known: dict[Key, float] = {}
        self._captured: dict[Graph, dict[Key, Tensor]] = {}
        self._last: dict[int, Graph] = {}  # each lane's step, if it had tokens

    def admit(self, layer: Layer, scales: Mapping[str, Scale], graph: Graph | None = None) -> None:
        """Those of a call that has tokens, by part; or of one that is captured in `graph`."""
        numbers, tensors = {}, {}
        for part, scale in scales.items():
            key = (layer.owner or layer).name, part
            if scale is None and layer.standard[part].dtype == torch.int8:
                raise HalError(f"an int8 cache needs {part}_scale: at 1 it holds only integers")
            if isinstance(scale, Tensor) and not scale.is_cpu:
                tensors[key] = scale
            else:
                numbers[key] = 1.0 if scale is None else float(scale)
        self._settle(numbers)
        if graph is not None:
            self._captured.setdefault(graph, {}).update(tensors)
        elif tensors:
            self._settle_later(tensors)

    def turn(self, lane: int, bucket: Bucket | None, runs: bool) -> None:
        """At each `plan`. A replay makes no calls, so its scales are read when it is over."""
        if (last := self._last.pop(lane, None)) and (tensors := self._captured.get(last)):
            self._settle_later(tensors)
        if runs and bucket:
            self._last[lane] = lane, bucket

    def known(self) -> Mapping[Key, float]:
        """The scales of all the parts that have been used. This waits for the device."""
        for graph in list(self._last.values()):
            self.turn(*graph, runs=True)
        self._deferred.run(wait=True)
        return self._known

    def adopt(self, scales: Mapping[Key, float]) -> None:
        """Those of an imported sequence."""
        self.known()
        self._settle(scales, "layer {!r}: the sequence's ")

    def _settle(self, scales: Mapping[Key, float], whose: str = "") -> None:
        for (layer, part), scale in scales.items():
            first = self._known.get((layer, part), scale)
            if not math.isclose(scale, first, rel_tol=TOLERANCE):
                raise HalError(
                    f"{whose.format(layer)}{part}_scale is {scale:.7g}, and the cache was written "
                    f"with {first:.7g}"
                )
        for key, scale in scales.items():
            self._known.setdefault(key, scale)

    def _settle_later(self, tensors: Mapping[Key, Tensor]) -> None:
        keys, values = list(tensors), download(torch.cat([x.reshape(1) for x in tensors.values()]))
        self._deferred.add(lambda: self._settle(dict(zip(keys, values.tolist())), "layer {!r}: "))
