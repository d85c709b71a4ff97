"""What launching the kernels of a checkpoint and a ring has in common."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from hal.plugins import SPAN, Cache, RingSpec, Setup

from ...machine import machine_of
from ...planes import PLANES
from .arguments import Counters, Matrices, RingParts, Tokens
from .program import (
    CHECKS,
    ROWS,
    Signature,
    TritonKernel,
    Type,
    by_cache,
    cdiv,
    padded,
    view,
    view_type,
)

S = TypeVar("S", bound=RingSpec)


class Layout(NamedTuple):
    """The constants that differ between the caches of one spec."""

    bare: bool
    state_stride: int
    plane_stride: int


def layout_of(cache: Cache) -> Layout:
    bare = "position" not in cache
    if PLANES in cache:
        return Layout(bare, cache[PLANES].stride(3), cache[PLANES].stride(2))
    return Layout(bare, cache["state"].stride(2), 0)


def checkpoint_of(cache: Cache) -> Tensor:
    """[slots, heads, rows, columns]: the state, or its first plane."""
    return cache[PLANES][:, :, 0] if PLANES in cache else cache["state"]


class TritonRing(TritonKernel[S]):
    decays: ClassVar[str]  # the name of the ring's third part
    checks_spans = own_layout = bare_state = True

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        return machine_of(setup.driver).declines_ring(setup.parts, setup.limits, setup.dtype)

    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        self.groups, self.ring, self.keys = setup.parts["ring_keys"].shape
        self.heads, _, self.values = setup.parts["ring_values"].shape
        self._names = "position", "ring_keys", "ring_values", self.decays

    def shape(self, value_block: int) -> dict[str, Any]:
        """The fields of `RingShape` that the parts and the dtype decide."""
        dtype, value_block = self.setup.dtype, min(value_block, padded(self.values))
        return {
            "heads": self.heads,
            "group": self.heads // self.groups,
            "keys": self.keys,
            "values": self.values,
            "key_block": padded(self.keys),
            "value_block": value_block,
            "slices": cdiv(self.values, value_block),
            "ring": self.ring,
            **Layout(False, 0, 0)._asdict(),
            "wide": dtype != torch.bfloat16,
            "precision": "tf32" if dtype == torch.float16 and self.machine.nvidia else "ieee",
            "exact": dtype == torch.float32,
            "nvidia": self.machine.nvidia,
        }

    def parts_type(self, caches: Sequence[Cache]) -> RingParts:
        def type_of(name: str, strides: int) -> tuple[Type, ...]:
            part, bound = self.setup.parts[name], [c[name] for c in caches if name in c]
            return view_type(part.dtype, part.shape[-1], strides, bound)

        stored = [cache[PLANES if PLANES in cache else "state"] for cache in caches]
        return RingParts(
            state=Matrices(*view_type(stored[0].dtype, stored[0].shape[-1], 3, stored)),
            position=Counters(*type_of("position", 2)),
            ring_keys=Matrices(*type_of("ring_keys", 3)),
            ring_values=Matrices(*type_of("ring_values", 3)),
            ring_decays=Matrices(*type_of(self.decays, 3)),
            span=Counters(*view_type(torch.int32, 1, 2)),
        )

    def types(self, caches: Sequence[Cache]) -> dict[str, Signature]:
        """Of the arguments q, k, v, out, parts, rows and checks."""
        keys, values = (
            Tokens(*view_type(self.setup.dtype, n, 2)) for n in (self.keys, self.values)
        )
        tokens: dict[str, Signature] = {"q": keys, "k": keys, "v": values, "out": values}
        return tokens | {"parts": self.parts_type(caches), "rows": ROWS, "checks": CHECKS}

    def bind(self, caches: Sequence[Cache]) -> None:
        self.bound = by_cache(caches, lambda cache: (layout_of(cache), self._parts(cache)))

    def bytes_read(self, layout: Layout) -> int:
        """Of each cell of the checkpoint, in a step that does not fold."""
        return 2 if layout.plane_stride else self.spec.checkpoint().dtype.itemsize

    def _parts(self, cache: Cache) -> tuple[Any, ...]:
        unused = self.nothing, 0, 0, 0
        span = view(cache[SPAN]) if SPAN in cache else (self.nothing.int(), 0, 0)
        if "position" in cache:
            return view(checkpoint_of(cache)), *(view(cache[name]) for name in self._names), span
        return view(cache["state"]), unused[:3], unused, unused, unused, span
