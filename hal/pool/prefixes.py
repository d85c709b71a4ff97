"""The prefix cache: what is kept, what a prompt can start from, and what goes first.

An *entry* holds all that a sequence needs to go on from one position: the pages before it, or those
of them that a window reaches, and the states. Entries share pages, and never states. In a model
with only full attention an entry also serves every shorter prefix.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hal.cache.groups import Group
from hal.pool.eviction import EvictionQueue, rank_of
from hal.pool.store import Ids, Store, Use, added
from hal.pool.tree import Node, Tree

STATE_BLOCK = 16  # tokens, in a model that has no pages
STATE_TOKENS = 1024  # that a state is weighed against in such a model
MOST_HITS = 8  # that add to an entry's value, so that a prefix that was popular once still goes


def keeps_all(group: Group) -> bool:
    """Whether a sequence holds something for each of its tokens, for as long as it lives."""
    return group.paged and group.window is None


@dataclass(eq=False, slots=True)
class Entry:
    node: Node[Entry]
    ids: Ids
    use: Use  # CACHED or OFFLOADED
    last_used: int
    hits: int  # on it, and on the earlier turns of its conversation


class Hit(NamedTuple):
    length: int
    ids: Ids
    entry: Entry


class Prefixes:
    def __init__(self, store: Store) -> None:
        self._store, grids = store, store.layout.grids
        sizes = [group.virtual_page_size for group in grids if group.paged]
        self.block = math.lcm(*sizes) if sizes else STATE_BLOCK
        self.anywhere = all(map(keeps_all, grids))
        """Whether a hit may end at any block, and not only where an entry does."""
        self.tree: Tree[Entry] = Tree(self.block)
        self.evictions = 0
        self.loading: Entry | None = None  # on its way from the host, which must not evict it
        self._queues = {use: EvictionQueue[Entry]() for use in (Use.CACHED, Use.OFFLOADED)}
        self._clock = 0  # counts the uses of entries

        token = sum(grid.size / g.virtual_page_size for g, grid in grids.items() if keeps_all(g))
        fixed = sum(
            grid.size * group.held_by_a_sequence(group.window or 1, 0)
            for group, grid in grids.items()
            if not keeps_all(group)
        )
        self._fixed_tokens = fixed / token if token else STATE_TOKENS  # that take as many bytes

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def match(self, salt: bytes, tokens: bytes) -> tuple[Hit | None, int]:
        """The longest prefix to start from, and the length of the longest that has been seen."""
        found, seen = self.tree.find(salt, tokens)
        for node in found.upwards() if found else ():
            if self.anywhere and (entry := node.any_entry()) and (length := min(node.end, seen)):
                ids = {g: some[: length // g.virtual_page_size] for g, some in entry.ids.items()}
                return Hit(length, ids, entry), seen
            if node.end <= seen and (entry := (self.tree.find_tail(node, tokens) or node).entry):
                return Hit(entry.node.end, entry.ids, entry), seen
        return None, seen

    def touch(self, entry: Entry) -> None:
        """After a hit, for which all of the entry is on the device."""
        self._clock += 1
        entry.last_used, entry.hits = self._clock, entry.hits + 1
        self._transfer(entry, Use.CACHED)

    def publish(self, salt: bytes, tokens: bytes, ids: Ids, use: Use, hits: int) -> Ids:
        """Keep an entry, all of whose ids are in that memory already.

        Returns its ids: where the cache has the same pages, it keeps to its own.
        """
        self._clock += 1
        node = self.tree.insert(salt, tokens)
        if use is Use.CACHED:
            ids = self._prefer_cached(node, ids)
        if node.entry is not None and node.entry.use <= use:
            node.entry.last_used, node.entry.hits = self._clock, max(node.entry.hits, hits)
            self._enqueue(node.entry)
            return ids
        outdated = [
            each.entry
            for each in (node.upwards() if self.anywhere else [node])
            if each.entry and each.entry.use >= use
        ]
        node.pins += 1
        self._store.hold(ids, use)
        for entry in outdated:
            self.remove(entry)
        self._add(Entry(node, ids, use, last_used=self._clock, hits=hits))
        self.tree.unpin(node)
        return ids

    def remove(self, entry: Entry) -> None:
        self._store.drop(entry.ids, entry.use)
        self._queues[entry.use].discard(entry)
        self.tree.set_entry(entry.node, None)

    def clear(self) -> None:
        for queue in self._queues.values():
            for entry in queue.all():
                self.remove(entry)

    def evict(self, groups: Collection[Group], shortfall: int) -> bool:
        """Take an entry off the device, if any holds a unit of these groups that is not in use."""
        entry = self._next_to_go(Use.CACHED, groups)
        if entry is None:
            return False
        self.evictions += 1
        if self.anywhere:
            self._keep_the_start(entry, shortfall)
        elif (earlier := _earlier(entry)) is not None:  # it now stands in for this one
            earlier.last_used = max(earlier.last_used, entry.last_used)
            earlier.hits = max(earlier.hits, entry.hits)
            self._enqueue(earlier)
        if self._store.host.count and self.make_host_room(entry.ids):
            self._transfer(entry, Use.OFFLOADED)
        else:
            self.remove(entry)
        return True

    def make_host_room(self, ids: Ids) -> bool:
        """For those that are not there yet. Nothing is evicted unless that can be enough."""
        store, host = self._store, self._store.host
        if host.needed(added(store.suspended, store.lacking(ids, Use.SUSPENDED))) > host.count:
            return False
        while host.needed(store.lacking(ids, Use.OFFLOADED)) > host.free.count:
            if (entry := self._next_to_go(Use.OFFLOADED, store.registers)) is None:
                return False
            self.remove(entry)
        return True

    def _next_to_go(self, use: Use, groups: Collection[Group]) -> Entry | None:
        queue, passed, found = self._queues[use], [], None
        sequences = Use.SUSPENDED if use.on_host else Use.RUNNING
        while queue and found is None:
            entry, rank = queue.pop(self._clock)
            if self._rank(entry) > rank:  # the entry before it has gone since
                self._enqueue(entry)
            elif use.on_host and entry is self.loading:
                passed.append(entry)
            elif any(self._store.lacking({g: entry.ids[g] for g in groups}, sequences).values()):
                found = entry
            else:
                passed.append(entry)
        for entry in passed:  # they are in use
            entry.last_used = self._clock
            self._enqueue(entry)
        return found

    def _rank(self, entry: Entry) -> int:
        """An entry saves the tokens since the one before it, and costs their pages and its states.

        The square root keeps short prefixes from going at once, and costs no hits on a real trace.
        """
        earlier = None if self.anywhere else _earlier(entry)
        saved = entry.node.end - (earlier.node.end if earlier else 0)
        saved_per_byte = saved / (saved + self._fixed_tokens)  # where a token's pages are 1 byte
        return rank_of(math.sqrt(saved_per_byte * (1 + min(entry.hits, MOST_HITS))))

    def _keep_the_start(self, entry: Entry, shortfall: int) -> None:
        """A long prefix goes from its end, by an eighth or by the bytes that are short."""
        length, layout = entry.node.end, self._store.layout
        size = layout.bytes({group: len(some) for group, some in entry.ids.items()})
        kept = (length - max(length // 8, length * shortfall // size, 1)) // self.block * self.block
        node = entry.node
        if node.entries > 1 or node.parent is None or kept <= node.parent.end:
            return  # other entries hold that much
        ids = {group: some[: kept // group.virtual_page_size] for group, some in entry.ids.items()}
        self._store.hold(ids, Use.CACHED)
        self._add(replace(entry, node=self.tree.node_at(node, kept), ids=ids))

    def _prefer_cached(self, node: Node[Entry], ids: Ids) -> Ids:
        shared = next((each for each in node.upwards() if each.entries), None)
        if shared is None or (other := shared.any_entry()) is None:
            return ids
        merged = dict(ids)
        for group in filter(keeps_all, ids):
            theirs = other.ids[group][: shared.end // group.virtual_page_size]
            merged[group] = ids[group].copy()
            usable = self._store.on_device(group, theirs)
            np.copyto(merged[group][: len(theirs)], theirs, where=usable)
        return merged

    def _add(self, entry: Entry) -> None:
        self.tree.set_entry(entry.node, entry)
        self._enqueue(entry)

    def _transfer(self, entry: Entry, use: Use) -> None:
        if entry.use is not use:
            self._store.hold(entry.ids, use)
            self._store.drop(entry.ids, entry.use)
            self._queues[entry.use].discard(entry)
            entry.use = use
        self._enqueue(entry)

    def _enqueue(self, entry: Entry) -> None:
        self._queues[entry.use].put(entry, entry.last_used, self._rank(entry))


def _earlier(entry: Entry) -> Entry | None:
    """The one that a prompt would start from without it."""
    parent = entry.node.parent
    return next((node.entry for node in parent.upwards() if node.entry), None) if parent else None
