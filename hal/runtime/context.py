"""What all steps of a runtime share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hal.cache.groups import Group, Layer
from hal.cache.history import waits_to_check
from hal.cache.scales import Scales
from hal.limits import Limits
from hal.ops.base import Spec, StateSpec
from hal.plugins.driver import Driver
from hal.runtime.faults import Faults
from hal.runtime.layer_sets import LayerSet
from hal.utils.deferred import Deferred


class Traced(NamedTuple):
    """What `torch.compile` needs to know of a layer."""

    number: int  # among the runtime's layers
    kind: type[Spec]
    first: str  # the argument that gives the output its length
    shape: tuple[int, ...]  # of one token's output
    dtype: torch.dtype  # of the output


@dataclass(eq=False)
class Context:
    driver: Driver
    limits: Limits
    dtype: torch.dtype
    layers: Mapping[str, Layer]
    groups: Mapping[str, Group]
    layer_sets: Mapping[str, LayerSet]  # by layer
    device_lengths: bool
    handle: Tensor  # of the runtime

    def __post_init__(self) -> None:
        device, layers = self.driver.device, list(self.layers.values())
        # Whether to wait for the device, and so refuse at once what only it can see.
        self.checking = waits_to_check()
        self.deferred = Deferred(device)
        self.scales = Scales(self.deferred)
        self.faults = Faults([x.name for x in layers if isinstance(x.spec, StateSpec)], device)
        self.numbered = layers
        self.traced = {x.name: _traced(n, x.spec, self.dtype) for n, x in enumerate(layers)}


def _traced(number: int, spec: Spec, dtype: torch.dtype) -> Traced:
    first = spec.arguments()[0].name
    return Traced(number, type(spec), first, spec.output_shape(), spec.output_dtype or dtype)
