"""Inputs on which rounding errors add up or cancel, for every layer with a matrix state.

Random tokens hide these: their keys are nearly orthogonal, and their decay soon erases an error.
"""

import torch
from torch import Tensor

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import Rig, Row, Tokens, assert_close
from hal.conformance.harness.layers import Delta
from hal.conformance.trial import Trial

LIMITS = hal.Limits(rows=2, tokens=4224, context=8192, drafts=3)
DELTAS = "delta", "delta-channel"
PERIOD = 7  # of repeated text, so that it falls differently in each chunk


def _open(trial: Trial, name: str) -> tuple[Rig, int, int]:
    """A rig, the length of its prompt, and how many short steps follow that."""
    rig = trial.open(name, limits=LIMITS, num_slots=3, home=trial.driver.device)
    return (rig, 130, 2) if trial.driver.device.type == "cpu" else (rig, 4130, 8)


def _keys(drawn: Tensor, kind: str) -> Tensor:
    if kind == "repeated":
        return drawn[torch.arange(len(drawn)) % PERIOD]
    return drawn[:1] + {"near": 0.01, "equal": 0.0}[kind] * drawn


def _drawn(rig: Rig, name: str, prompt: int) -> Tokens:
    return rig.layers[name].tokens(torch.Generator().manual_seed(0), prompt + 64)


def _run(rig: Rig, name: str, prompt: int, turns: int, **replaced: Tensor) -> None:
    """A prompt, turns of verify and decode, and another prefill, with these inputs."""

    def edit(row: Row, tokens: dict[str, Tokens]) -> None:
        for key, values in replaced.items():
            tokens[name][key].copy_(values[first : first + row.new])

    sequence = rig.sequence()
    for withdrawn, new, drafts in [(0, prompt, 0), *[(0, 4, 3), (1, 1, 0)] * turns, (0, 9, 0)]:
        first = sequence.withdraw(withdrawn).length
        rig.run(Row(sequence, new, drafts), edit=edit)
    rig.export(sequence)


@case()
@each("name", DELTAS)
@each("keys, beta", [("near", 1.0), ("near", 2.0), ("equal", 1.999), ("repeated", 2.0)])
def a_delta_rule_that_never_decays(trial: Trial, name: str, keys: str, beta: float) -> None:
    """At β = 1 each token undoes the one before. At β = 2 the state forgets no error."""
    rig, prompt, turns = _open(trial, name)
    drawn = _drawn(rig, name, prompt)
    k, g, steps = _keys(drawn["k"], keys), drawn["g"] * 0, torch.full_like(drawn["beta"], beta)
    _run(rig, name, prompt, turns, k=k, g=g, beta=steps)


@case(slow=True)
@each("per_channel", [False, True])
@each("drafts", [0, 31])
def one_key_through_many_short_steps(trial: Trial, per_channel: bool, drafts: int) -> None:
    """Every token rounds the key's length alike, so at β = 2 that error grows with the steps."""
    layer, new = Delta(hal.GatedDelta(1, 1, 32, 16, per_channel=per_channel)), drafts + 1
    length = 12 * new if trial.driver.emulated else 512
    limits = hal.Limits(rows=1, tokens=new, context=length, drafts=drafts)
    rig = trial.open(layers={"delta": layer}, limits=limits, num_slots=1)
    drawn = layer.tokens(torch.Generator().manual_seed(0), length)
    drawn["k"] = _keys(drawn["k"], "equal")
    drawn["g"].zero_()
    drawn["beta"].fill_(2.0)
    tokens = {key: x.to(trial.dtype) for key, x in drawn.items()}

    outputs = []  # checked once, since `rig.run` would replay the whole history at every step
    for past in range(0, length, new):
        step = rig.plan(hal.Batch([past], [new], slots=[0], drafts=[drafts]))
        inputs = {key: x[past : past + new].to(rig.device) for key, x in tokens.items()}
        outputs.append(step.gated_delta("delta", **inputs))
    assert_close(torch.cat(outputs), layer.spec.reference(**tokens)[0], trial.dtype)


@case()
@each("name", DELTAS)
def a_delta_rule_with_bursts_of_decay(trial: Trial, name: str) -> None:
    """Between the bursts, decays are too weak to survive a difference of running sums."""
    rig, prompt, turns = _open(trial, name)
    drawn = _drawn(rig, name, prompt)
    g = drawn["g"] / 1000
    g[torch.arange(len(g)) % 96 < 20, ..., ::2] = -30.0
    _run(rig, name, prompt, turns, k=_keys(drawn["k"], "near"), g=g, beta=drawn["beta"] * 2)


@case()
@each("name", ["mamba2-plain"])
@each("burst", [0, 40])
def mamba2_with_tiny_steps(trial: Trial, name: str, burst: int) -> None:
    """Near keys that hardly decay, but for a burst of huge steps in every 64 tokens."""
    rig, prompt, turns = _open(trial, name)
    for parameters in rig.parameters, rig.home_parameters:
        parameters[name]["A"].fill_(-16.0 if burst else -1e-3)
    drawn = _drawn(rig, name, prompt)
    dt = torch.full_like(drawn["dt"], -4.0)
    dt[torch.arange(len(dt)) % 64 < burst] = 8.0
    B = _keys(drawn["B"], "near")
    _run(rig, name, prompt, turns, dt=dt, B=B, C=B + drawn["C"])


@case()
@each("name", ["linear"])
@each("slope", [0.0, 40.0])
def linear_attention_at_the_ends_of_its_slopes(trial: Trial, name: str, slope: float) -> None:
    rig, prompt, turns = _open(trial, name)
    for parameters in rig.parameters, rig.home_parameters:
        parameters[name]["slopes"].fill_(slope)
    drawn = _drawn(rig, name, prompt)
    k = _keys(drawn["k"], "near")
    _run(rig, name, prompt, turns, k=k, q=drawn["q"] + k * k.shape[-1] ** 0.5)


@case(slow=True)
@each("per_channel", [False, True])
def a_long_delta_row_beside_a_short_one(trial: Trial, per_channel: bool) -> None:
    """One head leaves a chip idle, so a kernel may cut the row. No history may be lost."""
    on_device = trial.driver.device.type != "cpu"
    size, length = (128, 4100) if on_device else (32, 900)
    layers = {"delta": Delta(hal.GatedDelta(1, 1, size, size, per_channel=per_channel))}
    rig = trial.open(layers=layers, limits=LIMITS, num_slots=3, home=trial.driver.device)

    def edit(row: Row, tokens: dict[str, Tokens]) -> None:
        tokens["delta"]["g"].mul_(1e-2)
        tokens["delta"]["beta"].mul_(0.1)

    long = rig.sequence(3)
    rig.run(Row(rig.sequence(), 9), Row(long, length), edit=edit)
    rig.export(long)
