"""Sequences that branch or move: sources, snapshots, copies, export and import."""

from typing import Any

import torch

from hal.conformance.case import case, each
from hal.conformance.harness import (
    CACHED,
    PAD,
    STATEFUL,
    MemoryImage,
    Rig,
    Row,
    Sequence,
    assert_same_bits,
    refused,
)
from hal.conformance.trial import Trial
from hal.utils.tensors import as_integers

HYBRID = ("attention", "window", "mla", "conv", "mamba2", "linear")


def with_a_live_ring(rig: Rig) -> Sequence:
    """22 tokens, of which the last came through the short kernels and 3 are drafts."""
    sequence = rig.sequence(18)
    rig.run(Row(sequence, 4, drafts=3))
    return sequence


@case()
@each("name", CACHED)
def forks_only_read_their_source(rig: Rig) -> None:
    parent = with_a_live_ring(rig)
    short, long = rig.fork(parent, back=3), rig.fork(parent, back=1)
    rig.run(Row(long, 7, drafts=2), Row(rig.fork(parent), 1), Row(short, 3, drafts=3))
    rig.run(Row(parent.withdraw(2), 1), Row(short.withdraw(3), 1), Row(long.withdraw(2), 1))


@case()
@each("name", STATEFUL)
def a_source_is_ignored_at_past_zero(rig: Rig) -> None:
    fresh = [rig.sequence(), rig.sequence()]
    fresh[0].source = fresh[1].source = rig.sequence(5)
    rig.run(Row(fresh[0], 1), Row(fresh[1], 6))


@case()
@each("name", STATEFUL)
def a_restored_prefix_takes_two_more_tokens(rig: Rig) -> None:
    prefix = rig.sequence()
    rig.run(Row(rig.sequence(), 131, snapshots={128: prefix}))
    hit = rig.fork(prefix)
    rig.run(Row(hit, 2))
    rig.export(hit)


@case()
@each("name", STATEFUL)
@each(
    "past, new, drafts, positions",
    [
        (0, 6, 0, [4]),
        (7, 5, 0, [8]),
        (0, 70, 2, [64, 1, 65, 69]),
        (3, 9, 3, [3, 12]),
        (6, 4, 3, [6, 8, 10]),
        (2, 1, 0, [3]),
    ],
)
def a_snapshot_holds_exactly_its_tokens(
    rig: Rig, past: int, new: int, drafts: int, positions: list[int]
) -> None:
    sequence = rig.sequence(past)
    saved = {position: rig.sequence() for position in positions}
    rig.run(PAD, Row(rig.sequence(), 3), Row(sequence, new, drafts, saved))
    for snapshot in saved.values():
        rig.export(snapshot)
    rig.run(Row(sequence.withdraw(drafts), 1), Row(saved[positions[0]], 1))


@case()
@each("name", STATEFUL)
def a_fork_leaves_snapshots(rig: Rig) -> None:
    parent = with_a_live_ring(rig)
    first, second = rig.sequence(), rig.sequence()
    rig.run(
        Row(rig.fork(parent, back=1), 2, snapshots={21: first}),
        Row(rig.fork(parent), 6, snapshots={23: second}),
    )
    rig.export(first)
    rig.export(second)


@case()
@each("name", STATEFUL)
def a_byte_copy_of_a_slot_is_a_slot(rig: Rig) -> None:
    original = with_a_live_ring(rig)
    copy = rig.clone(original)
    rig.run(Row(copy.withdraw(3), 2), Row(original, 1))


@case()
def copy_pages_copies_whole_pages_of_every_layer(trial: Trial) -> None:
    rig = trial.open("attention", "attention-fp8", "mla", "conv")
    generator = torch.Generator(rig.device).manual_seed(0)
    rig.fill_caches(lambda tensor: as_integers(tensor).random_(generator=generator))
    image = MemoryImage(rig.runtime.caches)
    rig.runtime.copy_pages([(3, 0), (3, 47), (9, 4)])
    paged = rig.pools["full"].layers
    assert not image.changes(dict.fromkeys(paged, (0, 47, 4)))
    for name in paged:
        for tensor in map(as_integers, rig.runtime.caches[name].values()):
            assert_same_bits(tensor[[0, 47, 4]], tensor[[3, 3, 9]])


@case()
@each("back", [0, 3])
@each("model", ["hybrid", "fp8"])
def a_sequence_moves_to_another_page_size(trial: Trial, model: str, back: int) -> None:
    names = HYBRID if model == "hybrid" else ("attention-fp8",)
    sender = trial.open(*names)
    receiver = trial.open(*names, page_size=trial.page_size(names[0], 5))
    original = with_a_live_ring(sender)
    data = sender.export(original, back)
    moved = receiver.receive(data, original)
    assert_same_bits(receiver.export(moved), data)
    receiver.run(Row(moved, 2, drafts=2))


@case()
def an_export_has_one_form_and_owns_its_memory(trial: Trial) -> None:
    rig = trial.open(*HYBRID)
    attention, window, mla, conv, mamba2, linear = (rig.layers[name].spec for name in HYBRID)
    data = rig.export(rig.sequence(9))
    tensors = {key: value for key, value in data.items() if "/" in key}
    assert data.keys() - tensors.keys() == {"format", "length", "model", "checksum"}
    assert {key: tuple(tensor.shape) for key, tensor in tensors.items()} == {
        "attention/k": (9, 2, attention.head_dim),
        "attention/v": (9, 2, attention.head_dim),
        "window/k": (6, 1, window.head_dim),
        "window/v": (6, 1, window.head_dim),
        "mla/latent": (9, mla.latent_dim),
        "mla/rope": (9, mla.rope_dim),
        "conv/state": (3, conv.channels),
        "mamba2/state": (2, mamba2.head_dim, mamba2.state_size),
        "linear/state": (2, linear.key_dim, linear.value_dim),
    }
    assert data["mamba2/state"].dtype == data["linear/state"].dtype == torch.float32
    kept = {key: tensor.clone() for key, tensor in tensors.items()}
    rig.fill_caches(torch.Tensor.zero_)
    assert_same_bits(tensors, kept)


@case()
@each("name", CACHED)
def an_import_takes_tensors_from_the_host(rig: Rig) -> None:
    original = rig.sequence(2)
    data = {key: value.cpu() for key, value in rig.export(original).items()}
    rig.run(Row(rig.receive(data, original), 5))


@case()
@each("fault", ["format", "missing", "shape", "slot", "page"])
def a_bad_import_writes_nothing(trial: Trial, fault: str) -> None:
    rig = trial.open("attention", "linear")
    data = rig.export(rig.sequence(3))
    place: dict[str, Any] = {"pages": [7], "slot": 7}
    named = {"format": "999", "missing": "linear", "shape": "linear", "slot": "77", "page": "77"}
    if fault == "missing":
        del data["linear/state"]
    data |= {
        "format": {"format": torch.tensor(999)},
        "shape": {"linear/state": torch.ones(2, 1, 16)},
    }.get(fault, {})
    place |= {"slot": 77} if fault == "slot" else {"pages": [77]} if fault == "page" else {}
    image = MemoryImage(rig.runtime.caches)
    with refused(named[fault]):
        rig.runtime.import_sequence(data, **place)
    assert not image.changes()
