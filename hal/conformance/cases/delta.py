"""The delta rule where a chunk's triangular system, or its decays, are at their hardest."""

from typing import Any

import torch

from hal.conformance.case import case, each
from hal.conformance.harness import Rig, Row, Tokens, assert_same_bits, refused
from hal.conformance.harness.schedules import tour

BOTH = ("delta", "delta-channel")
PHASES = [(0, 75, 0), (0, 4, 3), (2, 1, 0), (0, 4, 3), (1, 9, 0)]  # withdrawn, new, drafts


def _through_every_phase(rig: Rig, name: str, **replaced: torch.Tensor) -> None:
    """A prompt of several chunks, drafts and decode, with these inputs for the 90 positions."""

    def edit(row: Row, tokens: dict[str, Tokens]) -> None:
        for key, values in replaced.items():
            tokens[name][key].copy_(values[first : first + row.new])

    sequence = rig.sequence()
    for withdrawn, new, drafts in PHASES:
        first = sequence.withdraw(withdrawn).length
        rig.run(Row(sequence, new, drafts), edit=edit)
    rig.export(sequence)


def _drawn(rig: Rig, name: str) -> Tokens:
    return rig.layers[name].tokens(torch.Generator().manual_seed(0), 90)


@case()
@each("name", BOTH)
def a_key_that_repeats(rig: Rig, name: str) -> None:
    """A run of one token fills the system with ones, whose powers pass every float's precision."""
    drawn = _drawn(rig, name)
    k = drawn["k"][:1].expand_as(drawn["k"])
    _through_every_phase(rig, name, q=k, k=k, g=drawn["g"] / 100, beta=drawn["beta"] ** 0.25)


@case()
@each("name", BOTH)
def decays_from_none_to_total(rig: Rig, name: str) -> None:
    """Small decays follow huge ones, which a difference of running sums would lose."""
    g = _drawn(rig, name)["g"]
    g[::7], g[3::11], g[20:40] = -90.0, 0.0, -12.0
    g[50, ..., ::2] = -torch.inf
    _through_every_phase(rig, name, g=g)


@case(every_dtype=True)
@each("name", BOTH)
def keys_and_queries_of_any_length(rig: Rig, name: str) -> None:
    """From zero, where only the epsilon keeps the norm finite, to the top of float16."""
    drawn = _drawn(rig, name)
    lengths = torch.tensor([1.0, 0.0, 5e3, 1e-3, 40.0]).repeat(18)[:, None, None]
    _through_every_phase(rig, name, q=drawn["q"] * lengths.roll(2), k=drawn["k"] * lengths)


@case()
@each("name", BOTH)
def steps_from_0_to_2(rig: Rig, name: str) -> None:
    beta = _drawn(rig, name)["beta"] * 2
    beta[::5], beta[1::9] = 0.0, 2.0
    _through_every_phase(rig, name, beta=beta)


@case(every_dtype=True)
@each("name", BOTH)
def raw_gates_in_every_phase(rig: Rig, name: str) -> None:
    """From gates that softplus and the sigmoid leave near 0, to those that saturate them."""
    generator, drawn = torch.Generator().manual_seed(1), _drawn(rig, name)
    g, beta = (6 * torch.randn(drawn[key].shape, generator=generator) for key in ("g", "beta"))
    g[7], g[30], beta[8], beta[31] = -100.0, 100.0, -100.0, 100.0
    dt_bias = torch.randn(g.shape[1:], generator=generator) - 3
    A_log = torch.linspace(-4, 0, g.shape[1])
    rate = A_log.double().exp().view(-1, *[1] * (g.dim() - 2))
    activated = {
        "g": -rate * (g.double() + dt_bias).exp().log1p(),
        "beta": 1 / (1 + (-beta.double()).exp()),
    }
    parameters: dict[str, Any] = {"A_log": A_log.to(rig.device), "dt_bias": dt_bias.to(rig.device)}

    def edit(row: Row, tokens: dict[str, Tokens]) -> None:
        for key, values in activated.items():
            tokens[name][key].copy_(values[span])

    sequence = rig.sequence()
    for withdrawn, new, drafts in PHASES:
        first = sequence.withdraw(withdrawn).length
        span = slice(first, first + new)
        work = rig.prepare(Row(sequence, new, drafts), edit=edit)
        raw: dict[str, Any] = {"g": g[span].to(rig.device), "beta": beta[span].to(rig.device)}
        result = rig.call(rig.plan(work.batch), name, work.inputs[name], **raw | parameters)
        rig.verify(work, {name: result})
    with refused("dt_bias"):
        rig.call(rig.plan(work.batch), name, work.inputs[name], A_log=parameters["A_log"])


@case()
@each("name", BOTH)
def a_draft_that_is_not_finite_is_withdrawn(rig: Rig, name: str) -> None:
    """It is solved together with the tokens before it, where 0·NaN would spoil them."""

    def after(draft: float) -> object:
        sequence = rig.sequence(seed=1)
        rig.run(Row(sequence, 5))
        work = rig.prepare(Row(sequence, 4, drafts=2))
        for tensor in work.inputs[name].values():
            tensor[2:] = draft
        out, _ = rig.call(rig.plan(work.batch), name, work.inputs[name])
        [slot] = sequence.places["state"]
        return out[:2], rig.runtime.export_sequence(7, slot=slot)

    assert_same_bits(after(torch.nan), after(0.0))


@case()
@each("name", ["delta-channel"])
def decay_by_channel_through_forks_and_transfers(rig: Rig) -> None:
    sequence, _ = tour(rig)
    rig.run(Row(sequence, 4, drafts=3))
    rig.run(Row(rig.fork(sequence, back=1), 1))
    rig.run(Row(rig.receive(rig.export(sequence), sequence), 7))
