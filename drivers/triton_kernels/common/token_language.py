"""Device functions that find a token's row, for kernels in which a program owns one token."""

from typing import Any, NamedTuple

import triton.language as tl

from .language import KEYS, NEW, PACKED, PAST, START, Args, entry_of, inline, steps

SCANNED_ROWS = tl.constexpr(256)


class Token(NamedTuple):
    exists: Any  # a bucket has spare ones
    at: Any  # in the call's tensors
    position: Any
    pages: Any  # the address of its sequence's page table


@inline
def row_of(rows: Args, number: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The row that has the token with this number, when the rows are laid end to end.

    `lanes` is a range from 0, which Gluon makes in another way.
    """
    begun = lanes * 0
    for low in steps(0, rows.length, lanes.shape[0]):
        row = low + lanes
        packed = tl.load(entry_of(rows, row) + PACKED, row < rows.length, 2**31 - 1)
        begun += (packed <= number).to(tl.int32)
    return tl.sum(begun, 0) - 1


@inline
def token_of(rows: Args, row: tl.tensor, number: tl.tensor) -> Args:
    entry = entry_of(rows, row)
    index = number - tl.load(entry + PACKED)
    return Token(
        index < tl.load(entry + NEW),
        (tl.load(entry + START) + index).to(tl.int64),
        tl.load(entry + PAST) + index,
        rows.base + tl.load(entry + KEYS),
    )


@inline
def find_token(rows: Args, number: tl.tensor) -> Args:
    return token_of(rows, row_of(rows, number, tl.arange(0, SCANNED_ROWS)), number)
