"""Attention in chunks, and in both directions inside a range. A kernel must opt in to each."""

import random
from dataclasses import replace
from typing import Any

import torch

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.cases.batch_forms import on_device
from hal.conformance.harness import PAD, Rig, Row, assert_close, assert_lse_close, poison, refused
from hal.conformance.harness.layers import Paged
from hal.conformance.harness.schedules import Schedule, tour
from hal.conformance.harness.work import Work
from hal.conformance.trial import Trial

PLAIN = hal.Attention(heads=4, kv_heads=2, head_dim=32)
CHUNK = 20  # which pages and tiles do not divide
CHUNKED = {"chunked": Paged(replace(PLAIN, chunk=CHUNK))}
# The first two heed the batch's ranges, and the third stays causal.
BIDIRECTIONAL = {
    "both-ways": Paged(replace(PLAIN, bidirectional=True)),
    "windowed": Paged(replace(PLAIN, bidirectional=True, window=7, sinks=True)),
    "causal": Paged(PLAIN),
}
Ranges = list[tuple[int, int, int]]


@case()
def a_finished_chunk_is_never_read(trial: Trial) -> None:
    """Its cells hold NaN, also in a page that the next chunk shares, and its pages are junk."""
    rig = trial.open(layers=CHUNKED)
    size, sequence = rig.runtime.page_size, rig.sequence(CHUNK - 1)
    for new in (1, 1, 5, 3 * CHUNK, 14, 1):
        for token in range(sequence.length // CHUNK * CHUNK):
            page = sequence.places[f"chunk-{CHUNK}"][token // size]
            rig.edit_token("chunked", page, token % size, lambda x: [*map(poison, x.values())])
        rig.run(Row(sequence, new))


@case()
@each("lengths", ["host", "device"])
def drafts_cross_the_end_of_a_chunk_and_come_back(trial: Trial, lengths: str) -> None:
    rig = on_device(trial, layers=CHUNKED) if lengths == "device" else trial.open(layers=CHUNKED)
    tour(rig)
    sequence = rig.sequence(2 * CHUNK - 2)
    rig.run(Row(sequence, 4, drafts=3), Row(rig.sequence(), 2 * CHUNK + 1))
    rig.run(Row(sequence.withdraw(3), 3))


@case()
@each("length", [CHUNK, CHUNK + 9])
def an_export_holds_only_the_last_chunk(trial: Trial, length: int) -> None:
    rig = trial.open(layers=CHUNKED)
    sequence = rig.sequence(length)
    data = rig.export(sequence)
    assert len(data["chunked/k"]) == length % CHUNK
    rig.run(Row(rig.receive(data, sequence), 5))


@case(slow=True)
def random_schedules_in_chunks_equal_one_pass(trial: Trial) -> None:
    rig, other = (trial.open(layers=CHUNKED, num_pages=128) for _ in range(2))
    Schedule(rig, other, random.Random(0)).play(5 if trial.driver.emulated else 24)


def check_ranges(rig: Rig, work: Work, ranges: Ranges, outputs: Any) -> None:
    for name, (out, lse) in outputs.items():
        spec, sinks = rig.layers[name].spec, rig.home_parameters[name].get("sinks")
        for index, (row, tokens) in enumerate(zip(work.rows, work.spans)):
            if row.new:
                q, k, v = (work.histories[index][name][part] for part in "qkv")
                own = [(start, end) for at, start, end in ranges if at == index]
                want, want_lse = spec.reference(q[-row.new :], k, v, sinks=sinks, bidirectional=own)
                assert_close(out[tokens], want, rig.dtype, f"{name}, row {index}")
                assert_lse_close(lse[tokens], want_lse, rig.dtype, f"LSE of {name}, row {index}")


def run_ranges(rig: Rig, rows: list[Row], ranges: Ranges, **options: Any) -> None:
    work = rig.prepare(*rows)
    step = rig.plan(replace(work.batch, bidirectional=ranges), **options)
    check_ranges(rig, work, ranges, rig.forward(step, work.inputs))


@case()
@each("lengths", ["host", "device"])
def tokens_of_a_range_see_each_other(trial: Trial, lengths: str) -> None:
    """Ranges that touch, pass a window or a tile, begin in the past, lie in a short row, or are not
    in the step at all."""
    layers = BIDIRECTIONAL
    rig = on_device(trial, layers=layers) if lengths == "device" else trial.open(layers=layers)
    a, b, c = rig.sequence(), rig.sequence(9), rig.sequence(30)
    ranges = [(3, 0, 3), (3, 3, 5), (3, 10, 150), (0, 9, 12), (2, 25, 36), (2, 2, 7), (2, 50, 60)]
    run_ranges(rig, [Row(b, 3), PAD, Row(c, 12, drafts=2), Row(a, 151)], [*ranges, (1, 0, 5)])
    run_ranges(rig, [Row(a, 1), Row(b, 20)], [(0, 10, 150)])


@case()
def one_graph_serves_steps_with_and_without_ranges(trial: Trial) -> None:
    rig = trial.open(layers={"both-ways": BIDIRECTIONAL["both-ways"]})
    bucket = hal.Bucket(rows=2, tokens=16, max_new=14)
    if not rig.runtime.can_capture(bucket):
        raise Declined("the kernels cannot be captured")
    a, b = rig.sequence(5), rig.sequence()
    drawn = rig.layers["both-ways"].tokens(torch.Generator().manual_seed(0), bucket.tokens)
    inputs = {name: tensor.to(rig.device, rig.dtype) for name, tensor in drawn.items()}
    replay = rig.runtime.capture(lambda step: rig.forward(step, {"both-ways": inputs}), bucket)
    steps: list[Ranges] = [[(0, 6, 8), (1, 1, 12)], []]
    for ranges in steps:
        work = rig.prepare(Row(a, 3), Row(b, 13))
        for name, tensor in inputs.items():
            tensor.copy_(work.inputs["both-ways"][name])
        check_ranges(rig, work, ranges, replay(replace(work.batch, bidirectional=ranges)))


@case()
def a_split_never_cuts_a_range(trial: Trial) -> None:
    rig = trial.open(layers={"both-ways": BIDIRECTIONAL["both-ways"]})
    work = rig.prepare(Row(rig.sequence(), 20), PAD, Row(rig.sequence(4), 9))
    ranges = [(0, 2, 19), (2, 5, 13)]
    results = []
    for lane, (part, tokens) in enumerate(replace(work.batch, bidirectional=ranges).split(2)):
        inputs = {name: tensor[tokens] for name, tensor in work.inputs["both-ways"].items()}
        results.append(rig.call(rig.plan(part, lane=lane), "both-ways", inputs))
    out, lse = (torch.cat(parts) for parts in zip(*results))
    check_ranges(rig, work, ranges, {"both-ways": (out, lse)})


@case(one_dtype=True)
@each(
    "layer, ranges, words",
    [
        ("both-ways", [(0, 2, 9)], "cut by the step's end"),
        ("both-ways", [(0, 2, 8)], "holds drafts"),
        ("both-ways", [(0, 0, 3), (0, 2, 5)], "overlaps"),
        ("both-ways", [(0, 3, 3)], "before its end"),
        ("both-ways", [(1, 0, 3)], "row"),
        ("causal", [(0, 0, 3)], "no layer has bidirectional"),
    ],
)
def a_range_that_cannot_be_served_is_refused(
    trial: Trial, layer: str, ranges: Ranges, words: str
) -> None:
    rig = trial.open(layers={layer: BIDIRECTIONAL[layer]})
    work = rig.prepare(Row(rig.sequence(), 8, drafts=1))
    with refused(words):
        rig.plan(replace(work.batch, bidirectional=ranges))
