"""Micro-batches: `Batch.split`, lanes, and `after=`."""

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import CACHED, PAD, STATEFUL, Rig, Row, refused
from hal.conformance.harness.lanes import run_split


def sizes(parts: list[tuple[hal.Batch, slice]]) -> list[int]:
    return [tokens.stop - tokens.start for _, tokens in parts]


@case()
@each("new", [[8192], [60, 40], [49, 10, 41], [2], [1, 1], [3, 0, 4]])
@each("count", [2, 3])
def every_batch_of_two_tokens_splits_evenly(new: list[int], count: int) -> None:
    parts = hal.Batch([0] * len(new), new).split(count)
    assert len(parts) == min(count, sum(new))
    assert max(sizes(parts)) - min(sizes(parts)) <= 1
    assert [sum(part.new) for part, _ in parts] == sizes(parts)
    assert [token for _, tokens in parts for token in range(sum(new))[tokens]] == [*range(sum(new))]


@case()
def whole_rows_split_as_evenly_as_they_can() -> None:
    assert sizes(hal.Batch([0] * 3, [49, 10, 41]).split(2, cut_rows=False)) == [49, 51]


@case()
@each("name", [*CACHED, "mla-expand", "window"])
def a_row_cut_over_lanes(rig: Rig) -> None:
    a, b = rig.sequence(), rig.sequence()
    assert run_split(rig, 3, Row(a, 20, drafts=3)) == 3
    assert run_split(rig, 2, Row(a.withdraw(3), 1), PAD, Row(b, 12, drafts=2)) == 2
    rig.run(Row(b.withdraw(2), 1))


@case()
@each("name", STATEFUL)
def a_split_keeps_every_draft_withdrawable(rig: Rig) -> None:
    sequence = rig.sequence(13)
    for new in (4, 5, 3):
        run_split(rig, 3, Row(sequence, new, drafts=3))
        sequence.withdraw(3)
    rig.run(Row(sequence, 1))


@case()
@each("name", STATEFUL)
def a_cut_fork_with_snapshots_on_both_sides(rig: Rig) -> None:
    child = rig.fork(rig.sequence(5))
    saved = {position: rig.sequence() for position in (7, 11, 17)}
    assert run_split(rig, 2, Row(child, 12, snapshots=saved)) == 2
    for sequence in (child, *saved.values()):
        rig.export(sequence)


@case()
@each("name", ["ragged"])
def ragged_attention_splits_only_between_rows(rig: Rig) -> None:
    rows = [Row(rig.sequence(), new) for new in (5, 2, 9)]
    assert run_split(rig, 2, *rows, cut_rows=False) == 2
    with refused("cut"):
        run_split(rig, 2, Row(rig.sequence(), 12))
    with refused("cut_rows"):
        hal.Batch([0], [12], keys=[20]).split(2)


@case()
@each("name", ["attention", "mamba2"])
def a_part_may_not_overtake_the_one_before(rig: Rig, name: str) -> None:
    work = rig.prepare(Row(rig.sequence(), 12))
    (head, _), (tail, tokens) = work.batch.split(2)
    second = rig.runtime.plan(tail, lane=1, after=rig.runtime.plan(head))
    with refused(name):
        rig.call(second, name, {key: tensor[tokens] for key, tensor in work.inputs[name].items()})
    assert not work.image.changes()


@case()
@each("name", CACHED)
def planning_a_lane_retires_only_its_own_step(rig: Rig) -> None:
    kept, retired = (rig.prepare(Row(rig.sequence(), new)) for new in (6, 2))
    live, old = rig.plan(kept.batch, lane=1), rig.plan(retired.batch, lane=0)
    rig.plan(retired.batch, lane=0)
    with refused("retired"):
        rig.forward(old, retired.inputs)
    rig.verify(kept, rig.forward(live, kept.inputs))
