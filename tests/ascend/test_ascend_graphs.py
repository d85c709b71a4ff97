"""Graphs freeze host lists, so each replay must bring the step's lengths."""

import itertools
from dataclasses import replace

import pytest
import torch
from hal_drivers.ascend.graphs import Lengths

import hal
from hal.conformance.cases.graphs import DECODE, VERIFY, Replay
from hal.conformance.harness import LIMITS, PAD, Row
from hal.conformance.harness.layers import Paged

NAMES = ["attention", "attention-odd", "mla-odd"]


@pytest.mark.parametrize("name", NAMES)
def test_graphs_of_two_buckets_and_lanes_take_turns_with_eager_steps(open_rig, name):
    rig = open_rig(name)
    decode, verify, other_lane = Replay(rig, DECODE), Replay(rig, VERIFY), Replay(rig, DECODE, 1)
    a, b = rig.sequence(), rig.sequence()
    for new in (1, 120, 37, 250):
        rig.run(Row(a, new))
        decode(Row(b, 1), Row(a, 1))
        verify(Row(a, 4, drafts=3), PAD, Row(b, 2))
        other_lane(Row(a.withdraw(2), 1))


@pytest.mark.parametrize("name", ["attention", "mla"])
def test_a_graph_writes_the_cache_with_the_scatter(open_rig, calls, name):
    rig = open_rig(name)
    verify = Replay(rig, VERIFY)
    calls.clear()
    verify(Row(rig.sequence(), 2), PAD)
    assert calls == {"npu_scatter_pa_kv_cache": 1, "npu_fused_infer_attention_score_v2": 1}


def test_each_cache_group_gets_its_own_lengths_and_table(open_rig):
    groups = {"small": ["attention", "mla"], "large": ["attention-odd"]}
    rig = open_rig(*NAMES[:2], "mla", cache_groups=groups, page_size={"small": 128, "large": 256})
    verify, sequence = Replay(rig, VERIFY), rig.sequence(254)
    verify(Row(sequence, 4), Row(rig.sequence(), 1))
    verify(Row(sequence, 1))


@pytest.mark.parametrize("name", ["attention", "mla"])
def test_a_bucket_serves_every_way_to_fill_it(open_rig, name):
    """Among them one with over 16 spare tokens, and a full one in which a row must be cut."""
    rig = open_rig(name, limits=replace(LIMITS, drafts=15), num_pages=64)
    replay = Replay(rig, hal.Bucket(rows=3, tokens=36, max_new=16))
    for counts in itertools.combinations_with_replacement([0, 1, 4, 16], 3):
        if sum(counts) <= 36:
            replay(*(Row(rig.sequence(new % 3), new) if new else PAD for new in counts))


def test_a_replay_without_the_update_would_be_wrong(open_rig, monkeypatch):
    rig = open_rig("attention")
    decode, sequence = Replay(rig, DECODE), rig.sequence(9)
    captured = Lengths([1, 2, 3, 4], [1, 1, 1, 1]).keywords()
    monkeypatch.setattr(Lengths, "keywords", lambda self: captured)
    with pytest.raises(AssertionError, match="entries are off"):
        decode(Row(sequence, 1))


def test_a_graph_of_the_engines_own_is_refused(open_rig):
    rig = open_rig("attention")
    work = rig.prepare(spare=DECODE.tokens)
    step = rig.plan(work.batch, bucket=DECODE)
    with (
        pytest.raises(hal.HalError, match=r"Runtime\.capture"),
        torch.npu.graph(torch.npu.NPUGraph()),
    ):
        rig.forward(step, work.inputs)


def test_a_hybrid_replays_decode_and_verify_with_the_results_of_eager_steps(open_rig):
    """Both runtimes are also held to float64. Rings fold, and drafts are withdrawn."""
    names = "attention", "window", "mla", "conv", "mamba2", "linear", "delta", "delta-channel"
    eager, graphed = (open_rig(*names, num_pages=6, num_slots=4) for _ in range(2))
    replays = {DECODE: Replay(graphed, DECODE), VERIFY: Replay(graphed, VERIFY)}
    sequences = {rig: [rig.sequence(past) for past in (21, 6, 0)] for rig in (eager, graphed)}

    def rows(rig, turn):
        a, b, c = sequences[rig]
        if turn % 3 == 0:
            return Row(a, 4, drafts=3), PAD, Row(b, 4, drafts=3), Row(c, 2)
        if turn % 3 == 1:
            return Row(b.withdraw(turn % 4), 1), Row(a.withdraw(1), 1)
        return Row(c, 1), Row(a, 1), Row(b, 1)

    for turn in range(15):
        bucket, step = DECODE if turn % 3 else VERIFY, rows(graphed, turn)
        work = graphed.prepare(*step, spare=bucket.tokens - sum(row.new for row in step))
        replayed = graphed.verify(work, replays[bucket].run(work))
        torch.testing.assert_close(replayed, eager.run(*rows(eager, turn)), rtol=2**-7, atol=2**-7)


def test_attention_that_falls_back_says_why_it_cannot_be_captured(open_rig):
    rig = open_rig(layers={"capped": Paged(hal.Attention(2, 1, 128, soft_cap=30.0))})
    with pytest.raises(hal.HalError, match="torch-attention depend on the rows"):
        rig.runtime.capture(lambda step: None, DECODE)


def test_a_lane_that_moves_to_another_stream_waits_for_the_last(open_rig, driver):
    if not driver.emulated:
        pytest.skip("only emulated streams say what they wait for")
    rig, first, second = open_rig("attention"), torch.npu.Stream(), torch.npu.Stream()
    with torch.npu.stream(first):
        sequence = rig.sequence(3)
    with torch.npu.stream(second):
        rig.run(Row(sequence, 1))
    assert (list(first.follows), list(second.follows)) == ([], [first])
