"""Rules 1 and 3: cuts don't matter, and history is stated, never guessed.

`Rig.run` holds every row to one float64 pass and every other page and slot to its old bytes.
"""

import math
from typing import Any

import torch

import hal
from hal.cache.envelope import sealed
from hal.conformance.case import case, each
from hal.conformance.harness import (
    CACHED,
    CATALOGUE,
    FAMILIES,
    PAD,
    PAGED,
    STATEFUL,
    Rig,
    Row,
    Tokens,
    assert_close,
    assert_same_bits,
    poison,
)
from hal.conformance.trial import Trial


@case()
@each("name", CATALOGUE)
def every_variant_through_every_phase(rig: Rig) -> None:
    a, b = rig.sequence(), rig.sequence()
    rig.run(Row(a, 19), Row(b, 2))
    rig.run(Row(a, 4, drafts=3), PAD, Row(b, 21, drafts=1), spare=2)
    rig.run(Row(b.withdraw(1), 1), Row(a.withdraw(2), 1), lse=False)
    rig.export(a)


@case(every_dtype=True)
@each("name", [*FAMILIES, "mla-expand"])
def mixed_step_in_every_type(rig: Rig) -> None:
    a = rig.sequence(3)
    rig.run(Row(rig.sequence(), 18), Row(a, 1))


@case()
@each("name", [*CACHED, "mla-expand"])
@each("cuts", [(1, 4), (5, 2), (128, 2), (15, 1, 1, 66)])
def a_continuation_keeps_its_history(rig: Rig, cuts: tuple[int, ...]) -> None:
    sequence = rig.sequence()
    for new in cuts:
        rig.run(Row(sequence, new))
    rig.export(sequence)


@case()
@each("name", ["attention", "window", "mla", "indexer-fp8", "sparse-compressed"])
def rows_longer_than_any_tile(rig: Rig) -> None:
    sequence = rig.sequence(133)
    for new in (131, 1, 3):
        rig.run(Row(sequence, new))


@case()
@each("name", CACHED)
def a_one_token_prompt_is_not_a_decode(rig: Rig, name: str) -> None:
    running, fresh = rig.sequence(10), rig.sequence()
    if name in STATEFUL:
        for tensor in rig.runtime.caches[name].values():
            tensor[fresh.places["state"][0]] = 7
    rig.run(Row(fresh, 1), Row(running, 1))
    rig.run(Row(fresh, 4), Row(running, 1))


@case()
@each("name", CACHED)
@each("prompt", [2, 9])
def reused_memory_gives_the_bits_of_clean_memory(trial: Trial, name: str, prompt: int) -> None:
    rig = trial.open(name, num_pages=1, num_slots=1)
    places = rig.sequence(13, drafts=2).places

    def request() -> object:
        sequence = rig.sequence(seed=7, places=places)
        return rig.run(Row(sequence, prompt)), rig.run(Row(sequence, 1))

    stale = request()
    rig.fill_caches(poison)
    poisoned = request()
    rig.fill_caches(torch.Tensor.zero_)
    clean = request()
    assert_same_bits(stale, clean)
    assert_same_bits(poisoned, clean)


@case()
@each("name", PAGED)
def a_page_that_held_float32_state(rig: Rig, name: str) -> None:
    for tensor in rig.runtime.caches[name].values():
        noise = torch.randn(tensor.numel(), generator=torch.Generator().manual_seed(0))
        tensor.copy_(noise.view(tensor.dtype)[: tensor.numel()].view(tensor.shape))
    rig.run(Row(rig.sequence(3), 1), Row(rig.sequence(), 5))


@case()
@each("name", ["mamba2-plain", "linear"])
def decay_counts_from_each_rows_own_start(rig: Rig, name: str) -> None:
    """With zero input and a decay of one half, a state of ones ends at 2^-tokens."""
    runtime, layer = rig.runtime, rig.layers[name]
    data = rig.export(rig.sequence(1))
    data[f"{name}/state"] = torch.ones_like(data[f"{name}/state"])
    for slot in (1, 2, 3):
        runtime.import_sequence(sealed(data), slot=slot)
    shapes = layer.tokens(torch.Generator(), 15)
    zeros = {
        key: torch.zeros_like(t, dtype=rig.dtype, device=rig.device) for key, t in shapes.items()
    }
    ones = torch.ones(layer.spec.heads, device=rig.device)
    decay: dict[str, Any] = {"slopes": ones * math.log(2)} if name == "linear" else {"A": -ones}
    rig.call(rig.plan(hal.Batch([1, 1, 1], [3, 7, 5], slots=[1, 2, 3])), name, zeros, **decay)
    for slot, new, left in [(1, 3, 0.125), (2, 7, 0.0078125), (3, 5, 0.03125)]:
        state = runtime.export_sequence(1 + new, slot=slot)[f"{name}/state"]
        assert_close(state, torch.full_like(state, left), torch.float32)


@case()
@each("name", ["conv-plain"])
@each("prompt, history", [(1, [0, 0, 1]), (2, [0, 1, 2]), (3, [1, 2, 3])])
def a_prompt_shorter_than_the_convolution(
    rig: Rig, name: str, prompt: int, history: list[int]
) -> None:
    x = torch.arange(1, prompt + 2, device=rig.device).to(rig.dtype)[:, None].repeat(1, 8)
    weight = torch.ones(8, 4, dtype=rig.dtype, device=rig.device)
    first = rig.plan(hal.Batch([0], [prompt], slots=[1])).causal_conv(name, x[:prompt], weight)
    state = rig.runtime.export_sequence(prompt, slot=1)[f"{name}/state"]
    second = rig.plan(hal.Batch([prompt], [1], slots=[1])).causal_conv(name, x[prompt:], weight)
    assert state.T.tolist() == [history] * 8
    assert torch.cat([first, second]).T.tolist() == [[1, 3, 6, 10][: prompt + 1]] * 8


@case()
@each("name", ["mamba2", "linear"])
def extreme_decays_stay_finite(rig: Rig, name: str) -> None:
    """One head never forgets and the other forgets at once, which overflows exp(-cumsum)."""
    rates = {"slopes": [0.0, 60.0]} if name == "linear" else {"A": [-1e-4, -60.0]}
    rig.set_parameters(name, **{key: torch.tensor(value) for key, value in rates.items()})
    sequence = rig.sequence(70)
    rig.run(Row(sequence, 4, drafts=3))
    rig.run(Row(sequence.withdraw(1), 1))


@case()
@each("name", ["attention", "ragged"])
def large_scores_stay_finite(rig: Rig, name: str) -> None:
    """A head's scores are all 110 or all -110, where a bare exp overflows or gives 0 / 0."""

    def shift(row: Row, tokens: dict[str, Tokens]) -> None:
        tokens[name]["k"][..., 0] = 25
        tokens[name]["q"].zero_()
        tokens[name]["q"][:, ::2, 0] = 25
        tokens[name]["q"][:, 1::2, 0] = -25

    sequence = rig.sequence()
    for new in (20, 2):
        rig.run(Row(sequence, new), edit=shift)
