"""A slot's span: the lengths that its sequence may continue from.

It is a part of the slot, so that a byte copy stays valid. A cell is an int32 that holds
`length << 6 | drafts`, which keeps the length modulo 2^26. Every tile of the state has a cell with
the same value, so that programs which own different tiles share none.

These functions take integers or int64 tensors alike.
"""

from typing import TypeVar

from torch import Tensor

SPAN = "span"
DRAFT_BITS = 6
DRAFT_MASK, LENGTH_MASK = (1 << DRAFT_BITS) - 1, (1 << 32 - DRAFT_BITS) - 1

N = TypeVar("N", int, Tensor)


def span_after(length: N, drafts: N) -> N:
    """Narrow it to int32 to store it."""
    return (length << DRAFT_BITS) | drafts


def drafts_of(span: N) -> N:
    return span & DRAFT_MASK


def withdrawn(span: N, past: N) -> N:
    """How many tokens a row takes back by stating this `past`. Too long a one gives millions."""
    return ((span >> DRAFT_BITS) - past) & LENGTH_MASK


def continues(span: N, past: N, new: N, drafts: N) -> N:
    """Whether a row withdraws only drafts, and calls no settled token a draft again."""
    left = drafts_of(span) - withdrawn(span, past)
    return (past == 0) | ((left >= 0) & (drafts <= left + new))
