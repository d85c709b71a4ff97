"""The lanes of a runtime, and planning a step on one."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hal.batch import Batch, Live, snapshot_rows
from hal.cache.budget import round_up
from hal.cache.groups import Group
from hal.cache.storage import allocate_bytes
from hal.errors import INT32_MAX, HalError, require_int, require_names
from hal.limits import Bucket, Limits, check_bucket
from hal.plugins.driver import Driver
from hal.runtime.dispatch import Context, Dispatcher, Service
from hal.runtime.planning import resident
from hal.runtime.planning.admission import (
    Admitted,
    Slots,
    admit,
    admit_keys,
    admit_pages,
    admit_slots,
    admit_whole,
)
from hal.runtime.planning.lane import Lane
from hal.runtime.planning.schedule import Schedule, Scheduler, bounds, table_ints
from hal.utils.fields import as_ints, largest
from hal.utils.tensors import SCRATCH_ALIGN

MOST_ENTRIES = 2**29  # 2 GiB of int32, on the host and again on the device


class Planner:
    def __init__(
        self,
        context: Context,
        limits: Limits,
        groups: Mapping[str, Group],
        services: Sequence[Service],
        workspace: Tensor | None,
    ) -> None:
        self._context, self._limits = context, limits
        self._device = context.driver.device
        self._groups, self._services = groups, services
        self._ragged = any(service.group is None for service in services)
        size = round_up(max(service.workspace for service in services), SCRATCH_ALIGN)
        self.workspace = _workspace(workspace, size * limits.lanes, context.driver)

        tables = sum(table_ints(limits, group.paged) for group in groups.values())
        tables += table_ints(limits, True) * self._ragged
        for service in services:
            tables += sum(kernel.metadata for kernel in service.choice.all)
            for kernel in service.choice.kernels.values():
                tables += kernel.adjacent * (table_ints(limits, False) + 2 * limits.tokens + 8)
        pages = sum(_most_pages(group, limits) for group in groups.values() if group.paged)
        held = 0
        if context.device_lengths:  # each entry of a table may take a pair of places
            pages, held = pages + 3 * tables, resident.held_ints(limits, groups)
        if (entries := limits.lanes * (tables + pages + held)) > MOST_ENTRIES:
            raise HalError(
                f"{limits} needs {entries} table entries, and the most is {MOST_ENTRIES}: "
                "lower the rows or the context, or use larger pages"
            )
        self._lanes = [
            Lane(context.driver, n, tables, pages, held, self.workspace[n * size : (n + 1) * size])
            for n in range(limits.lanes)
        ]

    def retire(self) -> None:
        for lane in self._lanes:
            with lane:
                lane.begin()

    def uncapturable(self, bucket: Bucket) -> str | None:
        check_bucket(bucket, self._limits)
        roles = bounds(bucket, self._limits)
        for service in self._services:
            for role, kernel in service.choice.kernels.items():
                if service.group and role in ("long", "short") and role not in roles:
                    continue
                if not kernel.capturable:
                    return f"the launches of {kernel.name} depend on the rows"
                if kernel.adjacent and service.group and len(roles) > 1:
                    return f"{kernel.name} needs adjacent rows, and short and long ones may mix"
        return None

    def plan(
        self,
        batch: Batch,
        lane_number: int,
        bucket: Bucket | None,
        after: Dispatcher | None,
        names: Sequence[str] | None,
        check: bool,
        most_keys: int = INT32_MAX,
    ) -> Dispatcher:
        limits = self._limits
        if not isinstance(batch, Batch):
            raise HalError(f"plan takes a hal.Batch, not {batch!r:.80}")
        lane = self._lanes[require_int("lane", lane_number, 0, limits.lanes - 1)]
        if bucket is not None:
            check_bucket(bucket, limits)
        if after is not None and after.context is not self._context:
            raise HalError("after= is a step of another runtime")
        chosen = self._chosen(names)
        with lane:
            self._context.faults.raise_any()
            self._context.deferred.run()
            return self._plan(batch, lane, bucket, after, chosen, check, most_keys)

    def _plan(
        self,
        batch: Batch,
        lane: Lane,
        bucket: Bucket | None,
        after: Dispatcher | None,
        chosen: Sequence[Group],
        check: bool,
        most_keys: int,
    ) -> Dispatcher:
        limits = self._limits
        held: list[tuple[int, Tensor]] = []
        if self._context.device_lengths and resident.holds_any(batch, self._device):
            (live, pages, slots), held = self._admit_resident(batch, lane, bucket, chosen, check)
        else:
            live, pages, slots = self._admit(batch, bucket, chosen, check)
        keys, key_total = admit_keys(batch, live, limits, most_keys)
        for group, found in slots.items():
            self._check_state(group, live, found, bucket)

        lane.begin(held)  # nothing is refused from here on
        scheduler = Scheduler(lane, live, limits, bucket)
        schedules: dict[Group | None, Schedule] = {
            group: scheduler.paged(pages[group], group.page_size)
            if group.paged
            else scheduler.state(slots[group])
            for group in chosen
        }
        if self._ragged:
            schedules[None] = scheduler.ragged(keys)
        step = Dispatcher(
            self._context, lane, live, key_total, batch._cut, bucket, after, on_device=bool(held)
        )
        for service in self._services:
            if (own := service.group) in schedules:
                step.prepare(service, schedules[own], slots.get(own) if own else None)
        lane.upload()
        if held and check and self._device.type != "cpu":
            later = resident.downloading(batch, self._device, self._groups)
            self._context.deferred.add(partial(self._admit, later, bucket, chosen, check))
        self._context.scales.turn(lane.number, bucket, runs=live.tokens > 0)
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

    def _admit_resident(
        self, batch: Batch, lane: Lane, bucket: Bucket | None, chosen: Sequence[Group], check: bool
    ) -> tuple[Admitted, list[tuple[int, Tensor]]]:
        """With the tensors to copy into the lane, or none if the step needed their values."""
        waits = self._context.checking or self._needs_values(batch, bucket, chosen)
        if waits or self._device.type == "cpu":  # where looking costs nothing
            known = self._admit(resident.downloaded(batch, self._device), bucket, chosen, check)
            if waits:
                return known, []
        fields = resident.Resident(batch, self._device, self._groups, lane.first_held)
        return fields.admit(self._limits, bucket, chosen, check), fields.copies

    def _needs_values(self, batch: Batch, bucket: Bucket | None, chosen: Sequence[Group]) -> bool:
        """Whether the host must read a field that is on the device to plan this step."""
        new, short = as_ints("new", batch.new), self._limits.short
        unknown, saving = resident.unknown_rows(batch) & (new > 0), snapshot_rows(batch)
        if len(saving) and np.isin(saving, unknown.nonzero()[0]).any():
            return True
        lacks_past = {"short": (unknown & (new <= short)).any()}
        if len(saving) or (bucket.max_new if bucket else largest(new)) > short:
            lacks_past["long"] = (unknown & (new > short)).any()
        return any(
            kernel.host_lengths or (kernel.host_past and lacks_past[role])
            for service in self._services
            if service.group in chosen
            for role, kernel in service.choice.kernels.items()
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

    def _check_state(self, group: Group, live: Live, slots: Slots, bucket: Bucket | None) -> None:
        count = len(slots.snapshots)
        if count and bucket:
            raise HalError(f"a step with a bucket takes no snapshots, and the batch has {count}")
        if count > self._limits.tokens:
            raise HalError(
                f"the batch has {count} snapshots, and the most is {self._limits.tokens}"
            )
        if group.bare and live.drafts.any():
            raise HalError(
                f"the batch has {live.drafts.max()} drafts, and layer {group.bare!r} is bound to a "
                "bare state, which allows 0"
            )


def _most_pages(group: Group, limits: Limits) -> int:
    """Reachable pages of one step. A window's reach may straddle two more than it fills."""
    most = limits.rows * -(-limits.context // group.page_size)
    if group.window is None:
        return most
    reach = limits.rows * group.window + limits.tokens
    return min(most, reach // group.page_size + 2 * limits.rows)


def _workspace(given: Tensor | None, size: int, driver: Driver) -> Tensor:
    if given is None:
        return allocate_bytes(size, driver, "workspace")
    device = driver.device
    form = isinstance(given, Tensor) and (given.dtype, given.device, given.dim())
    if form != (torch.uint8, device, 1) or not given.is_contiguous() or given.data_ptr() % 16:
        raise HalError(f"workspace must be flat, dense uint8 on {device}, aligned to 16 bytes")
    if len(given) < size:
        raise HalError(f"workspace has {len(given)} bytes, and these layers need {size}")
    return given[:size]
