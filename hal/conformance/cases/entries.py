"""Sparse attention and compressed pages: what an index may reach, and what an entry holds."""

import os
from dataclasses import replace
from unittest import mock

import torch

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import (
    LIMITS,
    PAD,
    Rig,
    Row,
    Tokens,
    Work,
    assert_close,
    assert_lse_close,
    assert_same_bits,
    refused,
)
from hal.conformance.harness.entry_layers import Sparse
from hal.conformance.trial import Trial

CHOSEN = ("sparse", "sparse-latent", "sparse-fp8")
PACKED = ("indexer-fp8", "sparse-fp8")


@case()
@each("name", [*CHOSEN, "sparse-odd"])
def a_token_may_choose_nothing(rig: Rig, name: str) -> None:
    """Or only the last of its row. The output is then 0, and the LSE -inf or the sink."""

    def empty(row: Row, tokens: dict[str, Tokens]) -> None:
        tokens[name]["indices"][::2] = -1
        tokens[name]["indices"][1::2, :-1] = -1

    rig.run(Row(rig.sequence(9), 2), PAD, Row(rig.sequence(), 8), edit=empty)


def with_unseen_indices(rig: Rig, name: str, index: str) -> tuple[Work, list[int]]:
    """A step in which one token of a short and of a long row has such an index, and which."""
    rig.sequence(40)  # so that a stray read would find numbers, where free pages hold NaN
    work = rig.prepare(Row(rig.sequence(19), 2), Row(rig.sequence(5), 9))
    spec, positions = rig.layers[name].spec, {0: 19, 5: 8}
    for token, position in positions.items():
        unseen = {"next": spec.visible(position), "next_page": 70, "largest": 2**31 - 1}
        work.inputs[name]["indices"][token, 3] = unseen[index]
    return work, list(positions)


@case()
@each("name", CHOSEN)
@each("index", ["next", "next_page", "largest"])
def an_unseen_index_spoils_its_token_alone(rig: Rig, name: str, index: str) -> None:
    """As on an accelerator, where the host does not look at the indices."""
    work, spoilt = with_unseen_indices(rig, name, index)
    with mock.patch("hal.runtime.dispatch.check_indices"):
        out, lse = rig.forward(rig.plan(work.batch), work.inputs)[name]
    assert lse is not None
    assert out[spoilt].isnan().all() and lse[spoilt].isnan().all(), "it gave numbers"
    layer, parameters = rig.layers[name], rig.home_parameters[name]
    for row, span, history in zip(work.rows, work.spans, work.histories):
        want, want_lse = layer.expected(history[name], parameters, row.new)
        assert want_lse is not None
        others = [token not in spoilt for token in range(span.start, span.stop)]
        assert_close(out[span][others], want[others], rig.dtype)
        assert_lse_close(lse[span][others], want_lse[others], rig.dtype)


@case(one_dtype=True)
def an_unseen_index_is_refused_where_the_host_checks(trial: Trial) -> None:
    with mock.patch.dict(os.environ, HAL_CHECK="1"):
        rig = trial.open("sparse")
    work, _ = with_unseen_indices(rig, "sparse", "next_page")
    with refused("row 0", naming=[19, 70]):
        rig.forward(rig.plan(work.batch), work.inputs)
    assert not work.image.changes()


@case()
def more_chosen_entries_than_any_tile(trial: Trial) -> None:
    layer = Sparse(replace(trial.layer("sparse-fp8").spec, top_k=384))
    rig = trial.open(layers={"sparse": layer})
    a, b = rig.imagine(400), rig.imagine(30)
    rig.run(Row(a, 1))
    rig.run(Row(b, 2), Row(a, 6))


@case()
@each("name", ["sparse", "sparse-compressed"])
def large_scores_stay_finite(rig: Rig, name: str) -> None:
    def shift(row: Row, tokens: dict[str, Tokens]) -> None:
        tokens[name]["k"][..., 0] = 28
        tokens[name]["q"].zero_()
        tokens[name]["q"][:, ::2, 0] = 96
        tokens[name]["q"][:, 1::2, 0] = -96

    sequence = rig.sequence()
    for new in (20, 2):
        rig.run(Row(sequence, new), edit=shift)


@case()
@each("name", ["compressor"])
def extreme_gates_stay_finite(rig: Rig, name: str) -> None:
    def amplify(row: Row, tokens: dict[str, Tokens]) -> None:
        tokens[name]["gates"].round_().mul_(64)[:, ::2] -= 512

    rig.set_parameters(name, bias=rig.home_parameters[name]["bias"].round())
    sequence = rig.sequence()
    for new in (19, 1):
        rig.run(Row(sequence, new), edit=amplify)


@case()
@each("name", ["indexer-odd", "sparse-compressed", "compressor", "compressor-mean"])
def a_withdrawn_draft_leaves_no_trace_in_the_entry_it_completed(rig: Rig, name: str) -> None:
    """The drafts hold NaN, and the sequence gains a token a turn, so they meet every offset."""
    sequence = rig.sequence(12)
    for _ in range(5):
        work = rig.prepare(Row(sequence, 3, drafts=3))
        for tensor in work.inputs[name].values():
            tensor.fill_(torch.nan)
        rig.forward(rig.plan(work.batch), work.inputs)
        rig.run(Row(sequence.withdraw(3), 1))
        rig.export(sequence)


@case()
@each("name", PACKED)
def every_device_stores_the_same_bits(trial: Trial, rig: Rig, name: str) -> None:
    """Blocks of any size, of zeros, and with a largest value on each side of a change of scale."""
    generator, sequence = torch.Generator().manual_seed(0), rig.sequence()

    def spread(row: Row, tokens: dict[str, Tokens]) -> None:
        blocks = tokens[name]["k"].view(-1, 16)
        sizes = 2.0 ** torch.randint(-12, 12, (len(blocks), 1), generator=generator)
        blocks.copy_(torch.randn(blocks.shape, generator=generator) * sizes)
        first = tokens[name]["k"].flatten(1)
        first[:4] = first[:4].clamp(-1, 1)
        first[0], first[1, 0], first[2, 0], first[3, 0] = 0, 448, -450, 1.75

    work = rig.prepare(Row(sequence, 23), edit=spread)
    rig.forward(rig.plan(work.batch), work.inputs)
    data = rig.export(sequence)
    layer = rig.layers[name]
    want = layer.exported(sequence.history[name], {})
    got = {part: data[f"{name}/{part}"] for part in want}
    if trial.has_own_layout(name):  # its export packs the same numbers again
        got, want = (layer.unpacked(parts, rig.dtype) for parts in (got, want))
    assert_same_bits(got, want)


@case()
@each("name", [*PACKED, "sparse-odd", "compressor"])
def entries_move_to_another_page_size(trial: Trial, name: str) -> None:
    """The export ends inside a group, which the receiver completes."""
    sender, receiver = trial.open(name), trial.open(name, page_size=trial.page_size(name, 6))
    original = sender.sequence(25, drafts=3)
    data = sender.export(original, back=2)
    moved = receiver.receive(data, original)
    assert_same_bits(receiver.export(moved), data)
    receiver.run(Row(moved, 2))


@case(one_dtype=True)
def a_page_holds_whole_entries(trial: Trial) -> None:
    spec = hal.SparseAttention(heads=1, kv_heads=1, head_dim=512, ratio=4, shared_kv=True)
    parts = trial.layout(spec, LIMITS, torch.bfloat16, 256)
    assert sum(part.bytes for part in parts.values()) == 64 * 512 * 2
    with refused(naming=[18, 4]):
        trial.driver.layout(spec, LIMITS, torch.bfloat16, 18)
