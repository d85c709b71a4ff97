"""What launching the prefill and decode scans has in common."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from hal.plugins import Cache, ScanCall, ScanSpec

from ..common.program import HEAD_FLOATS, VECTOR, Signature, view
from ..common.ring import Layout, TritonRing, layout_of
from .language import Shape

T = TypeVar("T", bound=Shape)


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

    def variants(self, caches: Sequence[Cache]) -> set[tuple[Layout, bool]]:
        """Each layout, without a gate and with one if a call can bring it."""
        gated = (False,) if self.spec.scan.dt_limit is None else (False, True)
        return {(layout_of(cache), z) for cache in caches for z in gated}

    def types(self, caches: Sequence[Cache]) -> dict[str, Signature]:
        types = super().types(caches)
        types |= {"z": types["v"], "dt": HEAD_FLOATS}
        return types | dict.fromkeys(("A", "D", "dt_bias"), VECTOR)

    def activations(self, call: ScanCall) -> tuple[Any, ...]:
        """q, k, v, z and out"""
        v = view(call.v)
        return view(call.q), view(call.k), v, v if call.z is None else view(call.z), view(call.out)
