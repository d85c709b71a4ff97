"""A batch's fields as arrays, and as tensors that stay on the device."""

import os
import random
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.cases.graphs import VERIFY, Replay
from hal.conformance.cases.stalls import waits_forbidden
from hal.conformance.harness import CACHED, PAD, Rig, Row, refused
from hal.conformance.harness.lanes import run_split
from hal.conformance.harness.schedules import Schedule, tour
from hal.conformance.trial import Trial
from hal.plugins import Kernel

FIELDS = ("past", "pages", "slots", "sources")


def restated(batch: hal.Batch, names: Collection[str], form: Callable[[Any], Any]) -> hal.Batch:
    """With these fields made from arrays. A page table's short rows end in -1."""

    def change(value: Any) -> Any:
        if isinstance(value, dict):
            return {group: change(entry) for group, entry in value.items()}
        if value and isinstance(value[0], list):
            value = [row + [-1] * (max(map(len, value)) + 1 - len(row)) for row in value]
        return form(np.array(value, np.int64)) if value else value

    return replace(batch, **{name: change(getattr(batch, name)) for name in names})


def on_device(
    trial: Trial, *names: str, fields: Collection[str] = FIELDS, wide: bool = False, **options: Any
) -> Rig:
    rig = trial.open(*names, device_lengths=True, **options)
    dtype = torch.int64 if wide else torch.int32

    def restate(batch: hal.Batch) -> hal.Batch:
        bounded = replace(batch, max_past=int(max([0, *batch.past])))
        return restated(bounded, fields, lambda x: torch.tensor(x, dtype=dtype, device=rig.device))

    rig.restate = restate
    return rig


@case()
@each("name", ["attention", "window", "mla", "mamba2"])
@each("bits", [32, 64])
def fields_may_be_arrays(rig: Rig, bits: int) -> None:
    rig.restate = lambda batch: restated(batch, FIELDS, lambda x: x.astype(f"int{bits}"))
    a, b = tour(rig)
    rig.run(Row(b, 1), PAD, Row(a, 1))
    rig.run(Row(rig.fork(a), 4, 3), Row(b, 9))


@case()
@each("name", [*CACHED, "window"])
def every_field_stays_on_the_device(trial: Trial, name: str) -> None:
    rig = on_device(trial, name)
    a, b = tour(rig)
    rig.run(Row(rig.fork(a), 6, 2), PAD, Row(b, 1), spare=3)
    run_split(rig, 2, Row(rig.fork(a), 3), Row(b, 12, 2))
    rig.run(Row(a, 1), Row(b.withdraw(2), 5, snapshots={b.length + 2: rig.sequence()}))


@case()
@each("field", FIELDS)
def one_field_stays_on_the_device(trial: Trial, field: str) -> None:
    rig = on_device(trial, "attention", "window", "linear", fields=[field], wide=True)
    a, saved = rig.sequence(17), rig.sequence()
    rig.run(Row(rig.fork(a), 2), PAD, Row(rig.sequence(), 6, snapshots={3: saved}))
    run_split(rig, 2, Row(rig.fork(a), 7), Row(saved, 1))


@case(slow=True)
@each("name", CACHED)
def random_schedules_with_lengths_on_the_device(trial: Trial, name: str) -> None:
    rig, other = on_device(trial, name, num_pages=128), trial.open(name, num_pages=128)
    original, choices = rig.restate, random.Random(name)

    def restate(batch: hal.Batch) -> hal.Batch:  # a split reads the snapshots' `past`
        return replace(original(batch), past=batch.past) if batch.snapshots else original(batch)

    rig.restate = restate
    Schedule(rig, other, choices).play(4 if trial.driver.emulated else 16)


@case()
@each("name", CACHED)
def a_graph_takes_lengths_from_either_side(trial: Trial, name: str) -> None:
    rig = on_device(trial, name)
    run, a, held = Replay(rig, VERIFY), rig.sequence(13), rig.restate
    for restate in (held, lambda batch: batch, held):
        rig.restate = restate
        run(Row(rig.sequence(), 1), PAD, Row(a, 4, drafts=3))
        a.withdraw(1)


def row_kernels(rig: Rig, name: str) -> list[Kernel[hal.Spec]]:
    kernels = rig.runtime.kernels(name)
    return [kernels["long"], kernels["short"]]


@case(on_device=True)
@each("name", [*CACHED, "window"])
def a_step_waits_only_where_a_kernel_says_so(trial: Trial, name: str) -> None:
    rig = on_device(trial, name)
    waiting = sum(kernel.host_lengths or kernel.host_past for kernel in row_kernels(rig, name))
    if waiting > 1:
        raise Declined("its prefill and its decode both declare a wait")
    a, b = rig.sequence(40), rig.sequence(5)
    work = rig.prepare(Row(rig.fork(a), 1), PAD, Row(b, 4 if waiting else 30, 3))
    with waits_forbidden():
        outputs = rig.forward(rig.plan(work.batch), work.inputs)
    rig.verify(work, outputs)


def knowing_long_rows(rig: Rig) -> None:
    """As an engine does that runs ahead of its drafts: it knows `past` only in a prompt."""
    held, short = rig.restate, rig.runtime.limits.short

    def restate(batch: hal.Batch) -> hal.Batch:
        known = np.where(np.array(batch.new) > short, batch.past, -1)
        return replace(held(batch), known_past=known)

    rig.restate = restate


@case()
@each("name", CACHED)
def the_host_knows_the_past_of_some_rows(trial: Trial, name: str) -> None:
    rig = on_device(trial, name)
    knowing_long_rows(rig)
    a, b, saved = rig.sequence(40), rig.sequence(5), rig.sequence()
    rig.run(Row(b, 4, drafts=3), PAD, Row(a, 30, snapshots={64: saved}))
    run_split(rig, 2, Row(b.withdraw(2), 1), Row(a, 21))


@case(on_device=True)
@each("name", CACHED)
def known_past_spares_prefill_and_snapshots_the_wait(trial: Trial, name: str) -> None:
    rig = on_device(trial, name)
    if any(kernel.host_lengths for kernel in row_kernels(rig, name)):
        raise Declined("a kernel declares a wait")
    knowing_long_rows(rig)
    a, b = rig.sequence(40), rig.sequence(5)
    work = rig.prepare(Row(b, 4, drafts=3), Row(a, 30, snapshots={64: rig.sequence()}))
    with waits_forbidden():
        outputs = rig.forward(rig.plan(work.batch), work.inputs)
    rig.verify(work, outputs)


@case(one_dtype=True)
def a_known_past_that_is_not_the_past_is_refused(trial: Trial) -> None:
    rig = trial.open("linear")
    with refused("known_past"):
        rig.plan(hal.Batch([0], [1], slots=[0], known_past=[3]))


@case(one_dtype=True)
def device_fields_of_the_wrong_form_are_refused(trial: Trial) -> None:
    rig = on_device(trial, "attention", "linear")
    work = rig.prepare(Row(rig.sequence(), 17), Row(rig.sequence(), 1))
    batch: Any = work.batch
    table = next(iter(batch.pages.values())) if isinstance(batch.pages, dict) else batch.pages
    changes: dict[str, dict[str, Any]] = {
        "past": {"past": batch.past.float()},
        "slots": {"slots": batch.slots[:1]},
        "pages": {"pages": table[:, :0]},
        "axes": {"pages": table[:, 0]},
    }
    if rig.device.type != "cpu":
        changes["max_past"] = {"max_past": None}
        changes["new"] = {"new": torch.tensor(batch.new, device=rig.device)}
    for word, change in changes.items():
        with refused("pages" if word == "axes" else word):
            rig.plan(replace(batch, **change))
    assert not work.image.changes()


@case(one_dtype=True)
def hal_check_reads_the_values_on_the_device(trial: Trial) -> None:
    with mock.patch.dict(os.environ, HAL_CHECK="1"):
        rig = on_device(trial, "linear")
    with refused(r"\b99\b"):
        rig.plan(rig.restate(hal.Batch([0], [1], slots=[99])))
