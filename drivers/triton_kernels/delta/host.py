"""What launching the delta rule's prefill and decode has in common."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

import hal
from hal.plugins import Cache, DeltaCall, Setup

from ..common.arguments import HeadFloats
from ..common.program import HEAD_FLOATS, INT, VECTOR, Signature, Type
from ..common.ring import TritonRing
from .language import Decays, Shape

T = TypeVar("T", bound=Shape)


class TritonDelta(TritonRing[hal.GatedDelta]):
    specs = (hal.GatedDelta,)
    decays = "ring_decays"

    def __init__(self, setup: Setup[hal.GatedDelta]) -> None:
        super().__init__(setup)
        self._run = math.gcd(8, self.keys) if self.spec.per_channel else 1  # of g's channels
        self.real = torch.float64 if setup.dtype == torch.float32 else torch.float32
        self.raw_gates = not self.spec.per_channel

    def constants(self, kind: type[T], value_block: int, **more: Any) -> T:
        return kind(
            **self.shape(value_block),
            key_major=True,
            scale=self.keys**-0.5,
            per_channel=self.spec.per_channel,
            **more,
        )

    def types(self, caches: Sequence[Cache]) -> dict[str, Signature]:
        stride = Type("i64", self._run)
        g = Decays(HeadFloats(Type("*i16", 2 * self._run), INT, stride, stride), VECTOR, VECTOR)
        return {**super().types(caches), "g": g, "beta": HEAD_FLOATS}

    def gates(self, call: DeltaCall) -> tuple[Any, ...]:
        """g with its parameters, and β. A g whose channels cannot be loaded in runs is copied."""
        g = call.g
        if self.spec.per_channel:
            tokens, heads, channels = g.stride()
            if channels != 1 or math.gcd(g.data_ptr() // 2, tokens, heads) % self._run:
                g = g.clone(memory_format=torch.contiguous_format)
        floats = self.floats
        return (floats(g)[:4], floats(call.A_log), floats(call.dt_bias)), floats(call.beta)
