"""Refusing a batch whose values pass a limit or would corrupt a cache."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hal.batch import Batch, Live, known_past, live_rows
from hal.cache.groups import Group
from hal.errors import HalError, require_int
from hal.limits import Bucket, Limits
from hal.utils.fields import (
    Array,
    as_ints,
    first_repeat,
    for_group,
    largest,
    on_host,
    pick,
    require_range,
    spans,
    starts,
)

SPARSEST = 8  # entries of a page table for each that is reached, up to which it is copied whole
PAGE_TYPES: dict[Any, Any] = {np.dtype(f"i{size}"): np.dtype(f"u{size}") for size in (4, 8)}


class Pages(NamedTuple):
    """The pages that the rows can reach: entry i of a row's table is `listed.flat[base[row] + i]`.

    With nothing listed, the tables are on the device, and `base` gives their places in the lane.
    """

    listed: Array | None
    base: Array
    shifts: Array | None = None  # of each row's last page: its number, less its entry


class Slots(NamedTuple):
    own: Array
    sources: Array
    snapshots: Array  # [n, 3]: live row, position, slot
    # For a field that is on the device: its places in the lane's tables. The field is then 0 here.
    own_places: Array | None = None
    source_places: Array | None = None


Admitted: TypeAlias = tuple[Live, dict[Group, Pages], dict[Group, Slots]]


def admit(batch: Batch, limits: Limits, bucket: Bucket | None, exact: bool = True) -> Live:
    """Unless `exact`, the rows' true `past` may be more than the batch says."""
    _require_at_most("rows", len(on_host("new", batch.new)), "limits.rows", limits.rows)
    live = live_rows(batch)
    _require_at_most("tokens", live.tokens, "limits.tokens", limits.tokens)
    if live.furthest + live.longest > limits.context:
        require_range("past + new", live.ends, limits.context, "limits.context", live.rows)
    if batch.drafts is not None:
        ends = live.ends
        require_range("drafts", live.drafts, limits.drafts, "limits.drafts", live.rows)
        if exact and (too_many := live.drafts > ends).any():
            at = too_many.argmax()
            raise HalError(
                f"row {live.rows[at]}: drafts is {live.drafts[at]}, and the sequence has only "
                f"{ends[at]} tokens"
            )
    if batch.max_past is not None:
        most = require_int("max_past", batch.max_past, 0)
        require_range("past", live.past, most, "max_past", live.rows)
    if batch.known_past is not None:
        known = known_past(batch, live)
        if (wrong := (known >= 0) & (known != live.past)).any():
            at = wrong.argmax()
            raise HalError(
                f"row {live.rows[at]}: known_past is {known[at]}, and past is {live.past[at]}"
            )
    if bucket is not None:
        _require_at_most("rows", len(live.rows), "bucket.rows", bucket.rows)
        _require_at_most("tokens", live.tokens, "bucket.tokens", bucket.tokens)
        if live.longest > bucket.max_new:
            require_range("new", live.new, bucket.max_new, "bucket.max_new", live.rows)
    return live


def admit_keys(batch: Batch, live: Live, limits: Limits, most: int) -> tuple[Array, int]:
    """Each row's keys for ragged attention, and their sum."""
    keys, total = live.new, live.tokens
    if batch.keys is not None:
        keys = live.column("keys", batch.keys)
        require_range("keys", keys, limits.context, "limits.context", live.rows)
        total = int(keys.sum())
    _require_at_most("keys", total, "the most that k and v can hold", most)
    return keys, total


def admit_whole(
    batch: Batch, marks: Array, chosen: Sequence[Group], groups: Mapping[str, Group]
) -> None:
    """Refuse a batch whose parts, though each is valid alone, would not add up to it."""
    live = live_rows(batch)
    for group in chosen:
        if group.paged:
            admit_pages(batch, live, group, groups, True, marks)
        else:
            admit_slots(batch, live, group, groups, True)


def admit_pages(
    batch: Batch,
    live: Live,
    group: Group,
    groups: Mapping[str, Group],
    check: bool,
    marks: Array | None = None,
) -> Pages:
    """`marks` are the tokens at which the batch is split."""
    if not live.tokens:
        return Pages(live.new, live.new)
    table = pick("pages", needed("pages", batch.pages, group, groups), live.rows, live.total)
    size = group.virtual_page_size
    final = (live.past if live.longest == 1 else live.ends - 1) // size
    whole = group.window is None and marks is None
    if whole and (pages := _dense(table, live, final, group, check)):
        return pages
    last = final + 1
    first = group.first_reached(live.past) // size
    counts = last - first
    flat, base = _reachable(table, first, last, live, group), starts(counts) - first
    if check:
        owner = np.repeat(live.rows, counts)
        require_range("a page", flat, group.count - 1, f"{group.name!r} has {group.count}", owner)
        written = spans(base + live.past // size, last - live.past // size)
        _require_one_writer(group, flat[written], owner[written])
        writer = np.zeros(group.count, np.int32)  # by page; rows count from 1
        writer[flat[written]] = owner[written] + 1
        writers = writer[flat] - 1
        _require_no_alias(group, flat, owner, writers, written)
        if marks is not None:
            _require_writers_first(group, flat, owner, writers, live, marks)
    return Pages(flat, base)


def _dense(table: Any, live: Live, final: Array, group: Group, check: bool) -> Pages | None:
    """The columns that the rows reach, if they are quicker to copy than to pick from."""
    if not (isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype in PAGE_TYPES):
        return None
    width, rows = largest(final) + 1, len(final)
    if width > table.shape[1] or width * rows > SPARSEST * (int(np.add.reduce(final)) + rows):
        return None
    block, base = table[:, :width], np.arange(0, rows * width, width)
    if not check:
        return Pages(block, base)
    written = _plainly_written(block, base, live, final, group)
    return None if written is None else Pages(block, base, written - final)


def _plainly_written(
    block: Array, base: Array, live: Live, final: Array, group: Group
) -> Array | None:
    """A quick check of rows that each write one page or two: their last pages, if all is well.

    None leaves it to the full check.
    """
    if live.longest > (size := group.virtual_page_size):
        return None
    flat, last, edges = block.ravel(), base + final, base.repeat(2)
    np.add(last, 1, edges[1::2])  # each row's reach, and then the entries up to the next row
    unsigned = flat[: edges[-1]].view(PAGE_TYPES[block.dtype])  # a negative page is too high
    reached = np.maximum.reduceat(unsigned, edges[:-1])[::2]
    if reached.item(reached.argmax()) >= group.count:
        return None
    written = every = flat.take(last)
    if not _first_listed_at(block, written, final):
        return None
    if live.longest > 1 and len(both := np.flatnonzero(live.past // size != final)):
        earlier = flat.take(last[both] - 1)
        if not _first_listed_at(block[both], earlier, final[both] - 1):
            return None
        every = np.concatenate([written, earlier])
    return None if len(first_repeat(every)) else written


def _first_listed_at(block: Array, pages: Array, entries: Array) -> bool:
    """Whether each row's page, which is at that entry, is at none before it."""
    found = block == pages[:, None]
    return np.count_nonzero(found) == len(block) or not (found.argmax(1) != entries).any()


def admit_slots(
    batch: Batch, live: Live, group: Group, groups: Mapping[str, Group], check: bool
) -> Slots:
    snapshots = live.snapshots(for_group("snapshots", batch.snapshots, group.name, groups))
    if not live.tokens:
        return Slots(live.new, live.new, snapshots)
    own = live.column("slots", needed("slots", batch.slots, group, groups))
    given = for_group("sources", batch.sources, group.name, groups)
    sources = own if given is None else live.column("sources", given)
    if check:
        written, writers, limit = own, live.rows, f"{group.name!r} has {group.count}"
        if len(snapshots):
            written = np.concatenate([own, snapshots[:, 2]])
            writers = np.concatenate([live.rows, live.rows[snapshots[:, 0]]])
        require_range("a slot", written, group.count - 1, limit, writers)
        _require_one_writer(group, written, writers)
        if given is not None:
            require_range("the source", sources, group.count - 1, limit, live.rows)
            if (overwritten := (sources != own) & np.isin(sources, written)).any():
                at = overwritten.argmax()
                raise HalError(
                    f"row {live.rows[at]}: its source, slot {sources[at]}, is written by row "
                    f"{writers[written == sources[at]][0]} in the same step"
                )
    return Slots(own, sources, snapshots)


def admit_state(
    group: Group, live: Live, slots: Slots, limits: Limits, bucket: Bucket | None
) -> None:
    """Refuse snapshots and drafts that the step has no room for."""
    if count := len(slots.snapshots):
        _require_at_most("snapshots", count, "limits.tokens", limits.tokens)
        if bucket is not None:
            _require_at_most("snapshots", count, "bucket.snapshots", bucket.snapshots)
            if len(twice := first_repeat(slots.snapshots[:, 0])):
                row = live.rows[slots.snapshots[twice[0], 0]]
                raise HalError(f"row {row} has {len(twice)} snapshots, and a bucket allows it 1")
    if group.bare and live.drafts.any():
        raise HalError(
            f"the batch has {live.drafts.max()} drafts, and layer {group.bare!r} is bound to a "
            "bare state, which allows 0"
        )


def needed(name: str, value: Any, group: Group, groups: Mapping[str, Group]) -> Any:
    found = for_group(name, value, group.name, groups)
    if found is None:
        raise HalError(f"the batch has no {name} for cache group {group.name!r}")
    return found


def _require_at_most(what: str, count: int, limit: str, most: int) -> None:
    if count > most:
        raise HalError(f"the batch has {count} {what}, and {limit} is {most}")


def require_enough_pages(live: Live, group: Group, given: Array) -> None:
    ends, size = live.ends, group.virtual_page_size
    if (too_few := given * size < ends).any():
        at = too_few.argmax()
        raise HalError(
            f"row {live.rows[at]}: {ends[at]} tokens need {-(-ends[at] // size)} pages "
            f"of {size} in {group.name!r}, and it has {given[at]}"
        )


def _reachable(table: Any, first: Array, last: Array, live: Live, group: Group) -> Array:
    """Entries first..last of each row, joined. The others may hold anything, and are not read."""
    rectangle = isinstance(table, np.ndarray) and table.ndim == 2
    if not rectangle:
        table = [on_host("each row of pages", row) for row in table]
    given = np.full_like(last, table.shape[1]) if rectangle else np.array([len(r) for r in table])
    require_enough_pages(live, group, given)
    if rectangle:
        row = np.repeat(np.arange(len(last)), last - first)
        return as_ints("pages", table[row, spans(first, last - first)])
    rows = zip(table, first.tolist(), last.tolist())
    return as_ints("pages", list(chain.from_iterable(row[a:b] for row, a, b in rows)))


def _require_one_writer(group: Group, written: Array, writers: Array) -> None:
    if len(twice := first_repeat(written)):
        raise HalError(
            f"{group.unit} {written[twice[0]]} of {group.name!r} is written twice, by row "
            f"{writers[twice[0]]} and by row {writers[twice[1]]}"
        )


def _require_no_alias(
    group: Group, flat: Array, owner: Array, writers: Array, written: Array
) -> None:
    """A row may read a page that another writes, but not find its own history in one it writes."""
    own = writers == owner
    if np.count_nonzero(own) > len(written):
        own[written] = False
        at = own.argmax()
        raise HalError(f"row {owner[at]} lists page {flat[at]} of {group.name!r} twice")


def _require_writers_first(
    group: Group, flat: Array, owner: Array, writers: Array, live: Live, marks: Array
) -> None:
    later = np.flatnonzero(writers > owner)
    reader, writer = (np.searchsorted(live.rows, rows[later]) for rows in (owner, writers))
    reads = np.searchsorted(marks, live.start[reader], "right")
    writes = np.searchsorted(marks, live.start[writer] + live.new[writer] - 1, "right")
    if len(too_early := later[writes > reads]):
        at = too_early[0]
        raise HalError(
            f"row {owner[at]} reads page {flat[at]} of {group.name!r}, which row {writers[at]} "
            "writes in a later part of the split: put the writer first"
        )
