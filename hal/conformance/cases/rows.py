"""Rules 2, 5 and 6: rows are independent, scratch is not trusted, and padding does nothing."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import (
    CACHED,
    ENTRIES,
    FAMILIES,
    LIMITS,
    PAD,
    PAGED,
    Rig,
    Row,
    Tokens,
    assert_same_bits,
    poison,
)
from hal.conformance.trial import Trial

WITH_EXPAND = [*FAMILIES, "mla-expand"]
COMPANY = {"alone": (), "after-3": (3,), "after-129": (129,), "after-61-rows": (2,) * 61}


@case()
@each("name", WITH_EXPAND)
def rows_come_in_any_order(rig: Rig) -> None:
    """The short and long rows interleave, and 3 tokens is a prefill that takes the short kernel."""
    decoding, prefilling = rig.sequence(), rig.sequence()
    rig.run(Row(decoding, 6), Row(prefilling, 1))
    orders = list(itertools.permutations(range(3)))
    for order in orders[::5] if rig.driver.emulated else orders:
        rows = [Row(decoding, 1), Row(prefilling, 7), Row(rig.sequence(), 3)]
        rig.run(*(rows[index] for index in order))


@case()
@each("name", WITH_EXPAND)
def a_neighbours_values_never_change_a_bit(rig: Rig) -> None:
    def watched(neighbour_seed: int, gain: int) -> object:
        long, short = rig.sequence(seed=1), rig.sequence(seed=2)
        first, second = (rig.sequence(seed=neighbour_seed + offset) for offset in (0, 1))

        def amplify(row: Row, tokens: dict[str, Tokens]) -> None:
            if row.sequence in (first, second):
                for arguments in tokens.values():
                    arguments.get("v", arguments.get("x", torch.ones(1))).mul_(gain)

        fresh = rig.run(Row(first, 3), Row(long, 21), Row(second, 9), Row(short, 2), edit=amplify)
        cached = rig.run(Row(second, 6), Row(long, 7), Row(first, 1), Row(short, 1), edit=amplify)
        return fresh[1::2], cached[1::2]

    assert_same_bits(watched(10, gain=1), watched(20, gain=16))


@case()
@each("name", FAMILIES)
@each("company", COMPANY)
def a_long_row_in_any_company(trial: Trial, name: str, company: str) -> None:
    before = COMPANY[company]
    rig = trial.open(name, limits=replace(LIMITS, rows=62), num_pages=96, num_slots=62)
    before, length = (before[:5], 70) if trial.driver.emulated else (before, 300)
    rig.run(*(Row(rig.sequence(), new) for new in (*before, length)))


@case()
@each("name", [*PAGED, *ENTRIES])
@each("new", [1, 6])
def a_row_reads_pages_that_another_writes_in_the_same_step(rig: Rig, new: int) -> None:
    writer, reader = rig.sequence(seed=5), rig.sequence(seed=5)
    page = rig.runtime.page_size
    rig.prepare(Row(reader, page))  # the same tokens as the writer's, never run
    writer.places = {group: [*pages] for group, pages in reader.places.items()}
    work = rig.prepare(Row(reader, new), Row(writer, page))
    rig.verify(work, rig.forward(rig.plan(work.batch), work.inputs))


@case()
@each("name", WITH_EXPAND)
def shared_scratch_may_hold_anything(rig: Rig) -> None:
    def request(fill: Callable[[Tensor], object]) -> object:
        sequence, results = rig.sequence(seed=3), []
        for new in (20, 5, 1):
            work = rig.prepare(Row(sequence, new))
            step = rig.runtime.plan(work.batch)
            fill(rig.runtime.workspace)
            results.append(rig.verify(work, rig.forward(step, work.inputs)))
        return results

    assert_same_bits(request(poison), request(torch.Tensor.zero_))


@case()
@each("name", WITH_EXPAND)
def padding_rows_anywhere(rig: Rig) -> None:
    """Rows of 2 and 6 tokens, as if right-padded to 6: the padding neither decays nor flushes."""
    short, long = rig.sequence(), rig.sequence()
    rig.run(PAD, Row(long, 6), PAD, PAD, Row(short, 2), PAD, spare=4)
    rig.run(Row(short, 1), PAD, Row(long, 1), spare=17)
    rig.run(Row(long, 3), PAD)
    rig.export(short)


@case()
@each("name", FAMILIES)
@each("rows, spare", [(0, 0), (2, 0), (2, 3)])
def a_step_of_nothing(rig: Rig, rows: int, spare: int) -> None:
    assert rig.run(*[PAD] * rows, spare=spare) == [{}] * rows


@case()
@each("name", CACHED)
@each("form", ["array", "int32", "int64"])
def fields_may_be_arrays_or_tensors(rig: Rig, form: str) -> None:
    def convert(values: Any) -> Any:
        if values is None:
            return None
        if isinstance(values[0], list):
            values = [(row + [-1] * 5)[:5] for row in values]
        return (
            torch.tensor(values).numpy()
            if form == "array"
            else torch.tensor(values).to(getattr(torch, form))
        )

    work = rig.prepare(Row(rig.sequence(), 17, drafts=1), PAD, Row(rig.sequence(), 1))
    batch = work.batch
    fields = (convert(field) for field in (batch.past, batch.new, batch.pages, batch.slots))
    step = rig.plan(hal.Batch(*fields, drafts=convert(batch.drafts)))
    rig.verify(work, rig.forward(step, work.inputs))
