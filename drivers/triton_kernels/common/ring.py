"""What launching the kernels of a checkpoint and a ring has in common."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

import hal
from hal.plugins import SPAN, Cache, Setup

from ...machine import machine_of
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

MOST_KEYS, MOST_RING = 256, 64

S = TypeVar("S", bound=hal.Spec)


class Layout(NamedTuple):
    """The constants that differ between the caches of one spec."""

    bare: bool
    state_stride: int


def layout_of(cache: Cache) -> Layout:
    return Layout("position" not in cache, cache["state"].stride(2))


class TritonRing(TritonKernel[S]):
    decays: ClassVar[str]  # the name of the ring's third part
    checks_spans = True

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        machine, drafts = machine_of(setup.driver), setup.limits.drafts
        _, ring, keys = setup.parts["ring_keys"].shape
        if keys > MOST_KEYS:
            return f"the state is {keys} keys wide, and it takes at most {MOST_KEYS}"
        if ring > MOST_RING:
            return f"{drafts} drafts need a ring of {ring}, and it takes at most {MOST_RING}"
        # Keys and queries of the window, a block of the state, and the window's scores.
        operands = (2 * ring + 32) * padded(keys) + ring * ring
        if operands * (2 if setup.dtype == torch.bfloat16 else 4) > machine.shared:
            return f"{drafts} drafts of {keys} keys pass {machine.shared} bytes of shared memory"
        return None

    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        self.groups, self.ring, self.keys = setup.parts["ring_keys"].shape
        self.heads, _, self.values = setup.parts["ring_values"].shape
        self._names = "state", "position", "ring_keys", "ring_values", self.decays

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
            **Layout(False, 0)._asdict(),
            "wide": dtype != torch.bfloat16,
            "precision": "tf32" if dtype == torch.float16 and self.machine.nvidia else "ieee",
            "exact": dtype == torch.float32,
            "nvidia": self.machine.nvidia,
        }

    def types(self, caches: Sequence[Cache]) -> dict[str, Signature]:
        """Of the arguments q, k, v, out, parts, rows and checks."""
        keys, values = (
            Tokens(*view_type(self.setup.dtype, n, 2)) for n in (self.keys, self.values)
        )

        def type_of(name: str, strides: int) -> tuple[Type, ...]:
            part, bound = self.setup.parts[name], [c[name] for c in caches if name in c]
            return view_type(part.dtype, part.shape[-1], strides, bound)

        parts = RingParts(
            state=Matrices(*type_of("state", 3)),
            position=Counters(*type_of("position", 2)),
            ring_keys=Matrices(*type_of("ring_keys", 3)),
            ring_values=Matrices(*type_of("ring_values", 3)),
            ring_decays=Matrices(*type_of(self.decays, 3)),
            span=Counters(*view_type(torch.int32, 1, 2)),
        )
        tokens: dict[str, Signature] = {"q": keys, "k": keys, "v": values, "out": values}
        return tokens | {"parts": parts, "rows": ROWS, "checks": CHECKS}

    def bind(self, caches: Sequence[Cache]) -> None:
        self.bound = by_cache(caches, lambda cache: (layout_of(cache), self._parts(cache)))

    def _parts(self, cache: Cache) -> tuple[Any, ...]:
        unused = self.nothing, 0, 0, 0
        span = view(cache[SPAN]) if SPAN in cache else (self.nothing.int(), 0, 0)
        if "position" in cache:
            return *(view(cache[name]) for name in self._names), span
        return view(cache["state"]), unused[:3], unused, unused, unused, span
