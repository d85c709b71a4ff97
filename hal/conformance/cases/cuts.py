"""Rules 1 and 3: cuts don't matter, and history is stated, never guessed.

`Rig.run` holds every row to one float64 pass and every other page and slot to its old bytes.
"""

import math

import pytest
import torch

import hal

from .harness import (
    CACHED,
    CATALOGUE,
    FAMILIES,
    PAD,
    PAGED,
    STATEFUL,
    Row,
    assert_close,
    assert_same_bits,
    poison,
)


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_variant_through_every_phase(rig):
    a, b = rig.sequence(), rig.sequence()
    rig.run(Row(a, 19), Row(b, 2))
    rig.run(Row(a, 4, drafts=3), PAD, Row(b, 21, drafts=1), spare=2)
    rig.run(Row(b.withdraw(1), 1), Row(a.withdraw(2), 1), lse=False)
    rig.export(a)


@pytest.mark.every_dtype
@pytest.mark.parametrize("name", [*FAMILIES, "mla-expand"])
def test_mixed_step_in_every_type(rig):
    a = rig.sequence(3)
    rig.run(Row(rig.sequence(), 18), Row(a, 1))


@pytest.mark.parametrize("name", [*CACHED, "mla-expand"])
@pytest.mark.parametrize("cuts", [(1, 4), (5, 2), (128, 2), (15, 1, 1, 66)], ids=str)
def test_a_continuation_keeps_its_history(rig, cuts):
    sequence = rig.sequence()
    for new in cuts:
        rig.run(Row(sequence, new))
    rig.export(sequence)


@pytest.mark.parametrize("name", ["attention", "window", "mla"])
def test_rows_longer_than_any_tile(rig):
    sequence = rig.sequence(133)
    for new in (131, 1, 3):
        rig.run(Row(sequence, new))


@pytest.mark.parametrize("name", CACHED)
def test_a_one_token_prompt_is_not_a_decode(rig, name):
    running, fresh = rig.sequence(10), rig.sequence()
    if name in STATEFUL:
        for tensor in rig.runtime.caches[name].values():
            tensor[fresh.places["state"][0]] = 7
    rig.run(Row(fresh, 1), Row(running, 1))
    rig.run(Row(fresh, 4), Row(running, 1))


@pytest.mark.parametrize("name", CACHED)
@pytest.mark.parametrize("prompt", [2, 9])
def test_reused_memory_gives_the_bits_of_clean_memory(open_rig, name, prompt):
    rig = open_rig(name, num_pages=1, num_slots=1)
    places = rig.sequence(13, drafts=2).places

    def request():
        sequence = rig.sequence(seed=7, places=places)
        return rig.run(Row(sequence, prompt)), rig.run(Row(sequence, 1))

    stale = request()
    rig.fill_caches(poison)
    poisoned = request()
    rig.fill_caches(torch.Tensor.zero_)
    clean = request()
    assert_same_bits(stale, clean)
    assert_same_bits(poisoned, clean)


@pytest.mark.parametrize("name", PAGED)
def test_a_page_that_held_float32_state(rig, name):
    for tensor in rig.runtime.caches[name].values():
        noise = torch.randn(tensor.numel(), generator=torch.Generator().manual_seed(0))
        tensor.copy_(noise.view(tensor.dtype)[: tensor.numel()].view(tensor.shape))
    rig.run(Row(rig.sequence(3), 1), Row(rig.sequence(), 5))


@pytest.mark.parametrize("name", ["mamba2-plain", "linear"])
def test_decay_counts_from_each_rows_own_start(rig, name):
    """With zero input and a decay of one half, a state of ones ends at 2^-tokens."""
    runtime, layer = rig.runtime, rig.layers[name]
    data = rig.export(rig.sequence(1))
    data[f"{name}/state"] = torch.ones_like(data[f"{name}/state"])
    for slot in (1, 2, 3):
        runtime.import_sequence(data, slot=slot)
    shapes = layer.tokens(torch.Generator(), 15)
    zeros = {
        key: torch.zeros_like(t, dtype=rig.dtype, device=rig.device) for key, t in shapes.items()
    }
    ones = torch.ones(layer.spec.heads, device=rig.device)
    decay = {"slopes": ones * math.log(2)} if name == "linear" else {"A": -ones}
    rig.call(rig.plan(hal.Batch([1, 1, 1], [3, 7, 5], slots=[1, 2, 3])), name, zeros, **decay)
    for slot, new, left in [(1, 3, 0.125), (2, 7, 0.0078125), (3, 5, 0.03125)]:
        state = runtime.export_sequence(1 + new, slot=slot)[f"{name}/state"]
        assert_close(state, torch.full_like(state, left), torch.float32)


@pytest.mark.parametrize("name", ["conv-plain"])
@pytest.mark.parametrize(("prompt", "history"), [(1, [0, 0, 1]), (2, [0, 1, 2]), (3, [1, 2, 3])])
def test_a_prompt_shorter_than_the_convolution(rig, name, prompt, history):
    x = torch.arange(1, prompt + 2, device=rig.device).to(rig.dtype)[:, None].repeat(1, 8)
    weight = torch.ones(8, 4, dtype=rig.dtype, device=rig.device)
    first = rig.plan(hal.Batch([0], [prompt], slots=[1])).causal_conv(name, x[:prompt], weight)
    state = rig.runtime.export_sequence(prompt, slot=1)[f"{name}/state"]
    second = rig.plan(hal.Batch([prompt], [1], slots=[1])).causal_conv(name, x[prompt:], weight)
    assert state.T.tolist() == [history] * 8
    assert torch.cat([first, second]).T.tolist() == [[1, 3, 6, 10][: prompt + 1]] * 8


@pytest.mark.parametrize("name", ["mamba2", "linear"])
def test_extreme_decays_stay_finite(rig, name):
    """One head never forgets and the other forgets at once, which overflows exp(-cumsum)."""
    rates = {"slopes": [0.0, 60.0]} if name == "linear" else {"A": [-1e-4, -60.0]}
    rig.set_parameters(name, **{key: torch.tensor(value) for key, value in rates.items()})
    sequence = rig.sequence(70)
    rig.run(Row(sequence, 4, drafts=3))
    rig.run(Row(sequence.withdraw(1), 1))


@pytest.mark.parametrize("name", ["attention", "ragged"])
def test_large_scores_stay_finite(rig, name):
    """A head's scores are all 110 or all -110, where a bare exp overflows or gives 0 / 0."""

    def shift(row, tokens):
        tokens[name]["k"][..., 0] = 25
        tokens[name]["q"].zero_()
        tokens[name]["q"][:, ::2, 0] = 25
        tokens[name]["q"][:, 1::2, 0] = -25

    sequence = rig.sequence()
    for new in (20, 2):
        rig.run(Row(sequence, new), edit=shift)
