"""Sizes that may change a driver's tiles or cut its rows: long rows, few heads, many drafts."""

import torch

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import PAD, Rig, Row
from hal.conformance.harness.compare import assert_same_bits
from hal.conformance.harness.layers import Delta, Linear, Mamba
from hal.conformance.trial import Trial

LIMITS = hal.Limits(rows=6, tokens=2560, context=4096, drafts=3)
NEARBY = {
    "mamba2-128x64": Mamba(hal.Mamba2(heads=48, head_dim=128, state_size=64, groups=1), ("D",)),
    "mamba2-80x128": Mamba(hal.Mamba2(heads=24, head_dim=80, state_size=128, groups=2), ("z",)),
    "mamba2-64x256": Mamba(hal.Mamba2(heads=32, head_dim=64, state_size=256, groups=8), ("D",)),
    "linear-96x96": Linear(hal.LinearAttention(heads=8, key_dim=96, value_dim=96)),
    "delta-96x192": Delta(hal.GatedDelta(heads=6, key_heads=2, key_dim=96, value_dim=192)),
    "delta-256x64": Delta(hal.GatedDelta(heads=4, key_heads=4, key_dim=256, value_dim=64)),
}


def serve(rig: Rig) -> None:
    long, short, saved = rig.sequence(5), rig.sequence(9), rig.sequence()
    rig.run(Row(long, 3, drafts=2))  # leaves tokens in the ring
    rig.run(Row(short, 7), PAD, Row(long.withdraw(1), 715, 2, {700: saved}), Row(rig.sequence(), 1))
    rig.run(Row(long.withdraw(1), 2), Row(rig.fork(saved), 1))
    rig.run(Row(short, 1), Row(long, 1))


@case(every_dtype=True)
@each("name", ["mamba2", "linear-odd", "delta"])
def a_long_row_among_short_ones(trial: Trial, name: str) -> None:
    serve(trial.open(name, limits=LIMITS))


@case(on_device=True)
@each("name", NEARBY)
def shapes_near_those_of_real_models(trial: Trial, name: str) -> None:
    serve(trial.open(layers={name: NEARBY[name]}, limits=LIMITS, home=trial.driver.device))


@case(on_device=True)
@each("name", ["mamba2", "linear", "delta", "delta-channel"])
def several_long_rows_in_a_larger_bucket(trial: Trial, name: str) -> None:
    rig = trial.open(name, limits=LIMITS)
    rows = [Row(rig.sequence(3), new, 1) for new in (40, 1100, 129, 640)]
    rig.run(*rows, spare=100, bucket=hal.Bucket(6, 2048, 1200))


@case(on_device=True)
def one_key_broadcast_over_a_long_row(trial: Trial) -> None:
    """A token stride of 0 is a view like any other."""
    spec = trial.layer("linear").spec
    runtime = trial.runtime({"linear": spec}, LIMITS, num_slots=1)
    q, k, v = (
        torch.randn(600, 2, n, device=trial.driver.device).to(trial.dtype)
        for n in (spec.key_dim, spec.key_dim, spec.value_dim)
    )
    k, slopes = k[:1].expand(600, -1, -1), torch.full((2,), 0.1, device=trial.driver.device)
    broadcast, dense = (
        runtime.plan(hal.Batch([0], [600], slots=[0])).linear_attention("linear", q, x, v, slopes)
        for x in (k, k.contiguous())
    )
    assert_same_bits(broadcast, dense, "the output")


@case()
@each("name", ["mamba2", "linear", "delta-channel"])
def seven_drafts_wrap_their_ring(trial: Trial, name: str) -> None:
    rig = trial.open(name, limits=hal.Limits(2, 64, 256, drafts=7))
    a, b = rig.sequence(3), rig.sequence(11)
    for turn in range(9):
        rig.run(Row(a, 8, drafts=7), Row(b, 1))
        a.withdraw(turn % 8)
        rig.run(Row(b, 1))


@case()
def seven_drafts_add_at_most_a_fifth_to_a_slot(trial: Trial) -> None:
    spec = hal.Mamba2(heads=128, head_dim=64, state_size=128, groups=8)
    parts = trial.layout(spec, hal.Limits(1, 8, 8, drafts=7), trial.dtype)
    assert sum(part.bytes for part in parts.values()) <= 1.2 * 128 * 64 * 128 * 4
