"""Device functions that hold a row to its source's span, as `hal.ops.span` defines it.

A program reads and writes only the cells of its own tile, so none meets another's write. It gives
a refused row NaN, and leaves the row's slot alone.
"""

import triton.language as tl

from hal import plugins

from .language import KEYS, PAST, SOURCE, Args, inline, when

DRAFT_BITS = tl.constexpr(plugins.DRAFT_BITS)


@inline
def load_span(cell: tl.tensor, live: tl.tensor, checks: Args) -> tl.tensor:
    return tl.load(cell, when(checks.spanned != 0, live), 0)


@inline
def continues(
    span: tl.tensor, past: tl.tensor, new: tl.tensor, drafts: tl.tensor, checks: Args
) -> tl.tensor:
    withdrawn = ((span >> DRAFT_BITS) - past) & (2 ** (32 - DRAFT_BITS) - 1)
    left = (span & (2**DRAFT_BITS - 1)) - withdrawn
    return when(checks.spanned != 0, (past != 0) & ((left < 0) | (drafts > left + new))) == 0


@inline
def unmarked(entry: tl.tensor, live: tl.tensor, rows: Args, checks: Args) -> tl.tensor:
    """Whether no earlier piece of the row was refused."""
    linked = when(checks.linked != 0, live)
    return tl.load(rows.base + tl.load(entry + KEYS, linked, 0), linked, 0) == 0


@inline
def admits_row(span: tl.tensor, row: Args, entry: tl.tensor, rows: Args, checks: Args) -> tl.tensor:
    """Both, for a row that `load_entry` gave."""
    new, past, drafts, _, _, _ = row
    return continues(span, past, new, drafts, checks) & unmarked(entry, past != 0, rows, checks)


@inline
def report(entry: tl.tensor, refused: tl.tensor, rows: Args, checks: Args) -> None:
    """Tell the host and the row's later pieces, unless an earlier piece has."""
    first = refused & unmarked(entry, refused, rows, checks)
    fault = (tl.load(entry + PAST).to(tl.int64) << 32) + tl.load(entry + SOURCE) + 1
    tl.store(checks.fault + fault * 0, fault, first)
    tl.store(rows.base + tl.load(entry + KEYS), 1, when(checks.linked != 0, first))


@inline
def store_span(
    cells: tl.tensor, length: tl.tensor, drafts: tl.tensor, mask: tl.tensor, checks: Args
) -> None:
    """Only after a barrier, so that every warp has read the old one."""
    tl.store(cells, (length << DRAFT_BITS) | drafts, when(checks.spanned != 0, mask))
