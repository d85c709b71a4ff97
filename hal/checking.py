"""HAL_CHECK=1: wait for the device, and report a `past` that a slot cannot give.

Each slot then has one more part, the least and the most length that it may continue from. It lies
in the slot so that a byte copy stays valid.
"""

import os
from collections.abc import Sequence

import torch

from hal.errors import HalError
from hal.ops.base import Cache, Part

SPAN = "span"
SPAN_PART = Part((2,), torch.int32)


def enabled() -> bool:
    return os.environ.get("HAL_CHECK", "") not in ("", "0")


def verify(
    layer: str, cache: Cache, slots: Sequence[int], pasts: Sequence[int], keeps: Sequence[int]
) -> None:
    """`keeps` are the lengths that the rows may be rolled back to afterwards."""
    if SPAN not in cache:
        return
    for slot, past, keep, (least, most) in zip(slots, pasts, keeps, cache[SPAN][slots].tolist()):
        where = f"layer {layer!r}, slot {slot}"
        if past and not least <= past <= most:
            raise HalError(f"{where}: past is {past}, and the slot holds {least} to {most} tokens")
        if past and keep < least:
            raise HalError(
                f"{where}: drafts reach back to {keep} tokens, and {least} cannot be withdrawn"
            )


def record(cache: Cache, slots: Sequence[int], keeps: Sequence[int], ends: Sequence[int]) -> None:
    if SPAN in cache and slots:
        cache[SPAN][slots] = cache[SPAN].new_tensor([keeps, ends]).T
