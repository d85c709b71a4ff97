"""The one description of a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from hal.errors import INT32_MAX, HalError, require_int
from hal.fields import Array, ByGroup, Ints, Table, as_ints, pick, require_range, starts

Phase = Literal["fresh prefill", "cached prefill", "decode", "verify", "mixed"]


@dataclass(frozen=True, eq=False)
class Batch:
    """An entry per row; tokens are packed in row order. `Runtime.plan` checks the values.

    Fields are lists, arrays or CPU tensors. `pages`, `slots`, `sources` and `snapshots` may also
    be dicts by cache group. A row with `new == 0` is padding, and its other fields are ignored.
    """

    past: Ints
    """Tokens of the sequence that are already computed."""
    new: Ints
    """Tokens to compute now."""
    pages: ByGroup[Table] | None = None
    """Token t lives in `pages[row][t // page_size]`."""
    slots: ByGroup[Ints] | None = None
    """Where the row's recurrent state is kept."""
    _: KW_ONLY
    drafts: Ints | None = None
    """How many of the sequence's last tokens may still be withdrawn after this step."""
    sources: ByGroup[Ints] | None = None
    """The slot to start from, by default the row's own. Another slot is only read."""
    snapshots: ByGroup[Sequence[tuple[int, int, int]]] = ()
    """(row, position, slot): also leave the state after `position` tokens in that slot."""
    keys: Ints | None = None
    """Key counts for `RaggedAttention`, by default `new`."""
    max_past: int | None = None
    """A bound on `past`, which `plan` holds the rows to."""
    _cut: bool = field(default=False, repr=False)  # `split` cut one of these rows
    # On the first part of a split: the whole batch, and the token at which each part starts.
    _whole: tuple[Batch, Array] | None = field(default=None, repr=False)

    @property
    def phase(self) -> Phase:
        """What the rows have in common. It is a name only: no result depends on it."""
        live = live_rows(self)
        fresh = live.past == 0
        stepping = ~fresh & (live.new <= 1 + live.drafts)
        if stepping.all():
            return "verify" if live.drafts.any() else "decode"
        if stepping.any():
            return "mixed"
        return "fresh prefill" if fresh.all() else "cached prefill"

    def split(self, n: int, cut_rows: bool = True) -> list[tuple[Batch, slice]]:
        """Up to n (batch, token slice) pairs with near-equal token counts, less padding rows.

        Plan a part that continues a cut row with `after=` the step before it.
        """
        require_int("n", n)
        live = live_rows(self)
        if self.keys is not None and cut_rows:
            raise HalError("a batch with `keys` splits only between rows: pass cut_rows=False")
        if not live.tokens:
            return [(self, slice(0, 0))]
        n = min(n, live.tokens)
        marks = np.arange(n + 1) * live.tokens // n
        if not cut_rows:
            edges = np.append(live.start, live.tokens)
            above = np.searchsorted(edges, marks).clip(1)
            nearer = marks - edges[above - 1] <= edges[above] - marks
            marks = np.unique(edges[above - nearer])
        parts = [(_part(self, live, a, b), slice(a, b)) for a, b in pairwise(marks.tolist())]
        if len(parts) > 1:
            parts[0] = replace(parts[0][0], _whole=(self, marks)), parts[0][1]
        return parts


class Live(NamedTuple):
    """The rows of a batch that are not padding."""

    total: int  # rows, padding included
    tokens: int
    rows: Array  # their numbers in the batch
    start: Array  # their first packed tokens
    new: Array
    past: Array
    drafts: Array

    def column(self, name: str, values: Any) -> Array:
        return as_ints(name, pick(name, values, self.rows, self.total))

    def snapshots(self, given: Any) -> Array:
        """[n, 3]: index among the live rows, position, slot."""
        found = as_ints("snapshots", () if given is None else given, axes=2)
        if not len(found):
            return found.reshape(0, 3)
        if found.shape[1] != 3:
            raise HalError(f"a snapshot is (row, position, slot), not {found[0].tolist()}")
        require_range("a snapshot's row", found[:, 0], self.total - 1, "the batch's rows", None)
        found = found[np.isin(found[:, 0], self.rows)]
        found[:, 0] = np.searchsorted(self.rows, found[:, 0])
        for at, position, _ in found.tolist():
            first, last = self.past[at], self.past[at] + self.new[at]
            if not first <= position <= last:
                raise HalError(
                    f"row {self.rows[at]}: a snapshot's position is {position}, and must be from "
                    f"{first} (past) to {last} (past + new)"
                )
        return found


def live_rows(batch: Batch) -> Live:
    new = as_ints("new", batch.new)
    total, rows = len(new), np.flatnonzero(new)
    new = new[rows]
    past = as_ints("past", pick("past", batch.past, rows, total))
    drafts = np.zeros_like(new)
    if batch.drafts is not None:
        drafts = as_ints("drafts", pick("drafts", batch.drafts, rows, total))
    for name, values in ("new", new), ("past", past), ("drafts", drafts):
        require_range(name, values, INT32_MAX, "a count of tokens", rows)
    return Live(total, int(new.sum()), rows, starts(new), new, past, drafts)


def _each_group(value: Any, change: Callable[[Any, str | None], Any]) -> Any:
    if isinstance(value, Mapping):
        return {group: change(entry, group) for group, entry in value.items()}
    return None if value is None else change(value, None)


def _part(batch: Batch, live: Live, begin: int, end: int) -> Batch:
    """The rows, or the pieces of rows, that hold the packed tokens begin..end."""
    inside = np.flatnonzero((live.start < end) & (live.start + live.new > begin))
    start, new = live.start[inside], live.new[inside]
    before, after = (begin - start).clip(0), (start + new - end).clip(0)
    past, new = live.past[inside] + before, new - before - after

    def column(name: str, values: Any) -> Any:
        return live.column(name, values)[inside].tolist()

    def tables(values: Any, _: str | None) -> Any:
        return pick("pages", values, live.rows[inside], live.total)

    slots = _each_group(batch.slots, lambda values, _: column("slots", values))

    def sources(values: Any, group: str | None) -> Any:
        own = slots.get(group) if isinstance(slots, Mapping) else slots
        found = column("sources", values)
        if before[0] and own is not None:  # the part before has already forked
            found[0] = own[0]
        return found

    def snapshots(values: Any, _: str | None) -> Any:
        row_of = {int(at): row for row, at in enumerate(inside)}
        return [
            (row, position, slot)
            for at, position, slot in live.snapshots(values).tolist()
            if (row := row_of.get(at)) is not None
            and past[row] + (before[row] > 0) <= position <= past[row] + new[row]
        ]

    given = batch.sources
    if isinstance(slots, Mapping) and given is not None and not isinstance(given, Mapping):
        given = dict.fromkeys(slots, given)
    return Batch(
        past.tolist(),
        new.tolist(),
        _each_group(batch.pages, tables),
        slots,
        drafts=None if batch.drafts is None else (live.drafts[inside] - after).clip(0).tolist(),
        sources=_each_group(given, sources),
        snapshots=_each_group(batch.snapshots, snapshots),
        keys=None if batch.keys is None else column("keys", batch.keys),
        max_past=None
        if batch.max_past is None
        else require_int("max_past", batch.max_past, 0) + int(before[0]),
        _cut=batch._cut or bool(before.any() or after.any()),
    )
