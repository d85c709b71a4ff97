"""What an import takes and refuses, and that the exported form keeps."""

import io
import json
import math
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import hal

# Never write this file again: it stands for the exports that users have stored.
STORED = Path(__file__).with_name("format-1.safetensors")
LAYERS = {
    "attn": hal.Attention(2, 1, 8),
    "reader": hal.Attention(2, 1, 8),
    "window": hal.Attention(2, 1, 8, window=4, soft_cap=5.0, cache_dtype=torch.float8_e4m3fn),
    "wide": hal.Attention(2, 1, 8, window=20),
    "mla": hal.LatentAttention(2, 8, 8, 8, 8),
    "conv": hal.CausalConv(8, 3),
    "ssm": hal.Mamba2(2, 8, 8, 2),
    "linear": hal.LinearAttention(2, 8, 8),
}
PLACE = {"pages": [3, 1, 2], "slot": 1}
LENGTH = 7


def opened(changes=None, driver=None, dtype=torch.float32, limits=None, **options):
    layers = {name: spec for name, spec in (LAYERS | (changes or {})).items() if spec}
    options = {
        "page_size": 4,
        "shared": {"reader": "attn"},
        "num_pages": 4,
        "num_slots": 2,
    } | options
    limits = limits or hal.Limits(1, 12, 12)
    return (driver or hal.select("cpu")).open(layers, limits, dtype=dtype, **options)


def run(runtime, past, new):
    """Every layer's output. The inputs are a formula, as a random generator's may change."""
    values = (torch.arange(12 * 48).double().square() * 0.37).sin().view(12, 3, 2, 8)
    values = values.to(runtime.driver.device, runtime.dtype)
    q, k, v = values[past : past + new].unbind(1)
    weights, rates = values[:8, 0].transpose(0, 1), values[0, 1, :, 0].abs()
    step = runtime.plan(hal.Batch([past], [new], [PLACE["pages"]], [PLACE["slot"]]))
    outputs = [
        *(step.attention(name, q, k[:, :1], v[:, :1]) for name in ("attn", "window", "wide")),
        step.attention("reader", v, None, None),
        step.latent_attention("mla", q, k, v[:, 0], v[:, 1], weights, weights),
        step.causal_conv("conv", q[:, 0], weights[0, :, :3]),
        step.mamba2("ssm", v, q[..., 0], -rates, k, q),
        step.linear_attention("linear", q, k, v, rates),
    ]
    return torch.cat([output.flatten(1) for output in outputs], 1).cpu()


def exported(runtime):
    run(runtime, 0, LENGTH)
    return runtime.export_sequence(LENGTH, **PLACE)


@pytest.fixture(scope="module")
def data():
    return exported(opened())


def assert_continues(runtime, data, tolerance=1e-5):
    runtime.import_sequence(data, **PLACE)
    continued = run(runtime, LENGTH, 2)
    whole = run(runtime, 0, LENGTH + 2)[LENGTH:]
    torch.testing.assert_close(continued, whole, rtol=0, atol=tolerance)


def assert_refused(runtime, data, cause):
    parts = [part.view(torch.uint8) for cache in runtime.caches.values() for part in cache.values()]
    for part in parts:
        part.fill_(0x5A)
    with pytest.raises(hal.HalError, match=cause):
        runtime.import_sequence(data, **PLACE)
    assert all((part == 0x5A).all() for part in parts)


def changed(name, **fields):
    return {"changes": {name: replace(LAYERS[name], **fields)}}


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (changed("wide", window=30), "'wide' has 'window' = 20 there, and 30 here"),
        (changed("wide", window=None), "'window' = 20 there, and None here"),
        (changed("attn", scale=0.35), "'attn' has 'scale'"),
        (changed("attn", heads=4), "'heads' = 2 there, and 4 here"),
        (changed("attn", sinks=True), "'sinks'"),
        (changed("window", soft_cap=None), "'soft_cap'"),
        (changed("window", cache_dtype=torch.float8_e4m3fnuz), "'cache_dtype'"),
        (changed("mla", nope_dim=16), "'nope_dim'"),
        (changed("conv", activation=None), "'activation'"),
        (changed("ssm", groups=1), "'groups'"),
        (changed("ssm", dt_limit=(0, 0.5)), "'dt_limit'"),
        (changed("linear", scale=0.5), "'scale'"),
        ({"changes": {"ssm": LAYERS["linear"]}}, "'Mamba2' there, and 'LinearAttention' here"),
        ({"changes": {"conv": None}}, "it has the layer 'conv'"),
        ({"changes": {"more": LAYERS["conv"]}}, "it lacks the layer 'more'"),
        ({"shared": {"attn": "reader"}}, "'shares'"),
    ],
)
def test_another_model_is_refused(data, other, cause):
    assert_refused(opened(**other), data, f"another model.*{cause}")


def test_another_dtype_is_refused_where_no_tensor_shows_it():
    layers = dict.fromkeys(LAYERS.keys() - {"ssm"})
    sender, receiver = (opened(layers, dtype=x, shared={}) for x in (torch.bfloat16, torch.float16))
    assert_refused(receiver, sender.export_sequence(0, slot=0), "'bfloat16'.*float16")


def test_a_sequence_that_lacks_any_piece_is_refused(data):
    runtime = opened()
    for key, tensor in data.items():
        lacking = "checksum" if key.endswith("_scale") else f"lacks.*{key}"
        assert_refused(runtime, {k: v for k, v in data.items() if k != key}, lacking)
        assert_refused(runtime, data | {key: tensor.to("meta")}, key)
        if tensor.ndim:
            assert_refused(runtime, data | {key: tensor[:-1]}, key)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("format", torch.tensor(4), "format 4, and this hal reads 1 to 3"),
        ("format", torch.tensor(1), r"holds \['checksum'\]"),
        ("window/k_scale", torch.ones(2), "window/k_scale"),
        ("format", torch.tensor(1j), "integer tensor 'format'"),
        ("length", torch.tensor(LENGTH + 1), "attn/k"),
        ("length", torch.tensor(13), "at most 12"),
        ("model", torch.zeros(3), "must be uint8"),
        ("linear/state", torch.zeros(2, 8, 8).to_sparse(), "dense"),
        ("linear/state", torch.zeros(2, 8, 8).half(), "float16"),
        (5, torch.zeros(1), r"holds \[5\]"),
    ],
)
def test_a_damaged_sequence_is_refused(data, key, value, cause):
    assert_refused(opened(), data | {key: value}, cause)


def test_one_flipped_bit_in_any_tensor_is_refused():
    sender, receiver = opened(), opened()
    run(sender, 0, LENGTH)
    data = sender.export_sequence(LENGTH, **PLACE, identity="weights A")
    for key, tensor in data.items():
        damaged = tensor.clone()
        damaged.view(-1).view(torch.uint8)[-1] ^= 1
        with pytest.raises(hal.HalError):
            receiver.import_sequence(data | {key: damaged}, **PLACE, identity="weights A")
    receiver.import_sequence(data, **PLACE, identity="weights A")


def test_the_checksum_is_as_documented(data):
    keys = sorted(data.keys() - {"checksum"})
    stream = [key.encode() + bytes(data[key].view(-1).view(torch.uint8).tolist()) for key in keys]
    assert data["checksum"] == zlib.crc32(b"".join(stream))


@pytest.mark.parametrize(
    ("sent", "stated"), [("rank 0", "rank 1"), ("rank 0", None), (None, "rank 0"), ("", None)]
)
def test_both_sides_must_state_one_identity(sent, stated):
    runtime = opened()
    run(runtime, 0, LENGTH)
    data = runtime.export_sequence(LENGTH, **PLACE, identity=sent)
    with pytest.raises(hal.HalError, match=f"identity is {sent!r}, and not {stated!r}"):
        runtime.import_sequence(data, **PLACE, identity=stated)
    runtime.import_sequence(data, **PLACE, identity=sent)


def test_a_cache_with_other_scales_refuses_the_sequence(data):
    runtime, k = opened(), torch.ones(1, 1, 8)
    runtime.write("window", k, k, [0], v_scale=0.5)
    assert_refused(runtime, data, r"'window': the sequence's v_scale is 1, .* with 0\.5")


@pytest.mark.parametrize("text", [b"[]", b"\xff{", b"[" * 10**5, b'{"dtype":1,"layers":{"a":2}}'])
def test_a_damaged_description_is_refused(data, text):
    model = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    assert_refused(opened(), data | {"model": model}, "damaged")


def test_another_deployment_of_the_model_is_accepted(driver):
    plain = {"window": replace(LAYERS["window"], cache_dtype=None)}  # not every chip has float8
    data = exported(opened(plain))
    respelt = plain | {
        "attn": hal.Attention(2, 1, 8, 8, scale=1 / math.sqrt(8), cache_dtype=torch.float32),
        "mla": replace(LAYERS["mla"], scale=0.25000001),
        "ssm": replace(LAYERS["ssm"], dt_limit=[0, 1e308], state_dtype=torch.float16),
        "linear": replace(LAYERS["linear"], scale=1),
        "encoder": hal.RaggedAttention(2, 2, 8),
    }
    groups = {"paged": ["attn", "window", "wide", "mla"]}
    limits = hal.Limits(3, 16, 64, drafts=1, lanes=2)
    runtime = opened(respelt, driver, limits=limits, page_size=None, cache_groups=groups)
    runtime.import_sequence(data, **PLACE)
    again = runtime.export_sequence(LENGTH, **PLACE)
    for key in data.keys() - {"model", "checksum"}:
        torch.testing.assert_close(again[key].cpu().float(), data[key].float(), atol=2e-3, rtol=0)
    assert_continues(opened(plain), again, tolerance=5e-3)


def test_torch_and_safetensors_store_it_even_from_an_engines_own_layout():
    safetensors = pytest.importorskip("safetensors.torch")
    runtime = opened()
    caches = {name: cache for name, cache in runtime.caches.items() if name != "reader"}
    caches["ssm"]["state"] = torch.zeros(8, 2, 2, 8).permute(1, 2, 0, 3)
    runtime.bind(caches)
    data, file = exported(runtime), io.BytesIO()
    torch.save(data, file)
    assert_continues(opened(), torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_continues(opened(), safetensors.load(safetensors.save(data)))


def test_a_stored_export_of_format_1_is_still_read_and_its_tensors_written(data):
    stored = pytest.importorskip("safetensors.torch").load_file(STORED)
    assert_continues(opened(page_size=3), stored)
    assert data.keys() - stored.keys() == {"checksum", "window/k_scale", "window/v_scale"}
    assert {k: (data[k].shape, data[k].dtype) for k in stored if k != "model"} == {
        k: (v.shape, v.dtype) for k, v in stored.items() if k != "model"
    }
    now, then = (json.loads(bytes(x["model"].tolist())) for x in (data, stored))
    assert now == then
    for key in stored.keys() - {"model", "format"}:
        torch.testing.assert_close(data[key].float(), stored[key].float())
