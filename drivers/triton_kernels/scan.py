"""What launching the prefill and decode scans has in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hal.plugins import Cache, ScanCall, ScanSpec, Setup

from ..gpu import machine_of
from .program import ROWS, Signature, TritonKernel, cdiv, floats_type, padded, view, view_type
from .scan_language import Shape

PARTS = ("state", "position", "ring_keys", "ring_values", "ring_gates")
MOST_KEYS, MOST_RING = 256, 64

T = TypeVar("T", bound=Shape)


class Variant(NamedTuple):
    """The constants that differ between the layers and calls of one spec."""

    bare: bool
    state_stride: int
    gated: bool


def variant_of(cache: Cache, gated: bool) -> Variant:
    return Variant("position" not in cache, cache["state"].stride(2), gated)


class TritonScan(TritonKernel[ScanSpec]):
    specs = (ScanSpec,)

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        machine = machine_of(setup.driver)
        if (keys := setup.spec.scan.key_dim) > MOST_KEYS:
            return f"the state is {keys} keys wide, and it takes at most {MOST_KEYS}"
        ring, drafts = setup.parts["ring_gates"].shape[-1], setup.limits.drafts
        if ring > MOST_RING:
            return f"{drafts} drafts need a ring of {ring}, and it takes at most {MOST_RING}"
        # Keys and queries of the window, a block of the state, and the window's scores.
        operands = (2 * ring + 32) * padded(keys) + ring * ring
        if operands * (2 if setup.dtype == torch.bfloat16 else 4) > machine.shared:
            return f"{drafts} drafts of {keys} keys pass {machine.shared} bytes of shared memory"
        return None

    def constants(self, kind: type[T], value_block: int, **more: Any) -> T:
        scan, dtype = self.spec.scan, self.setup.dtype
        value_block = min(value_block, padded(scan.value_dim))
        least, most = scan.dt_limit or (0, 0)
        return kind(
            heads=scan.heads,
            group=scan.heads // scan.groups,
            keys=scan.key_dim,
            values=scan.value_dim,
            key_block=padded(scan.key_dim),
            value_block=value_block,
            slices=cdiv(scan.value_dim, value_block),
            key_major=scan.key_major,
            scale=scan.scale,
            selective=scan.dt_limit is not None,
            least_step=float(least),
            most_step=min(float(most), torch.finfo(torch.float32).max),
            ring=self.setup.parts["ring_gates"].shape[-1],
            **Variant(False, 0, False)._asdict(),
            wide=dtype != torch.bfloat16,
            precision="tf32" if dtype == torch.float16 and self.machine.nvidia else "ieee",
            nvidia=self.machine.nvidia,
            **more,
        )

    def variants(self, caches: Sequence[Cache]) -> set[Variant]:
        """Each that a call can bring."""
        gated = (False,) if self.spec.scan.dt_limit is None else (False, True)
        return {variant_of(cache, z) for cache in caches for z in gated}

    def types(self, caches: Sequence[Cache]) -> dict[str, Signature]:
        scan, dtype = self.spec.scan, self.setup.dtype
        keys, values = view_type(dtype, scan.key_dim, 2), view_type(dtype, scan.value_dim, 2)
        parts = tuple(
            view_type(part.dtype, part.shape[-1], len(part.shape), [c[n] for c in caches if n in c])
            for n, part in ((name, self.setup.parts[name]) for name in PARTS)
        )
        types: dict[str, Signature] = {"dt": floats_type(2), "parts": parts, "rows": ROWS}
        types |= dict.fromkeys(("q", "k"), keys) | dict.fromkeys(("v", "z", "out"), values)
        return types | dict.fromkeys(("A", "D", "dt_bias"), floats_type(1))

    def parts(self, cache: Cache) -> tuple[Any, ...]:
        if "position" in cache:
            return tuple(view(cache[name]) for name in PARTS)
        unused = self.nothing, 0, 0, 0
        return view(cache["state"]), unused[:3], unused, unused, unused

    def activations(self, call: ScanCall) -> tuple[Any, ...]:
        """q, k, v, z and out"""
        z: Tensor = call.v if call.z is None else call.z
        return view(call.q), view(call.k), view(call.v), view(z), view(call.out)
