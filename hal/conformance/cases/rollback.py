"""Rule 4: rollback is a shorter `past`, for the next step, a fork, a copy or an export."""

import random
from dataclasses import replace

from hal.conformance.case import case, each
from hal.conformance.harness import CACHED, LIMITS, STATEFUL, Rig, Row, Tokens, assert_same_bits
from hal.conformance.trial import Trial

RING = 32  # the most cells that a ring of these limits has


@case()
@each("name", [*CACHED, "window"])
def any_number_of_drafts_is_withdrawn(rig: Rig) -> None:
    sequence = rig.sequence(14, drafts=3)
    for withdrawn, new in [(3, 4), (0, 4), (1, 4), (2, 9), (3, 6), (1, 1)]:
        rig.run(Row(sequence.withdraw(withdrawn), new, drafts=min(new, 3)))
    rig.export(sequence, back=1)


@case()
@each("name", CACHED)
def drafts_pile_up_over_steps(rig: Rig) -> None:
    """A draft model adds a token a step, and all of them may be withdrawn at the end."""
    sequence = rig.sequence(5)
    for withdrawn in (3, 1):
        for drafts in (1, 2, 3, 3):
            rig.run(Row(sequence, 1, drafts))
        sequence.withdraw(withdrawn)
    rig.run(Row(sequence, 6))


@case()
@each("name", STATEFUL)
def a_whole_prompt_is_withdrawn(rig: Rig) -> None:
    sequence = rig.sequence(3, drafts=3)
    rig.run(Row(sequence.withdraw(3), 2, drafts=2))
    rig.run(Row(sequence.withdraw(1), 1))


@case()
@each("name", CACHED)
@each("new", [4, 9])
def withdrawn_tokens_leave_no_trace(rig: Rig, name: str, new: int) -> None:
    def after_rollback(factor: int) -> object:
        def alter_drafts(row: Row, tokens: dict[str, Tokens]) -> None:
            for tensor in tokens[name].values():
                tensor[-3:] *= factor if tensor.is_floating_point() else 1

        sequence = rig.sequence(seed=1)
        rig.run(Row(sequence, new, drafts=3), edit=alter_drafts)
        return rig.run(Row(sequence.withdraw(3), 1)), rig.export(sequence)

    assert_same_bits(after_rollback(1), after_rollback(-2))


@case(slow=True)
@each("name", STATEFUL)
@each("drafts", [0, 3, 15])
def a_long_decode_wraps_the_ring(trial: Trial, name: str, drafts: int) -> None:
    rig = trial.open(name, limits=replace(LIMITS, drafts=drafts))
    choose = random.Random(drafts).randint
    sequences = [rig.sequence(length) for length in ([5] if trial.driver.emulated else [5, 1, 18])]
    laps = 1.25 if trial.driver.emulated and not drafts else 3
    while sequences[0].length < laps * RING:
        rows = []
        for sequence in sequences:
            sequence.withdraw(choose(0, sequence.length - sequence.settled) // choose(1, 2))
            new = max(choose(1, 1 + drafts), choose(1, 1 + drafts))
            rows.append(Row(sequence, new, min(drafts, sequence.length - sequence.settled + new)))
        rig.run(*rows)
    rig.export(sequences[0], back=drafts)


@case()
@each("name", STATEFUL)
def every_draft_is_withdrawn_at_every_ring_position(rig: Rig) -> None:
    """The sequence gains one token a step, so each fold meets the deepest rollback."""
    sequence = rig.sequence(4, drafts=3)
    for _ in range(18 if rig.driver.emulated else 2 * RING + 2):
        rig.run(Row(sequence.withdraw(3), 4, drafts=3))


@case()
@each("name", [*STATEFUL, "delta-channel"])
@each("value", ["inf", "-inf", "nan"])
def a_withdrawn_draft_may_hold_anything(rig: Rig, name: str, value: str) -> None:
    """In any one of its inputs, and whether or not the step folds the ring."""
    sequence = rig.sequence(2)
    for argument in rig.prepare(spare=1).inputs[name]:
        work = rig.prepare(Row(sequence, 4, drafts=3))
        work.inputs[name][argument][3] = float(value)
        rig.forward(rig.plan(work.batch), work.inputs)
        rig.run(Row(sequence.withdraw(1), 1))
