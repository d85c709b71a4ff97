"""Micro-batches: `Batch.split`, lanes, and `after=`."""

import pytest

import hal

from .harness import CACHED, PAD, STATEFUL, Row
from .harness.lanes import run_split


def sizes(parts):
    return [tokens.stop - tokens.start for _, tokens in parts]


@pytest.mark.parametrize("new", [[8192], [60, 40], [49, 10, 41], [2], [1, 1], [3, 0, 4]], ids=str)
@pytest.mark.parametrize("count", [2, 3])
def test_every_batch_of_two_tokens_splits_evenly(new, count):
    parts = hal.Batch([0] * len(new), new).split(count)
    assert len(parts) == min(count, sum(new))
    assert max(sizes(parts)) - min(sizes(parts)) <= 1
    assert [sum(part.new) for part, _ in parts] == sizes(parts)
    assert [token for _, tokens in parts for token in range(sum(new))[tokens]] == [*range(sum(new))]


def test_whole_rows_split_as_evenly_as_they_can():
    assert sizes(hal.Batch([0] * 3, [49, 10, 41]).split(2, cut_rows=False)) == [49, 51]


@pytest.mark.parametrize("name", [*CACHED, "mla-expand", "window"])
def test_a_row_cut_over_lanes(rig):
    a, b = rig.sequence(), rig.sequence()
    assert run_split(rig, 3, Row(a, 20, drafts=3)) == 3
    assert run_split(rig, 2, Row(a.withdraw(3), 1), PAD, Row(b, 12, drafts=2)) == 2
    rig.run(Row(b.withdraw(2), 1))


@pytest.mark.parametrize("name", STATEFUL)
def test_a_split_keeps_every_draft_withdrawable(rig):
    sequence = rig.sequence(13)
    for new in (4, 5, 3):
        run_split(rig, 3, Row(sequence, new, drafts=3))
        sequence.withdraw(3)
    rig.run(Row(sequence, 1))


@pytest.mark.parametrize("name", STATEFUL)
def test_a_cut_fork_with_snapshots_on_both_sides(rig):
    child = rig.fork(rig.sequence(5))
    saved = {position: rig.sequence() for position in (7, 11, 17)}
    assert run_split(rig, 2, Row(child, 12, snapshots=saved)) == 2
    for sequence in (child, *saved.values()):
        rig.export(sequence)


@pytest.mark.parametrize("name", ["ragged"])
def test_ragged_attention_splits_only_between_rows(rig):
    rows = [Row(rig.sequence(), new) for new in (5, 2, 9)]
    assert run_split(rig, 2, *rows, cut_rows=False) == 2
    with pytest.raises(hal.HalError, match="cut"):
        run_split(rig, 2, Row(rig.sequence(), 12))
    with pytest.raises(hal.HalError, match="cut_rows"):
        hal.Batch([0], [12], keys=[20]).split(2)


@pytest.mark.parametrize("name", ["attention", "mamba2"])
def test_a_part_may_not_overtake_the_one_before(rig, name):
    work = rig.prepare(Row(rig.sequence(), 12))
    (head, _), (tail, tokens) = work.batch.split(2)
    second = rig.runtime.plan(tail, lane=1, after=rig.runtime.plan(head))
    with pytest.raises(hal.HalError, match=name):
        rig.call(second, name, {key: tensor[tokens] for key, tensor in work.inputs[name].items()})
    assert not work.image.changes()


@pytest.mark.parametrize("name", CACHED)
def test_planning_a_lane_retires_only_its_own_step(rig):
    kept, retired = (rig.prepare(Row(rig.sequence(), new)) for new in (6, 2))
    live, old = rig.plan(kept.batch, lane=1), rig.plan(retired.batch, lane=0)
    rig.plan(retired.batch, lane=0)
    with pytest.raises(hal.HalError, match="retired"):
        rig.forward(old, retired.inputs)
    rig.verify(kept, rig.forward(live, kept.inputs))
