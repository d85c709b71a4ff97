"""The lanes of a runtime, and planning a step on one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from hal.batch import Batch, bidirectional_ranges, snapshot_rows
from hal.cache.budget import round_up
from hal.cache.groups import Group
from hal.cache.storage import allocate_bytes
from hal.errors import INT32_MAX, HalError, require_int, require_names
from hal.limits import Bucket, Limits, check_bucket
from hal.ops.attention import Attention
from hal.ops.base import Role
from hal.plugins.driver import Driver
from hal.plugins.tables import Tables
from hal.runtime.context import Context
from hal.runtime.dispatch import Dispatcher
from hal.runtime.planning import device_fields
from hal.runtime.planning.admission import (
    Admitted,
    admit,
    admit_keys,
    admit_pages,
    admit_slots,
    admit_state,
    admit_whole,
)
from hal.runtime.planning.lane import Lane
from hal.runtime.planning.ranges import tokens_ahead
from hal.runtime.planning.schedule import Scheduler, bounds, table_ints
from hal.utils.fields import as_ints, largest
from hal.utils.tensors import SCRATCH_ALIGN

MOST_ENTRIES = 2**29  # 2 GiB of int32, on the host and again on the device

Workspace: TypeAlias = Tensor | Callable[[int], Tensor] | None


@dataclass(slots=True)
class PlanOptions:
    """The keywords of `Runtime.plan`."""

    lane: int
    bucket: Bucket | None
    check: bool
    after: Dispatcher | None = None
    groups: Sequence[str] | None = None
    most_keys: int = INT32_MAX  # that the ragged keys of a captured graph can hold


class Planner:
    def __init__(self, context: Context, workspace: Workspace) -> None:
        self._context, self._limits, self._groups = context, context.limits, context.groups
        self._layer_sets = list(dict.fromkeys(context.layer_sets.values()))
        self._device = context.driver.device
        specs = (layer.spec for layer in context.layers.values())
        self._bidirectional = any(isinstance(x, Attention) and x.bidirectional for x in specs)
        self._ragged = any(layers.group is None for layers in self._layer_sets)
        lanes, sizes = self._limits.lanes, self._table_sizes()
        if (entries := lanes * sum(sizes.values())) > MOST_ENTRIES:
            raise HalError(
                f"{self._limits} needs {entries} table entries, and the most is {MOST_ENTRIES}: "
                "lower the rows or the context, or use larger pages"
            )
        size = round_up(max(layers.workspace for layers in self._layer_sets), SCRATCH_ALIGN)
        self.workspace = _workspace(workspace, size * lanes, context.driver)
        self._lanes = [
            Lane(
                context.driver,
                Tables(self._device, number, **sizes),
                self.workspace[number * size : (number + 1) * size],
            )
            for number in range(lanes)
        ]

    def _table_sizes(self) -> dict[str, int]:
        """The most ints that a step takes of a lane."""
        limits, groups = self._limits, self._groups
        tables = sum(table_ints(limits, group.paged) for group in groups.values())
        if self._ragged:
            tables += table_ints(limits, paged=True)
        for layers in self._layer_sets:
            tables += sum(kernel.metadata for kernel in layers.choice.all)
            for kernel in layers.choice.kernels.values():
                if kernel.adjacent:
                    tables += table_ints(limits, paged=False) + 2 * limits.tokens + 8
        lists = sum(_most_pages(group, limits) for group in groups.values() if group.paged)
        if not self._context.device_lengths:
            return {"tables": tables, "lists": lists}
        copies = device_fields.copied_ints(limits, groups)
        # Each entry of a table may take a pair of places, and each token the place of its page.
        return {"tables": tables, "lists": lists + 3 * tables, "copies": copies}

    def retire_steps(self) -> None:
        for lane in self._lanes:
            with lane:
                lane.retire_step()

    def uncapturable(self, bucket: Bucket) -> str | None:
        check_bucket(bucket, self._limits)
        for layers in self._layer_sets:
            launched: set[Role] = set(bounds(bucket, self._limits)) if layers.group else {"long"}
            if bucket.snapshots and layers.has_state:
                launched.add("long")
            for role, kernel in layers.choice.kernels.items():
                if role in ("long", "short") and role not in launched:
                    continue
                if not kernel.capturable:
                    return f"the launches of {kernel.name} depend on the rows"
                if kernel.adjacent and len(launched) > 1:
                    return f"{kernel.name} needs adjacent rows, and short and long ones may mix"
        return None

    def plan(self, batch: Batch, options: PlanOptions) -> Dispatcher:
        if not isinstance(batch, Batch):
            raise HalError(f"plan takes a hal.Batch, not {batch!r:.80}")
        lane = self._lanes[require_int("lane", options.lane, 0, self._limits.lanes - 1)]
        if options.bucket is not None:
            check_bucket(options.bucket, self._limits)
        if options.after is not None and options.after.context is not self._context:
            raise HalError("after= is a step of another runtime")
        chosen = self._chosen(options.groups)
        with lane:
            self._context.faults.raise_any()
            self._context.deferred.run()
            return self._plan(batch, lane, chosen, options)

    def _plan(
        self, batch: Batch, lane: Lane, chosen: Sequence[Group], options: PlanOptions
    ) -> Dispatcher:
        context, limits, bucket, check = self._context, self._limits, options.bucket, options.check
        copies: list[tuple[int, Tensor]] = []
        if context.device_lengths and device_fields.has_any(batch, self._device):
            (live, pages, slots), copies = self._admit_on_device(batch, lane, chosen, options)
        else:
            live, pages, slots = self._admit(batch, bucket, chosen, check)
        if batch.bidirectional is not None:
            live = replace(live, ahead=tokens_ahead(batch, live, served=self._bidirectional))
        keys, key_total = admit_keys(batch, live, limits, options.most_keys)
        for group, found in slots.items():
            admit_state(group, live, found, limits, bucket)

        lane.retire_step()  # nothing is refused from here on
        lane.tables.clear(copies)
        scheduler = Scheduler(lane.tables, live, limits, bucket)
        schedules = scheduler.schedule(pages, slots)
        if self._ragged:
            schedules[None] = scheduler.ragged(keys)
        step = Dispatcher(
            context,
            lane,
            live,
            keys=key_total,
            cut=batch._cut,
            bucket=bucket,
            after=options.after,
            on_device=bool(copies),
        )
        for layers in self._layer_sets:
            if (own := layers.group) in schedules:
                step.prepare(layers, schedules[own], slots.get(own) if own else None)
        lane.upload()
        if copies and check and self._device.type != "cpu":
            later = device_fields.downloading(batch, self._device, self._groups)
            context.deferred.add(partial(self._admit, later, bucket, chosen, check))
        context.scales.turn(lane.number, bucket, runs=live.tokens > 0)
        lane.step = step
        return step

    def _admit(
        self, batch: Batch, bucket: Bucket | None, chosen: Sequence[Group], check: bool
    ) -> Admitted:
        live, groups = admit(batch, self._limits, bucket), self._groups
        if check and batch._whole is not None:
            admit_whole(*batch._whole, chosen, groups)
        pages = {g: admit_pages(batch, live, g, groups, check) for g in chosen if g.paged}
        slots = {g: admit_slots(batch, live, g, groups, check) for g in chosen if not g.paged}
        return live, pages, slots

    def _admit_on_device(
        self, batch: Batch, lane: Lane, chosen: Sequence[Group], options: PlanOptions
    ) -> tuple[Admitted, list[tuple[int, Tensor]]]:
        """With the tensors to copy into the lane, or none if the step needed their values."""
        bucket, check = options.bucket, options.check
        waits = self._context.checking or self._needs_values(batch, bucket, chosen)
        if waits or self._device.type == "cpu":  # where looking costs nothing
            whole = device_fields.downloaded(batch, self._device)
            known = self._admit(whole, bucket, chosen, check)
            if waits:
                return known, []
        first = lane.tables.first_copy
        fields = device_fields.DeviceFields(batch, self._device, self._groups, first)
        return fields.admit(self._limits, bucket, chosen, check), fields.copies

    def _needs_values(self, batch: Batch, bucket: Bucket | None, chosen: Sequence[Group]) -> bool:
        """Whether the host must read a field that is on the device to plan this step."""
        if batch.bidirectional is not None:
            unknown = device_fields.unknown_rows(batch) & (as_ints("new", batch.new) > 0)
            if unknown[bidirectional_ranges(batch, len(unknown))[:, 0]].any():
                return True
        saving = snapshot_rows(batch)
        readers = [
            (role, kernel)
            for layers in self._layer_sets
            if layers.group in chosen
            for role, kernel in layers.choice.kernels.items()
            if role in ("long", "short") and (kernel.host_lengths or kernel.host_past)
        ]
        if not (readers or len(saving)):
            return False
        new, short = as_ints("new", batch.new), self._limits.short
        unknown = device_fields.unknown_rows(batch) & (new > 0)
        if len(saving) and np.isin(saving, unknown.nonzero()[0]).any():
            return True
        lacks_past = {"short": (unknown & (new <= short)).any()}
        longest = bucket.max_new if bucket else largest(new)
        if len(saving) or longest > short or (bucket and bucket.snapshots):
            lacks_past["long"] = (unknown & (new > short)).any()
        return any(
            kernel.host_lengths or lacks_past[role]
            for role, kernel in readers
            if role in lacks_past
        )

    def _chosen(self, names: Sequence[str] | None) -> list[Group]:
        if names is None:
            return list(self._groups.values())
        names = require_names("groups", names)
        for name in names:
            if name not in self._groups:
                raise HalError(f"no cache group is named {name!r}; there are {list(self._groups)}")
        return [group for name, group in self._groups.items() if name in names]


def _most_pages(group: Group, limits: Limits) -> int:
    """Reachable pages of one step. A window's reach may straddle two more than it fills."""
    most = limits.rows * -(-limits.context // group.virtual_page_size)
    if group.window is None:
        return most
    reach = limits.rows * group.window + limits.tokens
    return min(most, reach // group.virtual_page_size + 2 * limits.rows)


def _workspace(workspace: Workspace, size: int, driver: Driver) -> Tensor:
    if workspace is None:
        return allocate_bytes(size, driver, "workspace")
    given = workspace(size) if callable(workspace) else workspace
    device = driver.device
    form = isinstance(given, Tensor) and (given.dtype, given.device, given.dim())
    if form != (torch.uint8, device, 1) or not given.is_contiguous() or given.data_ptr() % 16:
        raise HalError(f"workspace must be flat, dense uint8 on {device}, aligned to 16 bytes")
    if len(given) < size:
        raise HalError(f"workspace has {len(given)} bytes, and these layers need {size}")
    return given[:size]
