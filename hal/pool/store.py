"""Who holds each page and slot, and where its bytes are.

Holders know a page or a slot by an *id*, which stays the same when its bytes move. It is on the
device while a running sequence or a prefix there holds it, and on the host while a suspended
sequence or a prefix there does. So what many share is in each memory at most once.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import TypeAlias

import numpy as np

from hal.cache.groups import Group
from hal.pool.allocator import Chunks, Frames, FreeList, Move
from hal.pool.layout import Counts, Layout
from hal.utils.fields import Array, largest

Ids: TypeAlias = Mapping[Group, Array]  # distinct within each group


class Use(IntEnum):
    RUNNING = 0
    CACHED = 1
    SUSPENDED = 2
    OFFLOADED = 3  # cached on the host

    @property
    def on_host(self) -> bool:
        return self >= Use.SUSPENDED


class Copier:
    """Moves the bytes. This one has none, which is enough to study the bookkeeping."""

    def claim(self, group: Group, units: Array) -> None:
        """These units of the device are about to be written."""

    def copy(self, group: Group, sources: Array, targets: Array) -> None:
        """From some units of the device to others."""

    def offload(self, group: Group, units: Array, chunks: Array) -> None:
        """To the host. `chunks` has a row for each unit."""

    def load(self, group: Group, units: Array, chunks: Array) -> None:
        """From the host."""


class Register:
    """The ids of one group."""

    def __init__(self, units: int, chunks: int, chunks_per_unit: int) -> None:
        count = units + chunks // chunks_per_unit
        self.unused = FreeList(count, range(count))
        self.id_at = np.zeros(units, np.int32)  # by unit
        # By id. Sequences are counted apart too, because only prefixes can be evicted.
        self.unit = np.zeros(count, np.int32)
        self.chunks = np.zeros((count if chunks else 0, chunks_per_unit), np.int32)
        self.device_holders = np.zeros(count, np.int32)
        self.host_holders = np.zeros(count, np.int32)
        self.running_holders = np.zeros(count, np.int32)
        self.suspended_holders = np.zeros(count, np.int32)


class Store:
    """Callers make room first: nothing here evicts or fails."""

    def __init__(self, layout: Layout, host: Chunks, copier: Copier) -> None:
        self.layout, self.host, self._copier = layout, host, copier
        self.frames = Frames(layout)
        self.registers = {
            group: Register(grid.count, host.count, host.per_unit[group])
            for group, grid in layout.grids.items()
        }
        # How many ids of each group are on the device, or held by a sequence there or on the host.
        self.resident = dict.fromkeys(layout.grids, 0)
        self.running = dict.fromkeys(layout.grids, 0)
        self.suspended = dict.fromkeys(layout.grids, 0)

    def units(self, group: Group, ids: Array) -> Array:
        return self.registers[group].unit.take(ids)

    def ids(self, group: Group, units: Array) -> Array:
        return self.registers[group].id_at.take(units)

    def lacking(self, ids: Ids, use: Use) -> dict[Group, int]:
        """For a sequence's use, the ids that no such sequence holds. For a prefix's, those that are
        not in that memory."""
        return {
            group: len(some) - int(np.count_nonzero(self._holders(group, use).take(some)))
            for group, some in ids.items()
        }

    def on_device(self, group: Group, ids: Array) -> Array:
        return np.greater(self.registers[group].device_holders.take(ids), 0)

    def create(self, group: Group, count: int) -> Array:
        """New ids that one running sequence holds, with whatever bytes were there."""
        register = self.registers[group]
        ids = register.unused.take(count)
        self._place(group, ids)
        register.device_holders[ids] = register.running_holders[ids] = 1
        self.running[group] += count
        return ids

    def duplicate(self, group: Group, ids: Array) -> Array:
        copies = self.create(group, len(ids))
        if len(ids):
            self._copier.copy(group, self.units(group, ids), self.units(group, copies))
        return copies

    def hold(self, ids: Ids, use: Use) -> None:
        """Add a holder. What is not in its memory yet is copied there."""
        for group, some in ids.items():
            register = self.registers[group]
            holders = register.host_holders if use.on_host else register.device_holders
            absent = _add_holder(holders, some)
            if len(absent) and use.on_host:
                chunks = self.host.free.take(len(absent) * self.host.per_unit[group])
                register.chunks[absent] = chunks.reshape(len(absent), -1)
                self._copier.offload(group, register.unit[absent], register.chunks[absent])
            elif len(absent):
                self._place(group, absent)
                self._copier.load(group, register.unit[absent], register.chunks[absent])
            if use is Use.RUNNING:
                self.running[group] += len(_add_holder(register.running_holders, some))
            elif use is Use.SUSPENDED:
                self.suspended[group] += len(_add_holder(register.suspended_holders, some))

    def drop(self, ids: Ids, use: Use, times: Array | int = 1) -> None:
        """Take away a holder, or from each id so many `times`."""
        for group, some in ids.items():
            register = self.registers[group]
            if use is Use.RUNNING:
                self.running[group] -= len(_drop_holder(register.running_holders, some, times))
            elif use is Use.SUSPENDED:
                self.suspended[group] -= len(_drop_holder(register.suspended_holders, some, times))
            here, there = register.device_holders, register.host_holders
            if use.on_host:
                here, there = there, here
            gone = _drop_holder(here, some, times)
            if not len(gone):
                continue
            nowhere = gone[there.take(gone) == 0]
            register.unused.put(nowhere)
            if use.on_host:
                self.host.free.put(register.chunks[gone].ravel())
                continue
            self.resident[group] -= len(gone)
            if len(nowhere) == len(gone):
                self.frames.free[group].put(register.unit.take(gone))
            else:  # their copy to the host may not be over
                self.frames.free[group].put_last(register.unit.take(gone))

    def drop_repeated(self, group: Group, ids: Array) -> None:
        """For several running sequences at once, which may have ids in common."""
        if largest(self.registers[group].running_holders.take(ids)) == 1:
            self.drop({group: ids}, Use.RUNNING)
        else:
            distinct, times = np.unique(ids, return_counts=True)
            self.drop({group: distinct}, Use.RUNNING, times)

    def move(self, move: Move) -> None:
        register = self.registers[move.group]
        ids = register.id_at[move.sources]
        register.unit[ids], register.id_at[move.targets] = move.targets, ids
        self._copier.claim(move.group, move.targets)
        self._copier.copy(*move)

    def _place(self, group: Group, ids: Array) -> None:
        register, units = self.registers[group], self.frames.free[group].take(len(ids))
        register.unit[ids], register.id_at[units] = units, ids
        self.resident[group] += len(ids)
        self._copier.claim(group, units)

    def _holders(self, group: Group, use: Use) -> Array:
        register = self.registers[group]
        match use:
            case Use.RUNNING:
                return register.running_holders
            case Use.CACHED:
                return register.device_holders
            case Use.SUSPENDED:
                return register.suspended_holders
            case Use.OFFLOADED:
                return register.host_holders


def added(counts: Counts, more: Counts) -> dict[Group, int]:
    return {group: count + more.get(group, 0) for group, count in counts.items()}


def _add_holder(holders: Array, ids: Array) -> Array:
    """Returns the ids that had none."""
    before = holders.take(ids)
    holders[ids] = before + 1
    first: Array = ids[before == 0]
    return first


def _drop_holder(holders: Array, ids: Array, times: Array | int) -> Array:
    """Returns the ids that have none left."""
    holders[ids] = after = holders.take(ids) - times
    last: Array = ids[after == 0]
    return last
