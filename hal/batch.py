"""The one description of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from torch import Tensor

from hal.errors import INT32_MAX, HalError, require_int
from hal.utils.fields import (
    Array,
    ByGroup,
    Ints,
    Table,
    as_ints,
    each_group,
    largest,
    pick,
    require_range,
    starts,
)
from hal.utils.tensors import to_device

Phase = Literal["fresh prefill", "cached prefill", "decode", "verify", "mixed"]
_NO_TRIPLES = np.zeros((0, 3), np.int64)


@dataclass(frozen=True, eq=False)
class Batch:
    """An entry per row; tokens are packed in row order. `Runtime.plan` checks the values.

    Fields are lists, arrays or CPU tensors. `pages`, `slots`, `sources` and `snapshots` may also
    be dicts by cache group. A row with `new == 0` is padding, and its other fields are ignored.
    After `open(device_lengths=True)`, `past`, `pages`, `slots` and `sources` may be integer
    tensors on the runtime's device.
    """

    past: Ints
    """Tokens of the sequence that are already computed."""
    new: Ints
    """Tokens to compute now."""
    pages: ByGroup[Table] | None = None
    """Token t lives in `pages[row][t // page_size]`. A shard's entries cover `ranks` pages."""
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
    """A bound on `past`: checked if that is on the host, and needed if it is on the device."""
    known_past: Ints | None = None
    """Beside a `past` on the device: each row's where the host knows it too, and -1 elsewhere."""
    bidirectional: Sequence[tuple[int, int, int]] | None = None
    """(row, start, end): in `bidirectional` layers, the tokens at these positions see each other.

    A step that runs any of them must run the last too. Other ranges have no effect on it.
    """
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

        Plan a part that continues a cut row with `after=` the step before it. A batch with
        `bidirectional` ranges is cut only between rows.
        """
        require_int("n", n)
        live = live_rows(without_past(self) if stays(self, self.past) else self)
        if self.keys is not None and cut_rows:
            raise HalError("a batch with `keys` splits only between rows: pass cut_rows=False")
        if not live.tokens:
            return [(self, slice(0, 0))]
        n = min(n, live.tokens)
        marks = np.arange(n + 1) * live.tokens // n
        if not cut_rows or len(bidirectional_ranges(self, live.total)):
            edges = np.append(live.start, live.tokens)
            above = np.searchsorted(edges, marks).clip(1)
            nearer = marks - edges[above - 1] <= edges[above] - marks
            marks = np.unique(edges[above - nearer])
        parts = [(_part(self, live, a, b), slice(a, b)) for a, b in pairwise(marks.tolist())]
        if len(parts) > 1:
            parts[0] = replace(parts[0][0], _whole=(self, marks)), parts[0][1]
        return parts


@dataclass(slots=True)
class Live:
    """The rows of a batch that are not padding."""

    total: int  # rows, padding included
    tokens: int
    longest: int  # the most new tokens of a row
    furthest: int  # the most past tokens of a row, as far as the host knows
    rows: Array  # their numbers in the batch
    start: Array  # their first packed tokens
    new: Array
    past: Array
    drafts: Array
    # If `past` is on the device: where each row's is in the lane's tables, and `past` is then 0. A
    # place of 0 marks a row whose `past` the host knows.
    past_places: Array | None = None
    # If the batch has bidirectional ranges: by packed token, how many later tokens it sees.
    ahead: Array | None = None

    @property
    def ends(self) -> Array:
        return np.add(self.past, self.new)

    def column(self, name: str, values: Any) -> Array:
        return as_ints(name, pick(name, values, self.rows, self.total))

    def snapshots(self, given: Any) -> Array:
        """[n, 3]: index among the live rows, position, slot."""
        if given is None or (isinstance(given, tuple) and not given):
            return _NO_TRIPLES
        found = as_ints("snapshots", given, axes=2)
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
    total, (rows,) = len(new), new.nonzero()
    if len(rows) < total:
        new = new[rows]
    past = as_ints("past", pick("past", batch.past, rows, total))
    if (longest := largest(new)) > INT32_MAX:
        require_range("new", new, INT32_MAX, "a count of tokens", rows)
    if (furthest := largest(past)) > INT32_MAX:
        require_range("past", past, INT32_MAX, "a count of tokens", rows)
    if batch.drafts is None:
        drafts = np.zeros(len(new), np.int64)
    else:
        drafts = as_ints("drafts", pick("drafts", batch.drafts, rows, total))
        require_range("drafts", drafts, INT32_MAX, "a count of tokens", rows)
    if longest > 1:
        start = starts(new)
        tokens = int(start[-1] + new[-1])
    else:
        start, tokens = rows if len(rows) == total else np.arange(len(rows)), len(rows)
    return Live(
        total=total,
        tokens=tokens,
        longest=longest,
        furthest=furthest,
        rows=rows,
        start=start,
        new=new,
        past=past,
        drafts=drafts,
    )


def without_past(batch: Batch) -> Batch:
    """With 0 for a `past` that the host does not know."""
    return replace(batch, past=np.zeros_like(as_ints("new", batch.new)), known_past=None)


def known_past(batch: Batch, live: Live) -> Array:
    """Of each live row, what the batch says that the host knows; -1 where it says nothing."""
    if batch.known_past is None:
        return np.full_like(live.new, -1)
    return live.column("known_past", batch.known_past).clip(-1)


def snapshot_rows(batch: Batch) -> Array:
    """The rows that have a snapshot in any group."""
    given = batch.snapshots
    each = given.values() if isinstance(given, Mapping) else [given]
    found = [as_ints("snapshots", x, axes=2)[:, :1] for x in each if x is not None and len(x)]
    return np.concatenate(found).ravel() if found else _NO_TRIPLES[:, 0]


def bidirectional_ranges(batch: Batch, rows: int) -> Array:
    """[n, 3]: row, start, end. The batch has that many rows, with its padding."""
    if batch.bidirectional is None:
        return _NO_TRIPLES
    found = as_ints("bidirectional", batch.bidirectional, axes=2)
    if not len(found):
        return found.reshape(0, 3)
    if found.shape[1] != 3:
        raise HalError(f"a bidirectional range is (row, start, end), not {found[0].tolist()}")
    require_range("a bidirectional range's row", found[:, 0], rows - 1, "the batch's rows", None)
    return found


def stays(batch: Batch, value: Any) -> bool:
    """Whether a field is a tensor to leave on its device. For the CPU, `max_past` says so."""
    return isinstance(value, Tensor) and (value.device.type != "cpu" or batch.max_past is not None)


def _part(batch: Batch, live: Live, begin: int, end: int) -> Batch:
    """The rows, or the pieces of rows, that hold the packed tokens begin..end."""
    inside = np.flatnonzero((live.start < end) & (live.start + live.new > begin))
    start, new, rows = live.start[inside], live.new[inside], live.rows[inside]
    before, after = (begin - start).clip(0), (start + new - end).clip(0)
    new = new - before - after

    def entries(name: str, values: Any) -> Any:
        if not stays(batch, values):
            found = pick(name, values, rows, live.total)
            return found if name == "pages" else as_ints(name, found).tolist()
        if values.shape[:1] != (live.total,):
            raise HalError(f"{name} has shape {list(values.shape)}, for {live.total} rows")
        return values[to_device(rows, values.device)]

    past = entries("past", batch.past)
    past[0] += int(before[0])
    slots = each_group(batch.slots, lambda values, _: entries("slots", values))

    def sources(values: Any, group: str | None) -> Any:
        own = slots.get(group) if isinstance(slots, Mapping) else slots
        found = entries("sources", values)
        if before[0] and own is not None:  # the part before has already forked
            if isinstance(own, Tensor) and not isinstance(found, Tensor):
                found = to_device(np.array(found), own.device)
            found[:1] = own[:1] if type(own) is type(found) else found.new_full((1,), own[0])
        return found

    known = live
    if stays(batch, batch.past) and len(snapshot_rows(batch)):
        if isinstance(batch.past, Tensor) and not batch.past.is_cpu:
            raise HalError("a batch with snapshots splits only with its past on the host")
        known = live_rows(batch)

    def snapshots(values: Any, _: str | None) -> Any:
        row_of, first = {int(at): row for row, at in enumerate(inside)}, known.past[inside] + before
        return [
            (row, position, slot)
            for at, position, slot in known.snapshots(values).tolist()
            if (row := row_of.get(at)) is not None
            and first[row] + (before[row] > 0) <= position <= first[row] + new[row]
        ]

    stated = known_past(batch, live)[inside]
    stated = np.where(stated < 0, -1, stated + before)

    own_row = {row: at for at, row in enumerate(rows.tolist())}
    every_range = bidirectional_ranges(batch, live.total).tolist()
    ranges = [(own_row[row], first, last) for row, first, last in every_range if row in own_row]

    given = batch.sources
    if isinstance(slots, Mapping) and given is not None and not isinstance(given, Mapping):
        given = dict.fromkeys(slots, given)
    return Batch(
        past,
        new.tolist(),
        each_group(batch.pages, lambda values, _: entries("pages", values)),
        slots,
        drafts=None if batch.drafts is None else (live.drafts[inside] - after).clip(0).tolist(),
        sources=each_group(given, sources),
        snapshots=each_group(batch.snapshots, snapshots),
        keys=None if batch.keys is None else entries("keys", batch.keys),
        max_past=None
        if batch.max_past is None
        else require_int("max_past", batch.max_past, 0) + int(before[0]),
        known_past=None if batch.known_past is None else stated.tolist(),
        bidirectional=ranges or None,
        _cut=batch._cut or bool(before.any() or after.any()),
    )
