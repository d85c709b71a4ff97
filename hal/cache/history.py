"""Refusing a row on the host, before anything is written. On an accelerator this waits."""

import os
import zlib
from collections.abc import Sequence

from hal.cache.groups import Layer
from hal.errors import HalError
from hal.ops.ring import RingSpec
from hal.ops.span import DRAFT_BITS, LENGTH_MASK, SPAN, continues, drafts_of, span_after, withdrawn
from hal.utils.tensors import host_bytes


def waits_to_check() -> bool:
    return os.environ.get("HAL_CHECK", "") not in ("", "0")


def verify(layer: Layer, slots: Sequence[int], rows: Sequence[tuple[int, int, int]]) -> None:
    """`rows` are each slot's next (past, new, drafts)."""
    if SPAN in layer.cache:
        spans = layer.cache[SPAN][list(slots)].flatten(1)[:, 0].tolist()
    else:
        spans = [layer.left.get(slot, (None, 0))[0] for slot in slots]
    for slot, span, (past, new, drafts) in zip(slots, spans, rows):
        if span is None or continues(span, past, new, drafts):
            continue
        if SPAN in layer.cache or _is_as_left(layer, slot):
            reason = _reason(span, past, past + new - drafts)
            raise HalError(f"layer {layer.name!r}, slot {slot}: {reason}")


def remember(layer: Layer, slots: Sequence[int], ends: Sequence[tuple[int, int]]) -> None:
    """For a layer that is bound without its span. `ends` are each slot's (length, drafts)."""
    if not isinstance(layer.spec, RingSpec):
        return  # a convolution's last inputs recur at other lengths, so say nothing of this one
    for slot, (length, drafts) in zip(slots, ends):
        layer.left[slot] = span_after(length, drafts), _fingerprint(layer, slot)


def _is_as_left(layer: Layer, slot: int) -> bool:
    """If not, the engine has put another state there, of a length that only it knows. Zeros may be
    the state of any length."""
    unchanged = layer.left[slot][1] == _fingerprint(layer, slot)
    return unchanged and any(
        part[slot].any() for name, part in layer.cache.items() if name != "position"
    )


def _fingerprint(layer: Layer, slot: int) -> int:
    return sum(zlib.crc32(host_bytes(part[slot])) for part in layer.cache.values())


def _reason(span: int, past: int, settled: int) -> str:
    most = (span >> DRAFT_BITS) & LENGTH_MASK
    least = most - drafts_of(span)
    if withdrawn(span, past) > drafts_of(span):
        return f"past is {past}, and the slot holds {least} to {most} tokens"
    return f"drafts reach back to {settled} tokens, and {least} cannot be withdrawn"
