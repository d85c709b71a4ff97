"""The scale that each quantised part was first used with. Any other would misread it."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from hal.cache.groups import Layer
from hal.deferred import Deferred, download
from hal.errors import HalError
from hal.ops.paged import QUANTISED, Scale

TOLERANCE = 1e-6  # a number and the float32 made of it are one scale

Key: TypeAlias = tuple[str, str]  # the layer that owns the cache, and the part


def quantised_parts(layer: Layer) -> list[str]:
    return [name for name, part in layer.parts.items() if part.dtype in QUANTISED]


class Scales:
    """A number is refused at its call. A tensor on an accelerator is sent to the host without a
    wait, when it is new and again at every `plan`, and refused by a `plan` after it has arrived."""

    def __init__(self, deferred: Deferred) -> None:
        self._deferred = deferred
        self.clear()

    def clear(self) -> None:
        self._known: dict[Key, float] = {}
        self._watched: dict[int | None, dict[Key, Tensor]] = {}  # by lane
        self._used: set[int] = set()  # the lanes whose last step had tokens

    def admit(
        self,
        layer: Layer,
        scales: Mapping[str, Scale],
        lane: int | None,
        runs: bool,
        capturing: bool,
    ) -> None:
        """Of one call, by part. `runs` says that it has tokens. Errors leave the layer unnamed."""
        numbers, tensors = {}, {}
        for part, scale in scales.items():
            key = (layer.owner or layer).name, part
            if scale is None and layer.parts[part].dtype == torch.int8:
                raise HalError(f"an int8 cache needs {part}_scale: at 1 it holds only integers")
            if isinstance(scale, Tensor) and not scale.is_cpu:
                tensors[key] = scale
            else:
                numbers[key] = 1.0 if scale is None else float(scale)
        if runs or capturing:
            for key, number in numbers.items():
                if difference := self._difference(key, number):
                    raise HalError(difference)
            for key, number in numbers.items():
                self._known.setdefault(key, number)
        watched = self._watched.setdefault(lane, {})
        new = {
            key: tensor
            for key, tensor in tensors.items()
            if key not in watched or watched[key].data_ptr() != tensor.data_ptr()
        }
        if lane is not None:
            watched.update(new)
        if new and runs and not capturing:
            self._download(new)

    def watch(self, lane: int, runs: bool) -> None:
        """At each `plan`: a tensor may have been changed in place, or be read by a graph."""
        if (watched := self._watched.get(lane)) and lane in self._used:
            self._download(watched)
        if runs:
            self._used.add(lane)
        else:
            self._used.discard(lane)

    def known(self) -> Mapping[Key, float]:
        """The scales of all the parts that have been used. This waits for the device."""
        for lane in list(self._used):
            self.watch(lane, runs=True)
        self._deferred.run(wait=True)
        return self._known

    def adopt(self, scales: Mapping[Key, float]) -> None:
        """Those of an imported sequence."""
        self.known()
        for key, scale in scales.items():
            if difference := self._difference(key, scale):
                raise HalError(f"layer {key[0]!r}: the sequence's {difference}")
        for key, scale in scales.items():
            self._known.setdefault(key, scale)

    def _difference(self, key: Key, scale: float) -> str | None:
        first = self._known.get(key, scale)
        if math.isclose(scale, first, rel_tol=TOLERANCE):
            return None
        return f"{key[1]}_scale is {scale:.7g}, and the cache was written with {first:.7g}"

    def _download(self, tensors: Mapping[Key, Tensor]) -> None:
        keys, values = list(tensors), download(torch.cat([x.reshape(1) for x in tensors.values()]))

        def compare() -> None:
            for key, value in zip(keys, values.tolist()):
                if difference := self._difference(key, value):
                    for watched in self._watched.values():
                        watched.pop(key, None)
                    raise HalError(f"layer {key[0]!r}: {difference}")
                self._known.setdefault(key, value)

        self._deferred.add(compare)
