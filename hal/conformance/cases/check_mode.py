"""HAL_CHECK=1 reports what the contract leaves undefined."""

import os
from unittest import mock

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import STATEFUL, Rig, Row, refused
from hal.conformance.trial import Trial


def checking(trial: Trial, name: str) -> Rig:
    with mock.patch.dict(os.environ, HAL_CHECK="1"):
        return trial.open(name)


@case()
@each("name", STATEFUL)
def legal_histories_pass(trial: Trial, name: str) -> None:
    rig = checking(trial, name)
    sequence, saved = rig.sequence(7, drafts=2), rig.sequence()
    rig.run(Row(rig.fork(sequence, back=2), 1))
    rig.run(Row(sequence.withdraw(1), 2, drafts=3, snapshots={7: saved}))
    imported = rig.receive(rig.export(sequence, back=3), sequence)
    rig.run(Row(rig.clone(sequence).withdraw(3), 1), Row(saved, 1), Row(imported, 1))


@case()
@each("name", STATEFUL)
@each("past", [20, 24])
@each("use", ["step", "fork", "export"])
def a_past_outside_the_drafts_is_reported(trial: Trial, name: str, past: int, use: str) -> None:
    rig = checking(trial, name)
    sequence = rig.sequence(23, drafts=2)
    [slot] = sequence.places["state"]
    work = rig.prepare(Row(rig.sequence(), 1))
    batch = hal.Batch([past], [1], slots=[slot if use == "step" else 5], sources=[slot])
    with refused(rf"\b{past}\b"):
        if use == "export":
            rig.runtime.export_sequence(past, slot=slot)
        else:
            rig.forward(rig.plan(batch), work.inputs)
    assert not work.image.changes()


@case()
@each("name", STATEFUL)
def drafting_a_settled_token_is_reported(trial: Trial, name: str) -> None:
    rig = checking(trial, name)
    slots = rig.sequence(23).places["state"]
    work = rig.prepare(Row(rig.sequence(), 1))
    with refused("drafts"):
        rig.forward(rig.plan(hal.Batch([23], [1], slots=slots, drafts=[3])), work.inputs)


@case()
@each("name", STATEFUL)
def a_slot_that_holds_nothing_is_reported(trial: Trial, name: str) -> None:
    rig = checking(trial, name)
    work = rig.prepare(Row(rig.sequence(), 1))
    with refused(r"\b23\b"):
        rig.forward(rig.plan(hal.Batch([23], [1], slots=[5])), work.inputs)


@case()
@each("name", STATEFUL)
def running_a_layer_twice_is_reported(trial: Trial, name: str) -> None:
    rig = checking(trial, name)
    work = rig.prepare(Row(rig.sequence(), 2))
    step = rig.plan(work.batch)
    rig.forward(step, work.inputs)
    with refused(name):
        rig.forward(step, work.inputs)
