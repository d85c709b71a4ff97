"""Rule 4: rollback is a shorter `past`, for the next step, a fork, a copy or an export."""

import random
from dataclasses import replace

import pytest

import hal

from .harness import CACHED, LIMITS, STATEFUL, Row, assert_same_bits

RING = 32  # the most cells that a ring of these limits has


@pytest.mark.parametrize("name", [*CACHED, "window"])
def test_any_number_of_drafts_is_withdrawn(rig):
    sequence = rig.sequence(14, drafts=3)
    for withdrawn, new in [(3, 4), (0, 4), (1, 4), (2, 9), (3, 6), (1, 1)]:
        rig.run(Row(sequence.withdraw(withdrawn), new, drafts=min(new, 3)))
    rig.export(sequence, back=1)


@pytest.mark.parametrize("name", CACHED)
def test_drafts_pile_up_over_steps(rig):
    """A draft model adds a token a step, and all of them may be withdrawn at the end."""
    sequence = rig.sequence(5)
    for withdrawn in (3, 1):
        for drafts in (1, 2, 3, 3):
            rig.run(Row(sequence, 1, drafts))
        sequence.withdraw(withdrawn)
    rig.run(Row(sequence, 6))


@pytest.mark.parametrize("name", STATEFUL)
def test_a_whole_prompt_is_withdrawn(rig):
    sequence = rig.sequence(3, drafts=3)
    rig.run(Row(sequence.withdraw(3), 2, drafts=2))
    rig.run(Row(sequence.withdraw(1), 1))


@pytest.mark.parametrize("name", CACHED)
@pytest.mark.parametrize("new", [4, 9])
def test_withdrawn_tokens_leave_no_trace(rig, name, new):
    def after_rollback(factor):
        def alter_drafts(row, tokens):
            for tensor in tokens[name].values():
                tensor[-3:] *= factor

        sequence = rig.sequence(seed=1)
        rig.run(Row(sequence, new, drafts=3), edit=alter_drafts)
        return rig.run(Row(sequence.withdraw(3), 1)), rig.export(sequence)

    assert_same_bits(after_rollback(1), after_rollback(-2))


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("drafts", [0, 3, 15])
def test_a_long_decode_wraps_the_ring(open_rig, driver, name, drafts):
    rig = open_rig(name, limits=replace(LIMITS, drafts=drafts))
    choose = random.Random(drafts).randint
    sequences = [rig.sequence(length) for length in ([5] if driver.emulated else [5, 1, 18])]
    laps = 1.25 if driver.emulated and not drafts else 3
    while sequences[0].length < laps * RING:
        rows = []
        for sequence in sequences:
            sequence.withdraw(choose(0, sequence.length - sequence.settled) // choose(1, 2))
            new = max(choose(1, 1 + drafts), choose(1, 1 + drafts))
            rows.append(Row(sequence, new, min(drafts, sequence.length - sequence.settled + new)))
        rig.run(*rows)
    rig.export(sequences[0], back=drafts)


@pytest.mark.parametrize("name", STATEFUL)
def test_every_draft_is_withdrawn_at_every_ring_position(rig):
    """The sequence gains one token a step, so each fold meets the deepest rollback."""
    sequence = rig.sequence(4, drafts=3)
    for _ in range(18 if rig.driver.emulated else 2 * RING + 2):
        rig.run(Row(sequence.withdraw(3), 4, drafts=3))


@pytest.mark.parametrize("name", STATEFUL)
class TestCheckMode:
    """HAL_CHECK=1 reports what the contract leaves undefined."""

    @pytest.fixture
    def rig(self, open_rig, name, monkeypatch):
        monkeypatch.setenv("HAL_CHECK", "1")
        return open_rig(name)

    def test_legal_histories_pass(self, rig):
        sequence, saved = rig.sequence(7, drafts=2), rig.sequence()
        rig.run(Row(rig.fork(sequence, back=2), 1))
        rig.run(Row(sequence.withdraw(1), 2, drafts=3, snapshots={7: saved}))
        imported = rig.receive(rig.export(sequence, back=3), sequence)
        rig.run(Row(rig.clone(sequence).withdraw(3), 1), Row(saved, 1), Row(imported, 1))

    @pytest.mark.parametrize("past", [20, 24])
    @pytest.mark.parametrize("use", ["step", "fork", "export"])
    def test_a_past_outside_the_drafts_is_reported(self, rig, name, past, use):
        sequence = rig.sequence(23, drafts=2)
        [slot] = sequence.places["state"]
        work = rig.prepare(Row(rig.sequence(), 1))
        batch = hal.Batch([past], [1], slots=[slot if use == "step" else 5], sources=[slot])
        with pytest.raises(hal.HalError, match=rf"\b{past}\b"):
            if use == "export":
                rig.runtime.export_sequence(past, slot=slot)
            else:
                rig.forward(rig.plan(batch), work.inputs)
        assert not work.image.changes()

    def test_drafting_a_settled_token_is_reported(self, rig):
        slots = rig.sequence(23).places["state"]
        work = rig.prepare(Row(rig.sequence(), 1))
        with pytest.raises(hal.HalError, match="drafts"):
            rig.forward(rig.plan(hal.Batch([23], [1], slots=slots, drafts=[3])), work.inputs)

    def test_a_slot_that_holds_nothing_is_reported(self, rig):
        work = rig.prepare(Row(rig.sequence(), 1))
        with pytest.raises(hal.HalError, match=r"\b23\b"):
            rig.forward(rig.plan(hal.Batch([23], [1], slots=[5])), work.inputs)

    def test_running_a_layer_twice_is_reported(self, rig, name):
        work = rig.prepare(Row(rig.sequence(), 2))
        step = rig.plan(work.batch)
        rig.forward(step, work.inputs)
        with pytest.raises(hal.HalError, match=name):
            rig.forward(step, work.inputs)
