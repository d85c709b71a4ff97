"""All of a pool's bookkeeping. It runs without tensors, so a long trace replays in seconds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hal.batch import Batch
from hal.cache.groups import Group
from hal.errors import HalError, OutOfCache, require_int
from hal.limits import Bucket, Limits
from hal.pool.prefixes import Hit
from hal.pool.sequences import Record, Sequence, Status, reach
from hal.pool.steps import Progress, S, Steps, unfinished_reason
from hal.pool.stops import choose_stops, last_stop
from hal.pool.store import Ids, Store, Use
from hal.pool.tokens import Row, Rows, read_rows, read_tokens
from hal.pool.tree import TOKEN
from hal.utils.fields import Array, Ints, first_repeat


@dataclass(frozen=True)
class PoolStats:
    """`pages + states + cached + free` is `memory`. What several share is counted once."""

    memory: int
    pages: int
    """Bytes that running sequences hold, like `states`."""
    states: int
    cached: int
    """Bytes that only the prefix cache holds."""
    free: int
    """With the padding between units, which is why it never quite reaches 0."""
    host_memory: int
    suspended: int
    """Bytes of the host's memory, like `host_cached`."""
    host_cached: int
    sequences: int
    """Those that are not released."""
    prefixes: int
    """Entries of the cache, in both memories."""
    prompt_tokens: int
    """Of the prompts that were looked up in the cache."""
    hit_tokens: int
    evictions: int
    """Entries that had to leave the device."""
    moved: int
    """Bytes that were copied to hand a frame to another cache group."""


def peak_units(groups: Iterable[Group], limits: Limits, length: int) -> dict[Group, int]:
    """The most that a sequence holds on its way to this length."""
    in_a_step = limits.tokens + limits.drafts
    return {group: group.held_by_a_sequence(length, in_a_step) for group in groups}


class Manager:
    """`hal.Pool` describes the methods."""

    def __init__(self, store: Store, limits: Limits, close: Callable[[Any], None]) -> None:
        self.store, self._limits = store, limits
        self.steps = Steps(store, limits, close)
        self.memory = self.steps.memory
        self._prefixes, self._tables = self.memory.prefixes, self.memory.tables
        self._records: set[Record] = set()  # of those that are not released
        self._identity = object()  # so that a sequence does not keep the memory alive
        self._prompt_tokens = self._hit_tokens = 0
        self._next_step = {
            group: limits.tokens // group.virtual_page_size + 1 if group.paged else 2
            for group in store.layout.grids
        }

    def admit(self, prompt: Ints, salt: bytes = b"", cache: bool = True) -> Sequence:
        if not isinstance(salt, bytes):
            raise HalError(f"salt must be bytes, not {type(salt).__name__}")
        if not isinstance(cache, bool):
            raise HalError(f"cache must be True or False, not {cache!r:.80}")
        tokens = read_tokens("the prompt", prompt, self._limits.context, "limits.context")
        if not tokens:
            raise HalError("the prompt has no tokens")
        self.steps.close_finished()
        usable = tokens.tobytes()[:-TOKEN]  # the last token must run, to give logits
        hit, seen = self._prefixes.match(salt, usable) if cache else (None, 0)
        length = hit.length if hit else 0
        # A conversation that has had many turns is likely to have more.
        hits = hit.entry.hits + 1 if hit and 2 * length > len(tokens) else 0
        ids = self._start_from(hit) if hit else self._start_empty()

        record = Record(self._identity, salt if cache else None, tokens[:length])
        record.hits = hits
        self.memory.seat(record, ids, settled=length)
        if cache:
            self._prompt_tokens += len(tokens)
            self._hit_tokens += length
            choose_stops(self._prefixes, record, salt, usable, seen)
            self.steps.watch(record)
        return self._handle(record)

    def plan(
        self,
        rows: Iterable[Row],
        submit: Callable[[Batch], S],
        *,
        lane: int = 0,
        after: Progress | None = None,
        bucket: Bucket | None = None,
        bidirectional: Iterable[tuple[int, int, int]] | None = None,
    ) -> S:
        lane = require_int("lane", lane, 0, self._limits.lanes - 1)
        given = read_rows(rows, bidirectional, self._limits)
        places = self._running_rows(given)
        if np.count_nonzero(given.new) < len(places):  # rows without tokens do nothing
            places, given = places[given.new > 0], given.without_empty()
        step = self.steps.plan(places, given, submit, lane=lane, after=after, bucket=bucket)
        if self.store.host.count:
            self.memory.evict_ahead(self._next_step)
        return step

    def withdraw(self, sequence: Sequence, count: int) -> None:
        record = self.idle(sequence, "running")
        count, row = require_int("count", count, 0), record.row
        length = record.length - count
        if length < (settled := int(self._tables.settled[row])):
            drafts = record.length - settled
            raise HalError(f"cannot withdraw {count} tokens: the sequence has {drafts} drafts")
        del record.tokens[length:]
        while record.unknown and record.unknown[-1] >= length:
            record.unknown.pop()
        self._tables.length[row] = length

    def resolve(self, sequence: Sequence, tokens: Ints) -> None:
        record = self.record(sequence, "running", "suspended")
        limit = "those that were planned as None"
        ids = read_tokens("tokens", tokens, len(record.unknown), limit)
        for position, token in zip(record.unknown, ids):
            record.tokens[position] = token
        del record.unknown[: len(ids)]

    def fork(self, sequence: Sequence) -> Sequence:
        parent = self.idle(sequence, "running")
        self.steps.close_finished()
        settled = int(self._tables.settled[parent.row])
        ids = self.memory.reached(parent.row, settled, parent.length)
        self.store.hold(ids, Use.RUNNING)
        try:
            own = self.memory.unshare(ids, settled)
        except OutOfCache:
            self.store.drop(ids, Use.RUNNING)
            raise
        record = Record(self._identity, parent.salt, parent.tokens[:])
        record.unknown, record.stops = list(parent.unknown), list(parent.stops)
        record.causal = parent.causal
        self.memory.seat(record, own, settled)
        self.steps.watch(record)
        return self._handle(record)

    def suspend(self, sequence: Sequence) -> None:
        record, host = self.idle(sequence, "running"), self.store.host
        settled = int(self._tables.settled[record.row])
        ids = self.memory.reached(record.row, settled, record.length)
        if not self._prefixes.make_host_room(ids):
            size = self.store.layout.bytes({group: len(some) for group, some in ids.items()})
            raise OutOfCache(
                f"the sequence has {size} bytes, host_memory is {host.memory}, and suspended "
                f"sequences hold {host.needed(self.store.suspended) * host.size} of it: "
                "release the sequence instead"
            )
        self.store.hold(ids, Use.SUSPENDED)
        self.memory.unseat(record)
        record.status, record.parked = "suspended", (ids, settled)

    def resume(self, sequence: Sequence) -> None:
        record = self.record(sequence, "suspended")
        assert record.parked is not None
        ids, settled = record.parked
        self.steps.close_finished()
        self.memory.acquire(ids)
        self.store.drop(ids, Use.SUSPENDED)
        self.memory.seat(record, ids, settled)
        self.steps.watch(record)
        record.status, record.parked = "running", None

    def release(self, sequence: Sequence) -> None:
        record = self.record(sequence, "running", "suspended", "failed")
        if record.parked is None:
            self.steps.release(record)
        else:
            ids, settled = record.parked
            end = last_stop(self._prefixes, record, settled)
            self.steps.publish(record, end, _up_to(ids, settled, end), Use.OFFLOADED)
            self.store.drop(ids, Use.SUSPENDED)
            record.status, record.parked = "released", None
        self._unpin(record)
        self._records.remove(record)

    def fits(self, lengths: Mapping[Sequence, int]) -> bool:
        if not isinstance(lengths, Mapping):
            raise HalError(f"fits takes a dict from sequences to lengths, not {lengths!r:.80}")
        self.steps.close_finished()
        more = dict.fromkeys(self._tables.groups, 0)
        for sequence, length in lengths.items():
            row = self.record(sequence, "running").row
            length = require_int("a length", length, 0, self._limits.context)
            for group, peak in peak_units(more, self._limits, length).items():
                ids = self.store.ids(group, self._tables.groups[group].held(row))
                if group.window is not None and length > sequence.length:
                    # Pages that others hold too stay when its window moves on.
                    ids = ids[self.store.registers[group].running_holders[ids] == 1]
                if length > sequence.length:
                    more[group] += max(0, peak - len(ids))
        return self.memory.could_hold(more)

    def clear(self) -> None:
        for record in [*self._records, *self.steps.leaving]:
            record.salt, record.stops = None, []
            self._unpin(record)
        self._prefixes.clear()

    def stats(self) -> PoolStats:
        self.steps.close_finished()
        store, layout, host = self.store, self.store.layout, self.store.host
        running, resident = layout.bytes(store.running), layout.bytes(store.resident)
        pages = layout.bytes({group: n for group, n in store.running.items() if group.paged})
        suspended = host.needed(store.suspended)
        return PoolStats(
            memory=layout.memory,
            pages=pages,
            states=running - pages,
            cached=resident - running,
            free=layout.memory - resident,
            host_memory=host.memory,
            suspended=suspended * host.size,
            host_cached=(host.count - host.free.count - suspended) * host.size,
            sequences=len(self._records),
            prefixes=len(self._prefixes),
            prompt_tokens=self._prompt_tokens,
            hit_tokens=self._hit_tokens,
            evictions=self._prefixes.evictions,
            moved=self.memory.bytes_moved,
        )

    def record(self, sequence: Sequence, *allowed: Status) -> Record:
        if not isinstance(sequence, Sequence):
            raise HalError(f"a sequence is what admit or fork returns, not {sequence!r:.80}")
        record = sequence._record
        if record.owner is not self._identity:
            raise HalError("the sequence belongs to another pool")
        if record.status not in allowed:
            reasons = {
                "running": "is not suspended",
                "suspended": "is suspended: resume it first",
                "failed": f"cannot go on, because {record.failure}: release it, and admit it again",
                "released": "has been released",
            }
            raise HalError(f"the sequence {reasons[record.status]}")
        return record

    def idle(self, sequence: Sequence, *allowed: Status) -> Record:
        """The record of a sequence, all of whose steps have run."""
        record = self.record(sequence, *allowed)
        if unfinished := self.steps.unfinished(record):
            raise HalError(unfinished_reason(unfinished[0]))
        return record

    def _handle(self, record: Record) -> Sequence:
        self._records.add(record)
        return record.handle

    def _running_rows(self, given: Rows) -> Array:
        """Each sequence's row of the tables."""
        try:
            found = map(self._tables.running.__getitem__, given.sequences)
            rows = np.fromiter(found, np.int64, len(given.new))
        except (KeyError, TypeError):
            for at, sequence in enumerate(given.sequences):
                try:
                    self.record(sequence, "running")
                except HalError as error:
                    raise HalError(f"row {at}: {error}") from None
            raise
        if len(twice := first_repeat(rows)):
            raise HalError(f"rows {twice[0]} and {twice[1]} are the same sequence")
        return rows

    def _start_empty(self) -> Ids:
        counts = {group: int(not group.paged) for group in self._tables.groups}
        self.memory.make_room(counts)
        return {group: self.store.create(group, count) for group, count in counts.items()}

    def _start_from(self, hit: Hit) -> Ids:
        prefixes = self._prefixes
        prefixes.loading = hit.entry
        try:
            self.memory.acquire(hit.ids)
        finally:
            prefixes.loading = None
        if prefixes.anywhere:
            return hit.ids
        prefixes.touch(hit.entry)
        try:
            return self.memory.unshare(hit.ids, hit.length)
        except OutOfCache:  # with no room for a copy, the sequence takes the entry's place
            prefixes.remove(hit.entry)
            return hit.ids

    def _unpin(self, record: Record) -> None:
        if record.pin is not None:
            self._prefixes.tree.unpin(record.pin)
            record.pin = None


def _up_to(ids: Ids, settled: int, end: int) -> Ids:
    """Of a sequence's ids, those that its first `end` tokens need."""
    kept = {}
    for group, some in ids.items():
        first, last = reach(group, settled, end)
        kept[group] = some[: last - first]
    return kept
