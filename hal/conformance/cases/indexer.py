"""The indexer keeps exactly the best entries, and breaks ties the same way everywhere."""

from dataclasses import replace

import torch
from torch import Tensor

import hal
from hal.cache.envelope import sealed
from hal.conformance.case import case, each
from hal.conformance.cases.real_shapes import REAL
from hal.conformance.harness import PAD, Rig, Row, Tokens, assert_close, assert_same_bits
from hal.conformance.harness.compare import TOLERANCE
from hal.conformance.harness.entry_layers import Select
from hal.conformance.trial import Trial

NAMES = ("indexer", "indexer-fp8")


def assert_among_the_best(chosen: Tensor, scores: Tensor, dtype: torch.dtype) -> None:
    """One token's choice, where rounding may swap entries whose scores are nearly equal."""
    count = min(len(chosen), len(scores))
    kept = chosen[:count].long().to(scores.device)
    assert (chosen[count:] == -1).all(), f"after {count} entries comes {chosen[count:].tolist()}"
    assert (kept.diff() > 0).all(), "the entries do not ascend"
    assert ((kept >= 0) & (kept < len(scores))).all(), "an entry is not visible"
    if count < len(scores):
        excess = scores.index_fill(0, kept, -torch.inf).max() - scores[kept].min()
        allowed = TOLERANCE[dtype] * scores.abs().max()
        assert excess <= allowed, f"it left out an entry that scores {excess:.3g} more"


@case()
@each("name", [*NAMES, "indexer-odd"])
def real_scores_are_cut_at_the_right_place(rig: Rig, name: str) -> None:
    """Keys and queries differ in size, so one scale for all would lose the small ones."""
    generator, spec = torch.Generator().manual_seed(0), rig.layers[name].spec
    sequence = rig.sequence()

    def spread(row: Row, tokens: dict[str, Tokens]) -> None:
        for tensor in tokens[name].values():
            sizes = 16 ** torch.rand(*tensor.shape[:-1], 1, generator=generator)
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * sizes)

    for new in (60, 3, 1):
        work = rig.prepare(Row(sequence, new), edit=spread)
        chosen, _ = rig.forward(rig.plan(work.batch), work.inputs)[name]
        scores = spec.scores(**sequence.history[name])
        for row, position in zip(chosen, range(sequence.length - new, sequence.length)):
            assert_among_the_best(row, scores[position, : spec.visible(position)], rig.dtype)


@case()
@each("name", NAMES)
@each("tie", ["zero", "signed_zero", "equal_keys"])
def of_equal_scores_the_earliest_win(rig: Rig, name: str, tie: str) -> None:
    def level(row: Row, tokens: dict[str, Tokens]) -> None:
        q, k, weights = tokens[name].values()
        if tie == "equal_keys":
            k.fill_(1)
        else:  # every product is at most 0
            q.abs_()
            k.abs_().neg_()
            weights.fill_(1 if tie == "zero" else -1)

    sequence = rig.sequence()
    for new in (70, 2):
        [result] = rig.run(Row(sequence, new), edit=level)
    chosen, _ = result[name]
    assert chosen[-1].tolist() == list(range(rig.layers[name].spec.top_k))


@case()
@each("name", NAMES)
def scores_below_zero_still_beat_padding(rig: Rig, name: str) -> None:
    def negative(row: Row, tokens: dict[str, Tokens]) -> None:
        tokens[name]["weights"].fill_(-64)

    a, b = rig.sequence(), rig.sequence()
    rig.run(Row(a, 40), Row(b, 3), edit=negative)
    rig.run(Row(a, 1), Row(b, 4), edit=negative)


@case()
@each("name", NAMES)
def a_key_of_nan_is_chosen_so_that_it_shows(rig: Rig, name: str) -> None:
    def spoil(row: Row, tokens: dict[str, Tokens]) -> None:
        tokens[name]["k"][21, 3] = torch.nan

    sequence = rig.sequence()
    rig.run(Row(sequence, 40), edit=spoil)
    [result] = rig.run(Row(sequence, 1))
    assert 21 // rig.layers[name].spec.ratio in result[name][0][0].tolist()


@case()
@each("name", NAMES)
def the_padding_of_a_selection_is_written(rig: Rig, name: str) -> None:
    work = rig.prepare(Row(rig.sequence(), 6), PAD, Row(rig.sequence(), 1))
    out = torch.full(rig.output_shape(name, 7), 12345, dtype=torch.int32, device=rig.device)
    rig.verify(work, {name: rig.call(rig.plan(work.batch), name, work.inputs[name], out=out)})


@case()
@each("top_k", [7, 300])
def a_context_longer_than_any_tile(trial: Trial, top_k: int) -> None:
    """Hundreds of entries share the last score that is kept."""
    past = 2100 if trial.driver.emulated else 20_000
    layer = Select(replace(trial.layer("indexer-fp8").spec, top_k=top_k))
    limits = hal.Limits(rows=3, tokens=16, context=past + 16, drafts=3)
    rig = trial.open(layers={"indexer": layer}, limits=limits, num_pages=past // 16 + 32)
    long, short = rig.imagine(past), rig.imagine(top_k - 2)
    rig.run(Row(short, 1), Row(long, 2))
    rig.run(Row(long, 6), Row(short, 5))


@case(on_device=True)
def prefill_on_131072_cached_tokens_takes_under_2_gib(trial: Trial) -> None:
    """DeepSeek-V3.2's sizes. Counts the workspace, and all that the calls allocate beside it."""
    past, new, device = 131072, 2048, trial.driver.device
    indexer, sparse = REAL["indexer"].spec, REAL["sparse-fp8"].spec
    module, generator = torch.get_device_module(device), torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).to(trial.dtype)

    with trial.whole_device():
        pages, limits = (past + new) // 64, hal.Limits(rows=64, tokens=8192, context=2**20)
        runtime = trial.runtime({"i": indexer, "a": sparse}, limits, page_size=64, num_pages=pages)
        index_q, index_k, weights = normal(new, 64, 128), normal(past + new, 128), normal(new, 64)
        q, k = normal(new, 128, 576), normal(past + new, 1, 576)
        data = runtime.export_sequence(0, pages=[]) | {"length": torch.tensor(past)}
        for name, spec, keys in ("i", indexer, index_k), ("a", sparse, k):
            data |= {f"{name}/{part}": x for part, x in spec.encode({"k": keys[:past]}).items()}
        runtime.import_sequence(sealed(data), pages=range(pages))
        step, out = runtime.plan(hal.Batch([past], [new], [range(pages)])), normal(new, 128, 512)
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        chosen = step.select("i", index_q, index_k[past:], weights)
        step.sparse_attention("a", q, k[past:], indices=chosen, out=out)
        used = len(runtime.workspace) + module.max_memory_allocated(device) - before
        assert used <= 2**31, f"it took {used} bytes"
        for token in (0, 1111, new - 1):
            own, end = slice(token, token + 1), past + token + 1
            [scores] = indexer.scores(index_q[own], index_k[:end], weights[own])
            assert_among_the_best(chosen[token], scores, trial.dtype)
            want, _ = sparse.reference(q[own], k[:end], indices=chosen[own])
            assert_close(out[own], want, trial.dtype)
        assert_same_bits(step.select("i", index_q, None, weights), chosen, "a second selection")
