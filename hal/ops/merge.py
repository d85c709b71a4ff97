"""Joining two attention results over disjoint keys."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from hal.ops.base import Arg, Role, Spec


class MergeCall(NamedTuple):
    """Outputs are [T, H, D] of any float dtype, LSEs float32 [T, H]; strides are arbitrary.

    A part whose LSE is -inf counts for nothing, whatever its output holds. `out` may be `out_a`;
    `lse` overlaps no input.
    """

    out_a: Tensor
    lse_a: Tensor
    out_b: Tensor
    lse_b: Tensor
    out: Tensor
    lse: Tensor


@dataclass(frozen=True)
class Merge(Spec):
    """What a merge kernel serves. It is no layer, and one kernel takes every shape."""

    roles: ClassVar[tuple[Role, ...]] = ("merge",)

    def check(self) -> None:
        pass

    def arguments(self) -> tuple[Arg, ...]:
        return ()

    def output_shape(self) -> tuple[int, ...]:
        return ()
