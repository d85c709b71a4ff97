"""Context parallelism. A kernel must opt in to it, and one process plays every rank.

Each rank's part is held to its own reference, so a case may run a single rank.
"""

import random
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.cases.batch_forms import on_device
from hal.conformance.cases.graphs import SERVERS, VERIFY
from hal.conformance.cases.masks import run_ranges
from hal.conformance.cases.stalls import waits_forbidden
from hal.conformance.harness import (
    LIMITS,
    PAD,
    Layer,
    MemoryImage,
    Rig,
    Row,
    Tokens,
    assert_close,
    assert_lse_close,
    poison,
    refused,
)
from hal.conformance.harness.layers import Arguments, Latent, Paged, Result
from hal.conformance.harness.schedules import Schedule, tour
from hal.conformance.trial import Trial

# Three ranks, which no tile divides. Every shard costs a compilation, so most cases use one.
SHARDS = [hal.Shard(rank, ranks=3, interleave=2) for rank in range(3)]
MIDDLE = SHARDS[1]
CHUNKED = Paged(hal.Attention(heads=2, kv_heads=1, head_dim=16, chunk=20))
BOTH_WAYS = Paged(hal.Attention(heads=2, kv_heads=1, head_dim=16, window=40, bidirectional=True))


@dataclass(frozen=True)
class _OnARank(Layer):
    def call(self, step: hal.Step, name: str, arguments: Arguments, lse: bool = True) -> Result:
        """A part is of no use without its LSE."""
        return super().call(step, name, arguments, lse=True)

    def exported(self, history: Tokens, parameters: Arguments) -> dict[str, Tensor]:
        length, shard = len(next(iter(history.values()))), self.spec.shard
        kept = torch.arange(self.first_seen(length), length)
        own = kept // shard.interleave % shard.ranks == shard.rank
        return {part: x[own] for part, x in super().exported(history, parameters).items()}


@dataclass(frozen=True)
class PagedOnARank(_OnARank, Paged):
    pass


@dataclass(frozen=True)
class LatentOnARank(_OnARank, Latent):
    pass


def on_a_rank(layer: Layer, shard: hal.Shard) -> Layer:
    kind = PagedOnARank if isinstance(layer, Paged) else LatentOnARank
    return kind(**vars(layer) | {"spec": replace(layer.spec, shard=shard)})


def open_rank(
    trial: Trial, layer: Layer, shard: hal.Shard, lengths: str = "host", **options: Any
) -> Rig:
    layers = {"layer": on_a_rank(layer, shard)}
    if lengths == "device":
        rig = on_device(trial, layers=layers, **options)
    else:
        rig = trial.open(layers=layers, **options)
    for name, pool in rig.pools.items():
        pool.page_size = rig.runtime.groups[name].virtual_page_size
    return rig


def steps_of_two_sequences(rig: Rig) -> list[tuple[Tokens, Result]]:
    """Each row's history and result. At first the last two ranks hold nothing."""
    a, b, found = rig.sequence(), rig.sequence(), []

    def run(*rows: Row) -> None:
        for row, results in zip(rows, rig.run(*rows)):
            found.append((row.sequence.history["layer"], results["layer"]))

    run(Row(a, 1), Row(b, 53, drafts=2))
    run(Row(a, 3, drafts=2), Row(b.withdraw(1), 1))
    run(Row(a.withdraw(2), 9), Row(b, 5))
    return found


@case()
@each("name", ["attention", "window", "mla"])
def the_merged_parts_equal_one_pass(trial: Trial, name: str) -> None:
    """The window has sinks, which must count once."""
    whole = trial.layer(name)
    rigs = [open_rank(trial, whole, shard) for shard in SHARDS]
    for ranks in zip(*map(steps_of_two_sequences, rigs)):
        (history, (out, lse)), *others = ranks
        for _, (part, part_lse) in others:
            assert lse is not None and part_lse is not None
            out, lse = rigs[0].runtime.merge(out.float(), lse, part, part_lse)
        want, want_lse = whole.expected(history, rigs[0].home_parameters["layer"], len(out))
        assert_close(out, want, trial.dtype)
        assert_lse_close(lse, want_lse, trial.dtype)


@case()
@each("name", ["attention", "mla"])
def a_rank_writes_only_its_own_tokens_in_order(trial: Trial, name: str) -> None:
    rig = open_rank(trial, trial.layer(name), MIDDLE)
    size, part = rig.runtime.page_size, "latent" if name == "mla" else "k"
    sequence = rig.sequence(3 * size + 1)
    rig.run(Row(sequence, 2))
    own = [token for token in range(sequence.length) if token % 6 in (2, 3)]
    cells = torch.cat([rig.read_page("layer", page)[part] for page in sequence.places["full"]])
    assert len(cells) == 2 * size, "an entry of the table covers a page of each rank"
    assert torch.equal(cells[: len(own)].cpu(), sequence.history["layer"][part][own])
    assert cells[len(own) :].isnan().all(), "it wrote past its own tokens"


@case()
@each("name", ["attention", "window", "mla-expand"])
@each("lengths", ["host", "device"])
def a_rank_may_hold_nothing(trial: Trial, lengths: str, name: str) -> None:
    """Of a row, beside rows of which it holds some; of a whole step; and of a prefill's new tokens.

    Rank 1 has the second half of each 32 tokens.
    """
    rig = open_rank(trial, trial.layer(name), hal.Shard(1, ranks=2, interleave=16), lengths)
    a, b = rig.sequence(9), rig.sequence(33)
    rig.run(Row(a, 1))
    rig.run(Row(a, 1), PAD, Row(b, 1))
    rig.run(Row(b, 10))
    rig.run(Row(a, 5), Row(b, 9, drafts=2), Row(rig.sequence(), 20))


@case()
@each("name", ["attention", "window", "mla"])
@each("lengths", ["host", "device"])
def drafts_cross_to_another_rank_and_come_back(trial: Trial, lengths: str, name: str) -> None:
    """A withdrawn draft holds NaN, on the rank that has it."""
    rig = open_rank(trial, trial.layer(name), MIDDLE, lengths)
    sequence, _ = tour(rig)
    [group], size = rig.pools, rig.runtime.page_size
    rig.run(Row(sequence, 3 * size - 3 - sequence.length))
    for back in 3, 1, 2, 3:
        rig.run(Row(sequence, 4, drafts=3))
        for token in filter(MIDDLE.owns, range(sequence.length - back, sequence.length)):
            entry, offset = divmod(MIDDLE.held(token), size)
            page = sequence.places[group][entry]
            rig.edit_token("layer", page, offset, lambda x: [*map(poison, x.values())])
        sequence.withdraw(back)


@case()
@each("name", ["attention", "mla"])
@each("lengths", ["host", "device"])
@each("serve", SERVERS)
def one_graph_serves_a_rank(trial: Trial, serve: str, lengths: str, name: str) -> None:
    rig = open_rank(trial, trial.layer(name), MIDDLE, lengths)
    run = SERVERS[serve](rig, VERIFY)
    a, b = rig.sequence(45), rig.sequence()
    run(Row(a, 4, drafts=3), PAD, Row(b, 1))
    run(Row(b, 4, drafts=2), Row(a.withdraw(2), 4))
    run(Row(b.withdraw(2), 1))


@case(on_device=True)
@each("name", ["attention", "mla"])
def a_rank_never_waits_for_the_device(trial: Trial, name: str) -> None:
    rig = open_rank(trial, trial.layer(name), MIDDLE, "device")
    if rig.runtime.kernels("layer")["short"].host_lengths:
        raise Declined("its kernels need the lengths on the host")
    work = rig.prepare(Row(rig.sequence(40), 4, drafts=3), PAD, Row(rig.sequence(1), 1))
    with waits_forbidden():
        outputs = rig.forward(rig.plan(work.batch), work.inputs)
    rig.verify(work, outputs)


@case()
@each("name", ["attention-fp8", "mla-fp8"])
def a_quantised_cache_is_sharded(trial: Trial, name: str) -> None:
    rig = open_rank(trial, trial.layer(name), MIDDLE)
    rig.export(tour(rig)[0])


@case()
def chunks_count_the_tokens_of_all_ranks(trial: Trial) -> None:
    rig = open_rank(trial, CHUNKED, hal.Shard(0, ranks=2))
    sequence = rig.sequence(19)
    for new in 1, 1, 4, 61, 14, 1:
        rig.run(Row(sequence, new))


@case()
def a_range_reaches_over_the_ranks(trial: Trial) -> None:
    rig = open_rank(trial, BOTH_WAYS, MIDDLE)
    rows = [Row(rig.sequence(), 90), Row(rig.sequence(9), 3)]
    run_ranges(rig, rows, [(0, 0, 3), (0, 5, 85), (1, 9, 12)])


@case()
@each("name", ["attention", "mla"])
def a_long_context_is_cut_and_joined(trial: Trial, name: str) -> None:
    """Enough keys for several programs to share a row, and for several of MLA's chunks."""
    limits = replace(LIMITS, context=3200, lanes=1)
    options: dict[str, Any] = {"limits": limits, "num_pages": 80, "context_chunk": 448}
    rig = open_rank(trial, trial.layer(name), MIDDLE, **options)
    a, b = rig.imagine(3100), rig.sequence(1)
    rig.run(Row(b, 1), Row(a, 4, drafts=3))
    rig.run(Row(a.withdraw(1), 21), Row(b, 7))


@case()
@each("name", ["attention", "window", "mla"])
def an_export_holds_the_tokens_of_its_rank(trial: Trial, name: str) -> None:
    rig = open_rank(trial, trial.layer(name), MIDDLE)
    for length in 2, 57:
        sequence = rig.sequence(length)
        rig.run(Row(rig.receive(rig.export(sequence), sequence), 5))


@case(slow=True)
@each("name", ["window", "mla"])
def random_schedules_equal_the_part_of_one_pass(trial: Trial, name: str) -> None:
    rig, other = (open_rank(trial, trial.layer(name), MIDDLE, num_pages=64) for _ in range(2))
    Schedule(rig, other, random.Random(0)).play(5 if trial.driver.emulated else 24)


@case(one_dtype=True)
@each("name", ["attention", "mla"])
def a_part_without_its_lse_is_refused(trial: Trial, name: str) -> None:
    whole = trial.layer(name)
    rig = open_rank(trial, whole, MIDDLE)
    work = rig.prepare(Row(rig.sequence(), 8))
    step, image = rig.plan(work.batch), MemoryImage(rig.runtime.caches)
    with refused("return_lse=True"):
        whole.call(step, "layer", work.inputs["layer"] | rig.parameters["layer"], lse=False)
    assert not image.changes()
