"""Caches of another type than the activations: the encoding belongs to the cache."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.harness import Layer, Rig, Row, assert_same_bits, refused
from hal.conformance.trial import Trial

NARROW = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.int8]


def stored_as(trial: Trial, name: str, cache_dtype: torch.dtype, **scales: Any) -> dict[str, Layer]:
    layer = trial.layer(name)
    return {name: replace(layer, spec=replace(layer.spec, cache_dtype=cache_dtype), **scales)}


def attend_to_one(rig: Rig, k: Tensor | None, v: Tensor | None, **scales: Any) -> Any:
    """With one key the output is its value, as the cache holds it."""
    step = rig.plan(hal.Batch([0], [1], [[1]]))
    q = torch.zeros(1, 4, rig.layers["attention"].spec.head_dim, dtype=rig.dtype, device=rig.device)
    return step.attention("attention", q, k, v, **scales)


@case()
@each("cache_dtype", NARROW[1:])
@each(
    "name, scales",
    [("attention", {"k_scale": 2**-5, "v_scale": 2**-4}), ("mla-expand", {"latent_scale": 2**-5})],
)
def each_encoding_with_its_scales(
    trial: Trial, name: str, scales: dict[str, float], cache_dtype: torch.dtype
) -> None:
    rig = trial.open(layers=stored_as(trial, name, cache_dtype, **scales))
    sequence = rig.sequence(13)
    rig.run(Row(sequence, 6))
    rig.run(Row(sequence, 1))
    rig.export(sequence)


@case()
@each("name", ["attention", "mla"])
def a_cache_wider_than_the_activations(trial: Trial, name: str) -> None:
    rig = trial.open(layers=stored_as(trial, name, torch.float32))
    rig.run(Row(rig.sequence(13), 6), Row(rig.sequence(), 1))
    assert next(iter(rig.read_page(name, 0).values())).dtype == torch.float32


@case()
@each("name", ["attention-fp8", "mla-fp8"])
def scales_may_be_tensors(rig: Rig, name: str) -> None:
    scales = {key: value for key, value in rig.parameters[name].items() if key.endswith("scale")}
    tensors = {key: torch.tensor([value], device=rig.device) for key, value in scales.items()}
    rig.parameters[name].update(tensors)
    rig.run(Row(rig.sequence(5), 6), Row(rig.sequence(), 1))


@case()
@each(
    "cache_dtype, one, byte, value",
    [(torch.float8_e4m3fn, 0x38, 0x80, 0.0), (torch.float8_e4m3fnuz, 0x40, 0x7F, 240.0)],
)
def fp8_variants_are_not_confused(
    trial: Trial, cache_dtype: torch.dtype, one: int, byte: int, value: float
) -> None:
    """`byte` is a number in this encoding and NaN in the other."""
    rig = trial.open(layers=stored_as(trial, "attention", cache_dtype))
    ones = torch.ones(
        1, 2, rig.layers["attention"].spec.head_dim, dtype=rig.dtype, device=rig.device
    )
    assert (attend_to_one(rig, ones, ones, k_scale=1.0, v_scale=1.0) == 1).all()
    assert (rig.read_page("attention", 1)["v"].view(torch.uint8)[0] == one).all()
    rig.edit_token("attention", 1, 0, lambda token: token["v"].view(torch.uint8).fill_(byte))
    assert (attend_to_one(rig, None, None, k_scale=1.0, v_scale=1.0) == value).all()


@case(role="write")
@each("cache_dtype", NARROW)
def writes_round_to_nearest_and_saturate(trial: Trial, cache_dtype: torch.dtype) -> None:
    rig = trial.open(layers=stored_as(trial, "attention", cache_dtype))
    largest = 127 if cache_dtype == torch.int8 else torch.finfo(cache_dtype).max  # on both sides
    # No value here is half-way between two of any encoding, and some round up to a power of two.
    values = torch.tensor(
        [1.03125, 1.09375, 1.96875, 3.90625, 5.6875, 0.7109375, 0, largest * 1.125]
    )
    values = torch.cat([values, -values[:-2], -values[-1:], values[:1]]).repeat(
        1, 2, rig.layers["attention"].spec.head_dim // 16
    )
    v = (values / 4).to(rig.device, rig.dtype)
    rounded = values.round() if cache_dtype == torch.int8 else values
    want = rounded.clamp(-largest, largest).to(cache_dtype)
    out = attend_to_one(rig, torch.zeros_like(v), v, k_scale=1.0, v_scale=0.25)
    assert_same_bits(rig.read_page("attention", 1)["v"][:1], want)
    assert torch.equal(out[:, ::2].float().cpu(), want.float() / 4)


@case(one_dtype=True)
@each("name", ["attention-fp8", "mla-fp8"])
@each("form", ["number", "absent", "tensor", "in_place"])
def another_scale_than_the_first_is_refused(trial: Trial, name: str, form: str) -> None:
    """At the call, or by a later plan where only the device has the value."""
    rig = trial.open(name)
    key = next(key for key in rig.parameters[name] if key.endswith("_scale"))
    first: Any = rig.parameters[name][key]
    if form == "in_place":
        first = rig.parameters[name][key] = torch.tensor([first], device=rig.device)
    sequence = rig.sequence(5)
    others = {"number": 0.5, "absent": None, "tensor": torch.tensor([0.5], device=rig.device)}
    other: Any = first.fill_(0.5) if form == "in_place" else others[form]
    work = rig.prepare(Row(sequence, 1))
    with refused(rf"{key} is (0\.5|1), and the cache was written with 0\.75"):
        rig.call(rig.plan(work.batch), name, work.inputs[name], **{key: other})
        if rig.device.type != "cpu":
            torch.accelerator.synchronize(rig.device)
            rig.plan(work.batch)


@case(on_device=True, one_dtype=True)
@each("name", ["attention-fp8"])
def a_graph_is_held_to_its_scales(rig: Rig, name: str) -> None:
    """It writes with locations on the device too, which cannot be checked while it is captured."""
    scales = {key: torch.tensor([x], device=rig.device) for key, x in rig.parameters[name].items()}
    bucket, locations = hal.Bucket(1, 1, 1), torch.tensor([17], device=rig.device)
    if not rig.runtime.can_capture(bucket):
        raise Declined(f"the driver cannot capture {bucket}")
    work = rig.prepare(Row(rig.sequence(5), 1))
    q, k, v = (work.inputs[name][key] for key in "qkv")

    def forward(step: hal.Step) -> None:
        rig.runtime.write(name, k, v, locations, **scales)
        step.attention(name, q, k, v, k_scale=scales["k_scale"] * 1, v_scale=scales["v_scale"])

    replay = rig.runtime.capture(forward, bucket)
    rig.runtime.capture(forward, hal.Bucket(1, 1, 1), lane=1)  # and never replayed
    for _ in range(3):
        replay(work.batch)
        torch.accelerator.synchronize(rig.device)
    scales["k_scale"].fill_(0.5)
    with refused(r"k_scale is 0\.5"):
        for _ in range(3):
            replay(work.batch)
            torch.accelerator.synchronize(rig.device)
