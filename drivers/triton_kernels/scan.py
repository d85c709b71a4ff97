"""What launching the prefill and decode scans has in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hal.plugins import Cache, ScanCall, ScanSpec

from .program import Signature, floats_type, view
from .ring import TritonRing, layout_of
from .scan_language import Shape

T = TypeVar("T", bound=Shape)


class Variant(NamedTuple):
    """The constants that differ between the layers and calls of one spec."""

    bare: bool
    state_stride: int
    gated: bool


def variant_of(cache: Cache, gated: bool) -> Variant:
    return Variant(*layout_of(cache), gated)


class TritonScan(TritonRing[ScanSpec]):
    specs = (ScanSpec,)
    decays = "ring_gates"

    def constants(self, kind: type[T], value_block: int, **more: Any) -> T:
        scan = self.spec.scan
        least, most = scan.dt_limit or (0, 0)
        return kind(
            **self.shape(value_block),
            key_major=scan.key_major,
            scale=scan.scale,
            selective=scan.dt_limit is not None,
            least_step=float(least),
            most_step=min(float(most), torch.finfo(torch.float32).max),
            gated=False,
            **more,
        )

    def variants(self, caches: Sequence[Cache]) -> set[Variant]:
        """Each that a call can bring."""
        gated = (False,) if self.spec.scan.dt_limit is None else (False, True)
        return {variant_of(cache, z) for cache in caches for z in gated}

    def types(self, caches: Sequence[Cache]) -> dict[str, Signature]:
        types = super().types(caches)
        types |= {"z": types["v"], "dt": floats_type(2)}
        return types | dict.fromkeys(("A", "D", "dt_bias"), floats_type(1))

    def activations(self, call: ScanCall) -> tuple[Any, ...]:
        """q, k, v, z and out"""
        z: Tensor = call.v if call.z is None else call.z
        return view(call.q), view(call.k), view(call.v), view(z), view(call.out)
