"""Cutting a long row into segments that run side by side. No history is dropped.

A run of tokens changes the state by an affine map, S ← S·M + B, with S as [values, keys]. B is
what the tokens make of a state of zeros, and M what they make of the identity when v is 0, so the
scan itself finds both. A cut row takes three launches:

1. The scan runs the first segment, and finds B and M of each one but the first and the last.
2. `delta_chain` applies those maps in turn, which gives the state at the end of each segment.
3. The scan runs the other segments from those states.

A segment's summary is [values + keys, keys] for each head: B or the state, and then M.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.language import NEW, Args, entry_of, inline, steps
from ..common.program import cdiv
from .language import precise, real

WHOLE = tl.constexpr(2**30)  # the span of rows that are not cut
SPAN_MULTIPLE = 64  # every chunk divides it
MOST_SEGMENTS = 16  # of a row, whose maps are applied one after another
LEAST_SAVING = 512  # tokens off the longest chain, which repay two more launches
CHAIN_BLOCK = tl.constexpr(16)  # values that one program of `delta_chain` owns


class Cuts(NamedTuple):
    """A scan's `cuts`."""

    summaries: Any
    span: Any  # tokens of a segment
    width: Any  # programs for one head of one segment
    resumes: Any  # whether this is the third launch


class Segment(NamedTuple):
    """What one program of a scan owns."""

    entry: Any
    row: Any
    head: Any
    first: Any  # its first row of the summary: a value, or beyond them a row of M
    low: Any  # its first token, within the row
    count: Any
    summary: Any  # the address of that first row
    idle: Any  # it has nothing to do in this launch
    opens: Any  # it starts from the source's state
    resumes: Any  # it starts from the summary before its own
    closes: Any  # it ends its row
    emits: Any  # it writes outputs
    maps: Any  # it finds M


def most_segments(room: int) -> int:
    """How many a row is cut into, where the chip has room for that many uncut rows."""
    return min((room + 3) // 2, MOST_SEGMENTS)  # the first launch takes 2n - 3 rows' room


def span_for(tokens: int, longest: int, room: int) -> int:
    span = cdiv(cdiv(max(tokens, 1), most_segments(room)), SPAN_MULTIPLE) * SPAN_MULTIPLE
    return span if longest - 2 * span >= LEAST_SAVING else WHOLE.value


@inline
def _segments_of(rows: Args, row: tl.tensor, span: tl.tensor) -> tl.tensor:
    new = tl.load(entry_of(rows, row) + NEW, (row < rows.length) & (span < WHOLE), 0)
    return tl.maximum(new - 1, 0) // span + 1


@inline
def _locate(rows: Args, number: tl.tensor, span: tl.tensor) -> tuple[tl.tensor, ...]:
    """A segment's row, its index in the row, and how many the row has.

    Rows come longest first, so the few that are cut own the first segments.
    """
    row, index = number * 0, number
    segments = _segments_of(rows, row, span)
    while (segments > 1) & (index >= segments):
        index -= segments
        row += 1
        segments = _segments_of(rows, row, span)
    whole = segments == 1
    return tl.where(whole, row + index, row), tl.where(whole, 0, index), segments


@inline
def summary_size(S: tl.constexpr) -> tl.constexpr:
    """Of one segment, over all heads."""
    return S.heads * (S.slices * S.value_block + S.key_block) * S.key_block


@inline
def _summary(
    summaries: tl.tensor, number: tl.tensor, head: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    rows = (number * S.heads + head) * (S.slices * S.value_block + S.key_block)
    return summaries + (rows + first) * S.key_block


@inline
def own_segment(rows: Args, cuts: Args, heads: tl.tensor, S: tl.constexpr) -> Any:
    """For a program that takes this many heads in turn. Where rows are cut, it takes one."""
    program = tl.program_id(0)
    first = program % cuts.width * S.value_block
    head = (program // cuts.width * heads % S.heads).to(tl.int64)
    number = program // cuts.width * heads // S.heads
    row, index, segments = _locate(rows, number, cuts.span)
    entry, low = entry_of(rows, tl.minimum(row, rows.length - 1)), index * cuts.span
    opens, closes, resumes = index == 0, index == segments - 1, cuts.resumes != 0
    maps = first >= S.slices * S.value_block
    idle = tl.where(resumes, opens, tl.where(opens, maps, closes))
    return Segment(
        entry=entry,
        row=row,
        head=head,
        first=first,
        low=low,
        count=tl.minimum(tl.load(entry + NEW) - low, cuts.span),
        summary=_summary(cuts.summaries, number, head, first, S),
        idle=idle | (row >= rows.length),
        opens=opens,
        resumes=resumes,
        closes=closes,
        emits=opens | resumes,
        maps=maps,
    )


@triton.jit
def delta_chain(summaries: tl.tensor, rows: Args, span: tl.tensor, S: tl.constexpr) -> None:
    """Turn each B of a cut row into the state at its segment's end."""
    program = tl.program_id(0)
    values: tl.constexpr = S.slices * S.value_block
    blocks: tl.constexpr = values // CHAIN_BLOCK
    head, number = (program // blocks % S.heads).to(tl.int64), program // blocks // S.heads
    _, index, segments = _locate(rows, number, span)
    if index > 0:
        return
    first = program % blocks * CHAIN_BLOCK
    value, key = tl.arange(0, CHAIN_BLOCK)[:, None], tl.arange(0, S.key_block)[None, :]
    some: tl.constexpr = 4096 // S.key_block if S.key_block > 64 else S.key_block  # rows of M
    inner = tl.arange(0, some)
    for later in steps(number + 1, number + segments - 1):
        own = _summary(summaries, later, head, first, S) + value * S.key_block
        linear = _summary(summaries, later, head, values, S) + inner[:, None] * S.key_block + key
        state = real(tl.load(own + key), S)
        for low in tl.static_range(0, S.key_block, some):
            before = tl.load(own - summary_size(S) + low + inner[None, :])
            state = precise(before, tl.load(linear + low * S.key_block), state, S)
        tl.debug_barrier()  # every warp has read B
        tl.store(own + key, state)
        tl.debug_barrier()  # the next turn reads what other warps stored
