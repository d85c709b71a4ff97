"""Reading an engine's token ids, and the rows of a step."""

from array import array
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Listed
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hal.batch import Batch, bidirectional_ranges
from hal.errors import INT32_MAX, HalError, require_int
from hal.limits import Limits
from hal.pool.sequences import Sequence
from hal.utils.fields import Array, Ints, as_ints, on_host, require_range

NewTokens: TypeAlias = Ints | Listed[int | None]
Row: TypeAlias = tuple[Sequence, NewTokens] | tuple[Sequence, NewTokens, int]
ROW_FORM = "a row is (sequence, token ids) or (sequence, token ids, drafts)"


class Rows(NamedTuple):
    """The columns of a step's rows."""

    sequences: Listed[Any]
    tokens: Array  # int32, packed
    new: Array
    drafts: Array | None
    unknown: Mapping[int, list[int]]  # by row, which of its new tokens have no id yet
    numbers: Array  # of the rows as they were given
    bidirectional: list[tuple[int, int, int]] | None

    def without_empty(self) -> "Rows":
        kept = np.flatnonzero(self.new).tolist()
        return Rows(
            sequences=[self.sequences[at] for at in kept],
            tokens=self.tokens,
            new=self.new[kept],
            drafts=None if self.drafts is None else self.drafts[kept],
            unknown={row: self.unknown[at] for row, at in enumerate(kept) if at in self.unknown},
            numbers=self.numbers[kept],
            bidirectional=self.bidirectional
            and [
                (kept.index(at), start, end) for at, start, end in self.bidirectional if at in kept
            ],
        )


def read_tokens(name: str, values: Any, most: int, limit: str) -> "array[int]":
    if getattr(values, "is_cpu", True) is False:
        raise HalError(
            f"{name} is on {values.device}, and token ids must be on the host. In a step, give "
            "None for each that is not there yet, and its id to pool.resolve later"
        )
    values = on_host(name, values)
    if len(values) > most:
        raise HalError(f"{name} has {len(values)} tokens, and the most is {most} ({limit})")
    ids = as_ints(name, values)
    require_range(f"a token id of {name}", ids, INT32_MAX, "an int32", None)
    return array("i", ids.astype(np.int32).tobytes())


def read_rows(rows: Iterable[Row], bidirectional: Any, limits: Limits) -> Rows:
    try:
        listed: list[Any] = list(rows)
        widths = set(map(len, listed))
        sequences = [row[0] for row in listed]
        tokens = [row[1] for row in listed]
    except (TypeError, LookupError):
        raise HalError(f"plan takes a list of rows, and {ROW_FORM}, not {rows!r:.80}") from None
    if len(listed) > limits.rows:
        raise HalError(f"the step has {len(listed)} rows, and limits.rows is {limits.rows}")
    if not widths <= {2, 3}:
        raise HalError(f"{ROW_FORM}, not {min(widths - {2, 3})} values")
    if len(widths) > 1:
        listed = [row if len(row) == 3 else (*row, 0) for row in listed]

    unknown: dict[int, list[int]] = {}
    if (packed := _pack_lists(tokens)) is None:
        tokens = [_read_row(at, given, limits, unknown) for at, given in enumerate(tokens)]
        packed = np.frombuffer(b"".join(tokens), np.int32)
    new = np.fromiter(map(len, tokens), np.int64, len(tokens))
    return Rows(
        sequences=sequences,
        tokens=packed,
        new=new,
        drafts=_read_drafts([row[2] for row in listed]) if 3 in widths else None,
        unknown=unknown,
        numbers=np.arange(len(new)),
        bidirectional=None if bidirectional is None else _read_ranges(bidirectional, len(new)),
    )


def _pack_lists(tokens: Listed[Any]) -> Array | None:
    """The usual case, without a loop in Python: lists of valid ids."""
    if set(map(type, tokens)) != {list}:
        return None
    ids = array("I")
    try:
        ids.fromlist(reduce(iadd, tokens, []))
    except (TypeError, OverflowError):
        return None
    packed = np.frombuffer(ids, np.int32)
    return packed if len(packed) and packed.item(packed.argmin()) >= 0 else None


def _read_row(row: int, given: Any, limits: Limits, unknown: dict[int, list[int]]) -> "array[int]":
    if isinstance(given, list | tuple):
        if places := [at for at, token in enumerate(given) if token is None]:
            unknown[row] = places
            given = [0 if token is None else token for token in given]
        if all(type(token) is int and 0 <= token <= INT32_MAX for token in given):
            return array("i", given)
    return read_tokens(f"row {row}", given, limits.tokens, "limits.tokens")


def _read_ranges(given: Any, rows: int) -> list[tuple[int, int, int]]:
    listed = list(given) if isinstance(given, Iterable) else given
    found = bidirectional_ranges(Batch(past=(), new=(), bidirectional=listed), rows)
    return [(row, start, end) for row, start, end in found.tolist()]


def _read_drafts(drafts: Listed[Any]) -> Array:
    try:
        return np.frombuffer(array("q", drafts), np.int64)
    except (TypeError, OverflowError):
        return np.array([require_int(f"row {row}: drafts", d, 0) for row, d in enumerate(drafts)])
