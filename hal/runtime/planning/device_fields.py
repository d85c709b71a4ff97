"""A batch's fields that stay on the device.

They are copied into the lane's tables, and the host plans with their places there. It writes what
it would add to each value, and the device then adds the value itself.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hal.batch import Batch, Live, known_past, stays, without_past
from hal.cache.groups import Group
from hal.errors import HalError, require_int
from hal.limits import Bucket, Limits
from hal.runtime.planning.admission import (
    Admitted,
    Pages,
    Slots,
    admit,
    admit_pages,
    admit_slots,
    needed,
    require_enough_pages,
)
from hal.utils.deferred import download
from hal.utils.fields import (
    Array,
    as_ints,
    each_group,
    for_group,
    largest,
    on_host,
    pick,
    require_range,
)
from hal.utils.tensors import to_device

FIELDS = ("past", "pages", "slots", "sources")


def copied_ints(limits: Limits, groups: Mapping[str, Group]) -> int:
    """The most that one step's fields take of a lane."""
    widths = (-(-limits.context // g.virtual_page_size) if g.paged else 2 for g in groups.values())
    return limits.rows * (1 + sum(widths))


def is_on_device(value: Any, batch: Batch, device: torch.device) -> bool:
    return stays(batch, value) and value.device == device


def has_any(batch: Batch, device: torch.device) -> bool:
    fields = (getattr(batch, name) for name in FIELDS)
    values = (x for f in fields for x in (f.values() if isinstance(f, Mapping) else (f,)))
    return any(is_on_device(value, batch, device) for value in values)


def unknown_rows(batch: Batch) -> Array:
    """For each row, whether only the device has its `past`."""
    rows = len(on_host("new", batch.new))
    if batch.known_past is None or not stays(batch, batch.past):
        return np.full(rows, stays(batch, batch.past))
    every = np.arange(rows)
    return as_ints("known_past", pick("known_past", batch.known_past, every, rows)) < 0


def downloaded(batch: Batch, device: torch.device) -> Batch:
    """With every field on the host. This waits for the device."""

    def read(value: Any, _: str | None) -> Any:
        return value.cpu() if is_on_device(value, batch, device) else value

    fields = {name: each_group(getattr(batch, name), read) for name in FIELDS}
    whole = batch._whole and (downloaded(batch._whole[0], device), batch._whole[1])
    return replace(batch, **fields, _whole=whole)


def downloading(batch: Batch, device: torch.device, groups: Mapping[str, Group]) -> Batch:
    """The same for a deferred check, so without a wait, and with nothing that the engine may
    change meanwhile. Tables are cut to what `max_past` lets the rows reach."""
    smallest = min((group.virtual_page_size for group in groups.values() if group.paged), default=1)
    most = largest(as_ints("past", batch.past)) if batch.max_past is None else batch.max_past
    width = -(-(most + largest(as_ints("new", batch.new))) // smallest)

    def kept(value: Any, _: str | None) -> Any:
        if not is_on_device(value, batch, device):
            return deepcopy(value)
        return download(value[:, :width] if value.dim() == 2 else value)

    names = (*FIELDS, "new", "drafts", "snapshots", "known_past")
    fields = {name: each_group(getattr(batch, name), kept) for name in names}
    whole = batch._whole and (downloading(batch._whole[0], device, groups), batch._whole[1])
    return replace(batch, **fields, _whole=whole)


class DeviceFields:
    """Admits a batch without reading its device tensors: their forms are checked, not values."""

    def __init__(
        self, batch: Batch, device: torch.device, groups: Mapping[str, Group], first: int
    ) -> None:
        self._batch, self._device, self._groups = batch, device, groups
        self._next = first  # place in the lane
        self._unknown_past = self._on_device(batch.past)
        self.copies: list[tuple[int, Tensor]] = []

    def admit(
        self, limits: Limits, bucket: Bucket | None, chosen: Sequence[Group], check: bool
    ) -> Admitted:
        batch = self._batch
        if self._unknown_past:
            if batch.max_past is None:
                raise HalError(f"past is on {self._device}, so the batch needs max_past")
            live = admit(without_past(batch), limits, bucket, exact=False)
            most, known = require_int("max_past", batch.max_past, 0), known_past(batch, live)
            require_range("known_past", known.clip(0), most, "max_past", live.rows)
            places = np.where(known < 0, self._places("past", batch.past, live), 0)
            live = replace(live, past=known.clip(0), past_places=places)
            longest = most + live.longest
        else:
            live = admit(batch, limits, bucket)
            longest = live.ends.max(initial=0)
        longest = min(int(longest), limits.context)
        pages = {g: self._pages(live, g, longest, check) for g in chosen if g.paged}
        return live, pages, {g: self._slots(live, g, check) for g in chosen if not g.paged}

    def _on_device(self, value: Any) -> bool:
        return is_on_device(value, self._batch, self._device)

    def _check(self, name: str, tensor: Tensor, axes: int, live: Live) -> None:
        if tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != axes:
            raise HalError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, and must be int32 or int64 with "
                f"{axes} axes"
            )
        if tensor.shape[0] != live.total:
            raise HalError(f"{name} has {len(tensor)} entries, and the batch has {live.total} rows")

    def _copy(self, tensor: Tensor) -> int:
        at, self._next = self._next, self._next + tensor.numel()
        self.copies.append((at, tensor))
        return at

    def _places(self, name: str, tensor: Any, live: Live) -> Array:
        self._check(name, tensor, 1, live)
        return np.asarray(self._copy(tensor) + live.rows)

    def _pages(self, live: Live, group: Group, longest: int, check: bool) -> Pages:
        table = needed("pages", self._batch.pages, group, self._groups) if live.tokens else None
        if table is None or not (self._unknown_past or self._on_device(table)):
            return admit_pages(self._batch, live, group, self._groups, check)
        width = -(-longest // group.virtual_page_size)
        if not self._on_device(table):
            table = to_device(_rectangle(table, live, width), self._device)
        self._check("pages", table, 2, live)
        least = replace(live, past=np.zeros_like(live.new)) if self._unknown_past else live
        require_enough_pages(least, group, np.full_like(live.new, table.shape[1]))
        table = table[:, :width]
        return Pages(None, self._copy(table) + live.rows * table.shape[1])

    def _slots(self, live: Live, group: Group, check: bool) -> Slots:
        batch, groups = self._batch, self._groups
        own, sources = (for_group(n, getattr(batch, n), group.name, groups) for n in FIELDS[2:])
        if not live.tokens or not (self._on_device(own) or self._on_device(sources)):
            return admit_slots(batch, live, group, groups, check)
        limit = f"{group.name!r} has {group.count}"
        if self._on_device(own):
            snapshots = live.snapshots(for_group("snapshots", batch.snapshots, group.name, groups))
            if check:
                require_range("a snapshot's slot", snapshots[:, 2], group.count - 1, limit, None)
            zeros, places = np.zeros_like(live.new), self._places("slots", own, live)
            slots = Slots(zeros, zeros, snapshots, own_places=places, source_places=places)
        else:
            slots = admit_slots(replace(batch, sources=None), live, group, groups, check)
        if sources is None:
            return slots
        if self._on_device(sources):
            places = self._places("sources", sources, live)
            return slots._replace(sources=np.zeros_like(live.new), source_places=places)
        sources = live.column("sources", sources)
        if check:
            require_range("the source", sources, group.count - 1, limit, live.rows)
        return slots._replace(sources=sources, source_places=None)


def _rectangle(table: Any, live: Live, width: int) -> Array:
    """A page table of the host's, for rows whose reach the host does not know."""
    found = np.zeros((live.total, width), np.int32)
    for row, given in zip(live.rows, pick("pages", table, live.rows, live.total)):
        entries = as_ints("pages", on_host("each row of pages", given)[:width])
        found[row, : len(entries)] = entries
    return found
