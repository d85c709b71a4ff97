"""Rule 4: a history that a slot does not have is refused, and never gives a plausible number."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from unittest import mock

import torch

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.cases.batch_forms import on_device
from hal.conformance.cases.graphs import MIXED, VERIFY, Replay
from hal.conformance.cases.stalls import waits_forbidden
from hal.conformance.harness import STATEFUL, MemoryImage, Rig, Row, Work, refused
from hal.conformance.harness.layers import Result
from hal.conformance.trial import Trial

EVERY_KERNEL = (*STATEFUL, "conv-narrow", "mamba2-odd", "delta-channel")
LENGTH = 23  # of the sequence that is misused; its last 2 tokens are drafts


def waiting(trial: Trial, name: str) -> Rig:
    with mock.patch.dict(os.environ, HAL_CHECK="1"):
        return trial.open(name)


def misstated(rig: Rig, row: Row, past: int, spare: int = 0) -> tuple[Work, Work]:
    """A step whose second row states this `past`, and what its first row alone must give."""
    neighbour, restate = Row(rig.sequence(9), 1), rig.restate
    rig.restate = lambda batch: batch
    work = rig.prepare(neighbour, row, spare=spare)
    rig.restate = restate
    wrong = replace(work.batch, past=[9, past])
    if saved := list(row.snapshots.values()):
        [slot] = saved[0].places["state"]
        wrong = replace(wrong, snapshots=[(1, past + 2, slot)], known_past=[9, past])
    owned = dict.fromkeys(work.owned, neighbour.sequence.places["state"])
    if (wrong := restate(wrong)).max_past is None:
        wrong = replace(wrong, known_past=None)
    inputs = {name: {key: x[:1] for key, x in own.items()} for name, own in work.inputs.items()}
    alone = replace(work, rows=(neighbour,), inputs=inputs, owned=owned)
    return replace(work, batch=wrong), alone


def assert_refuses(
    rig: Rig, wrong: Work, alone: Work, run: Callable[[Work], Mapping[str, Result]]
) -> None:
    """At once, with nothing written. Or on the device, in that row alone, and by a later plan."""
    [name], sequence = rig.layers, wrong.rows[1].sequence
    [slot] = (sequence.source or sequence).places["state"]
    where = rf"layer '{name}', slot {slot}\b"
    try:
        out, _ = run(wrong)[name]
    except hal.HalError as error:
        with refused(where):
            raise error
        assert not wrong.image.changes(), "a refused call wrote to a cache"
        return
    assert out[wrong.spans[1]].isnan().all(), "the row's outputs are not all NaN"
    rig.check_outputs(alone, {name: (out[:1], None)})
    stray = wrong.image.changes(alone.owned)
    assert not stray, f"a refused row changed {stray}"
    with refused(where):
        rig.plan(hal.Batch([0], [0]))


def eagerly(rig: Rig) -> Callable[[Work], Mapping[str, Result]]:
    return lambda work: rig.forward(rig.plan(work.batch), work.inputs)


@case()
@each("name", STATEFUL)
def legal_histories_pass(trial: Trial, name: str) -> None:
    rig = waiting(trial, name)
    sequence, saved = rig.sequence(7, drafts=2), rig.sequence()
    rig.run(Row(rig.fork(sequence, back=2), 1))
    rig.run(Row(sequence.withdraw(1), 2, drafts=3, snapshots={7: saved}))
    imported = rig.receive(rig.export(sequence, back=3), sequence)
    rig.run(Row(rig.clone(sequence).withdraw(3), 1), Row(saved, 1), Row(imported, 1))


@case()
@each("name", EVERY_KERNEL)
@each(
    "past, new, drafts, fork",
    [
        (LENGTH + 1, 1, 0, False),
        (LENGTH - 3, 4, 3, False),
        (LENGTH - 3, 9, 0, False),
        (LENGTH - 5, 8, 3, False),  # its drafts begin where the slot ends
        (LENGTH + 1, 1, 0, True),
        (LENGTH + 1, 9, 0, True),
    ],
)
def a_past_that_the_slot_cannot_give_is_refused(
    trial: Trial, name: str, past: int, new: int, drafts: int, fork: bool
) -> None:
    rig = on_device(trial, name)
    sequence = rig.sequence(LENGTH, drafts=2)
    misused = rig.fork(sequence) if fork else rig.clone(sequence)
    assert_refuses(rig, *misstated(rig, Row(misused, new, drafts), past), eagerly(rig))
    rig.run(Row(sequence.withdraw(1), 2))


@case()
@each("name", STATEFUL)
def a_refused_row_leaves_its_snapshot_alone(trial: Trial, name: str) -> None:
    """That slot holds another sequence, of just the length that the row goes on from."""
    rig = on_device(trial, name)
    row = Row(rig.sequence(LENGTH), 9, snapshots={LENGTH + 2: rig.sequence(LENGTH + 3)})
    assert_refuses(rig, *misstated(rig, row, LENGTH + 1), eagerly(rig))


@case(slow=True)
@each("name", ["conv", "mamba2", "linear"])
def a_row_that_is_cut_into_segments_is_refused_whole(trial: Trial, name: str) -> None:
    rig = on_device(trial, name, limits=hal.Limits(2, 640, 1024))
    assert_refuses(rig, *misstated(rig, Row(rig.sequence(LENGTH), 600), LENGTH + 1), eagerly(rig))


@case()
@each("name", STATEFUL)
def drafting_a_settled_token_is_refused(trial: Trial, name: str) -> None:
    rig = on_device(trial, name)
    sequence = rig.sequence(LENGTH)
    wrong, alone = misstated(rig, Row(sequence, 1), LENGTH)
    wrong = replace(wrong, batch=replace(wrong.batch, drafts=[0, 3]))
    assert_refuses(rig, wrong, alone, eagerly(rig))


@case()
@each("name", STATEFUL)
def a_slot_that_holds_nothing_is_refused(trial: Trial, name: str) -> None:
    rig = on_device(trial, name)
    assert_refuses(rig, *misstated(rig, Row(rig.sequence(), 1), LENGTH), eagerly(rig))


@case()
@each("name", STATEFUL)
@each("bucket, new", [(VERIFY, 4), (MIXED, 9)])
def a_graph_refuses_one_row(trial: Trial, name: str, bucket: hal.Bucket, new: int) -> None:
    rig = on_device(trial, name)
    replay, sequence = Replay(rig, bucket), rig.sequence(LENGTH, drafts=2)
    row = Row(rig.clone(sequence), new, drafts=3)
    assert_refuses(rig, *misstated(rig, row, LENGTH + 1, bucket.tokens - new - 1), replay.run)
    replay(Row(sequence.withdraw(2), 1))


@case(on_device=True)
@each("name", STATEFUL)
def refusing_a_row_waits_for_nothing(trial: Trial, name: str) -> None:
    rig = trial.open(name)
    wrong, _ = misstated(rig, Row(rig.sequence(LENGTH), 1), LENGTH + 1)
    with waits_forbidden():
        eagerly(rig)(wrong)
    torch.accelerator.synchronize(rig.device)
    with waits_forbidden(), refused(rf"past of {LENGTH + 1}\b"):
        rig.plan(hal.Batch([0], [0]))


@case()
@each("name", STATEFUL)
def hal_check_refuses_at_the_call(trial: Trial, name: str) -> None:
    rig = waiting(trial, name)
    wrong, _ = misstated(rig, Row(rig.sequence(LENGTH), 1), LENGTH + 1)
    with refused(naming=(LENGTH, LENGTH + 1)):
        eagerly(rig)(wrong)
    assert not wrong.image.changes()


@case()
@each("name", STATEFUL)
@each("length", [LENGTH - 3, LENGTH + 1])
def an_export_that_the_slot_cannot_give_is_refused(rig: Rig, length: int) -> None:
    [slot] = rig.sequence(LENGTH, drafts=2).places["state"]
    with refused(naming=(length, LENGTH)):
        rig.runtime.export_sequence(length, slot=slot)


@case()
@each("name", STATEFUL)
def running_a_layer_twice_is_refused(rig: Rig, name: str) -> None:
    work = rig.prepare(Row(rig.sequence(), 2))
    step = rig.plan(work.batch)
    rig.forward(step, work.inputs)
    with refused(name):
        rig.forward(step, work.inputs)


@case()
@each("name", STATEFUL)
def copied_slots_keep_their_drafts(rig: Rig) -> None:
    original, copy = rig.sequence(LENGTH, drafts=2), rig.sequence()
    copy.become(original, LENGTH)
    copy.settled = original.settled
    rig.runtime.copy_slots([(original.places["state"][0], copy.places["state"][0])])
    rig.run(Row(copy.withdraw(2), 1), Row(original, 1))


@case()
@each("name", ["mamba2", "linear", "delta"])
def without_a_span_the_host_checks_what_it_can_see(trial: Trial, name: str) -> None:
    """The engine may put any state there, so the host objects only to one that hal left."""
    if trial.driver.device.type != "cpu":
        raise Declined("the host would have to wait for the device")
    rig = trial.open_bare(name)
    long, short = rig.sequence(LENGTH), rig.sequence(5)
    assert_refuses(rig, *misstated(rig, Row(rig.fork(long), 1), LENGTH + 1), eagerly(rig))
    image, state = MemoryImage(rig.runtime.caches), rig.runtime.caches[name]["state"]
    state[short.places["state"]] = state[long.places["state"]]
    assert image.changes()
    short.become(long, LENGTH)
    rig.run(Row(short, 1))
    rig.runtime.copy_slots([(long.places["state"][0], short.places["state"][0])])
    with refused(naming=[LENGTH, LENGTH + 1]):
        rig.runtime.export_sequence(LENGTH + 1, slot=short.places["state"][0])


@case(on_device=True, one_dtype=True)
def wrong_values_on_the_device_are_refused_by_a_later_plan(trial: Trial) -> None:
    rig = on_device(trial, "linear")
    rig.plan(rig.restate(hal.Batch([0, 0], [1, 1], slots=[3, 3])))
    torch.accelerator.synchronize(rig.device)
    with waits_forbidden(), refused("slot 3 .* twice"):
        rig.plan(hal.Batch([0], [0]))
    rig.run(Row(rig.sequence(), 1))
