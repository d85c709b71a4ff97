"""The benchmark's callers run what they claim to, and its checks notice a wrong result."""

from dataclasses import replace

import pytest
import torch

import hal
from hal.bench.attention import attending
from hal.bench.draw import Draw
from hal.bench.measure import measure
from hal.bench.mixers import mixer_for
from hal.bench.state import Sequences
from hal.bench.workloads import WORKLOADS, named

FAMILIES = {w.family: w.id for w in reversed(WORKLOADS)}


@pytest.fixture(scope="module")
def cpu():
    return hal.select("cpu")


def sequences_of(w, driver):
    return Sequences(w, mixer_for(w, Draw(driver.device)), driver)


@pytest.mark.parametrize("name", FAMILIES.values())
def test_every_family_is_timed_and_passes_its_check(cpu, name):
    result = measure(name, cpu)
    assert result.microseconds > 0
    assert result.check.faults == []
    if named(name).layer != "select":
        assert result.check.errors["output"] > 1e-4  # bfloat16's rounding: it met a real reference
    assert ("state" in result.check.errors) == named(name).recurrent


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("mamba2-verify/b64x4", "mamba2"),
        ("lightning-prefill/8x2048", "linear_attention"),
        ("delta-decode/b64", "gated_delta"),
        ("conv-decode/b256", "causal_conv"),
        ("gqa-mixed/63+1x1024", "attention"),
        ("mla-context/4x512-on-8192", "ragged_attention"),
        ("mla-decode/b64-h16", "latent_attention"),
        ("sparse-prefill/1x2048", "sparse_attention"),
    ],
)
def test_an_output_that_is_two_percent_off_fails(cpu, monkeypatch, name, method):
    right = getattr(hal.Step, method)

    def wrong(*args, **named):
        result = right(*args, **named)
        named["out"].mul_(1.02)
        return result

    monkeypatch.setattr(hal.Step, method, wrong)
    [fault] = measure(name, cpu).check.faults
    assert fault.startswith("output error")


@pytest.mark.parametrize("fault", ["other weights", "a repeat", "padding"])
def test_a_wrong_selection_fails(cpu, monkeypatch, fault):
    right = hal.Step.select

    def wrong(step, layer, q, k, weights, out):
        right(step, layer, q, k, weights + 0.3 * (fault == "other weights"), out=out)
        if fault != "other weights":
            out[:, 0] = out[:, 1] if fault == "a repeat" else -1

    monkeypatch.setattr(hal.Step, "select", wrong)
    [reported] = measure("select-decode/b32x65536", cpu).check.faults
    assert reported.startswith("output error")


def test_the_launch_that_mla_decode_times_alone_is_checked(cpu):
    subject = attending(named("mla-decode/b64-h16").reduced(), cpu, None)
    trial = subject.trial()
    trial.once()
    assert subject.check().faults == []
    replace(trial, call=lambda: None).once()
    assert "not finite" in subject.check().faults[0]


def test_a_wrong_final_state_fails(cpu):
    sequences = sequences_of(named("mamba2-prefill/8x2048").reduced(), cpu)
    sequences.trial().once()
    sequences.runtime.caches["layer"]["state"].mul_(1.02)
    [fault] = sequences.check().faults
    assert fault.startswith("state error")


def test_one_nan_outside_the_sample_in_an_early_replay_fails(cpu):
    w = named("conv-decode/b256").reduced()
    sequences = sequences_of(w, cpu)
    trial = sequences.trial()

    def poisoned():
        trial.call()
        sequences.out[len(w.new) - 2, 0] = torch.nan

    replace(trial, call=poisoned).once()
    trial.once()
    assert sequences.check().faults == ["the output is not finite"]


def test_a_call_that_stops_writing_fails(cpu):
    sequences = sequences_of(named("conv-prefill/8x2048").reduced(), cpu)
    trial = sequences.trial()
    trial.once()
    elsewhere = torch.empty_like(sequences.out)
    replace(trial, call=lambda: sequences.mixer.call(sequences._step, elsewhere)).once()
    assert "the output is not finite" in sequences.check().faults


@pytest.mark.parametrize(("rows", "leads"), [(4, [0, 4, 8, 12]), (32, [*range(16)] * 2)])
def test_rows_are_spread_evenly_over_the_ring(cpu, rows, leads):
    w = replace(named("mamba2-decode/b8").reduced(), new=(1,) * rows, past=(100,) * rows)
    sequences = sequences_of(w, cpu)
    sequences.cells = 16
    sequences.stagger()
    assert [past - 100 for past in sequences.past] == leads


def test_verify_advances_by_one_to_four_tokens(driver):
    sequences = sequences_of(named("mamba2-verify/b64x4").reduced(), driver)
    trial, gains = sequences.advancing(), set()
    for _ in range(3):
        before = sequences.past
        trial.once()
        gains |= {now - then for now, then in zip(sequences.past, before, strict=True)}
    assert gains == {1, 2, 3, 4}
    assert sequences.check().faults == []
