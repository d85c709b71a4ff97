"""Device functions that find the entries that a token reads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from ..common.language import Args, inline, steps


class Indices(NamedTuple):
    """A call's [tokens, top_k]."""

    base: Any
    token_stride: Any


class Reads(NamedTuple):
    """A token reads `count` places: of its indices, or else of the entries from `first` on."""

    indices: Any
    first: Any
    count: Any
    visible: Any  # entries
    unseen: Any  # whether an index is not below that


@dataclass(frozen=True)
class Reader:
    """The constants that say which entries a token reads."""

    page_entries: int
    ratio: int
    top_k: int  # 0 for none
    scanned: int  # indices at a time
    window: int  # 0 for none


@inline
def reads_of(token: Args, indices: Args, lanes: tl.tensor, S: tl.constexpr) -> Args:
    """Padding at the end of its indices is left out. `lanes` is the range up to `scanned`."""
    visible, own = (token.position + 1) // S.ratio, indices.base + token.at * indices.token_stride
    first, highest = visible * 0, visible * 0 - 1
    if S.top_k > 0:
        count = visible * 0
        for low in steps(0, S.top_k, S.scanned):
            place = low + lanes
            entry = tl.load(own + place, place < S.top_k, -1)
            count = tl.maximum(count, tl.max(tl.where(entry >= 0, place + 1, 0), 0))
            highest = tl.maximum(highest, tl.max(entry, 0))
    else:
        if S.window > 0:
            first = tl.maximum(visible - S.window, 0)
        count = visible - first
    return Reads(own, first, count, visible, highest >= visible)


@inline
def entries_at(
    reads: Args, place: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The entries at these places, and which are to be read: no place is, from `end` on."""
    if S.top_k > 0:
        entry = tl.load(reads.indices + place, place < end, -1)
        held = (entry >= 0) & (entry < reads.visible)
    else:
        entry, held = reads.first + place, place < end
    return entry, held


@inline
def cells_of(
    token: Args, entry: tl.tensor, held: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pages and rows of its sequence's entries. Those not `held` are in page 0."""
    entry = entry.to(tl.uint32)  # which divides in fewer instructions
    page = tl.load(token.pages + (entry // S.page_entries).to(tl.int32), held, 0)
    return page.to(tl.int64), (entry % S.page_entries).to(tl.int64)
