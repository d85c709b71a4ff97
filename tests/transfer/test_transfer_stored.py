"""An export of format 1 with every mixer, as the first release wrote it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import hal

# Never write this file again: it stands for the exports that users have stored.
STORED = Path(__file__).with_name("format-1-every-mixer.safetensors")
LAYERS = {
    "attn": hal.Attention(2, 2, 8),
    "int8": hal.Attention(2, 2, 8, cache_dtype=torch.int8),
    "mla": hal.LatentAttention(2, 8, 8, 8, 8),
    "conv": hal.CausalConv(8, 3),
    "ssm": hal.Mamba2(2, 8, 8, 2),
    "linear": hal.LinearAttention(2, 8, 8),
    "delta": hal.GatedDelta(2, 2, 8, 8),
    "kda": hal.GatedDelta(2, 2, 8, 8, per_channel=True),
}
LENGTH, SCALE = 7, 1 / 127


def inputs():
    """By layer, the step's method, its inputs for 12 tokens, and its weights."""
    values = (torch.arange(12 * 48).double().square() * 0.37).sin().view(12, 3, 2, 8).float()
    q, k, v = values.unbind(1)
    weights, rates, gate = values[:8, 0].transpose(0, 1), values[0, 1, :, 0].abs(), q.abs()
    stored = [(x / SCALE).round() * SCALE for x in (k, v)]
    return {
        "attn": ("attention", [q, k, v], []),
        "int8": ("attention", [q, *stored], []),
        "mla": ("latent_attention", [q, k, v[:, 0], v[:, 1]], [weights, weights]),
        "conv": ("causal_conv", [q[:, 0]], [weights[0, :, :3]]),
        "ssm": ("mamba2", [v, q[..., 0], -rates, k, q], []),
        "linear": ("linear_attention", [q, k, v], [rates]),
        "delta": ("gated_delta", [q, k, v, -gate[..., 0], gate[..., 1]], []),
        "kda": ("gated_delta", [q, k, v, -gate, gate[..., 1]], []),
    }


def opened(driver, layers=LAYERS):
    return driver.open(layers, hal.Limits(1, 12, 12, drafts=1), dtype=torch.float32, num_pages=1)


def run(runtime, past, new):
    step, outputs = runtime.plan(hal.Batch([past], [new], [[0]], [0])), {}
    for name, (method, tokens, weights) in inputs().items():
        arguments = [x[past : past + new] if len(x) == 12 else x for x in tokens] + weights
        scales = {"k_scale": SCALE, "v_scale": SCALE} if name == "int8" else {}
        arguments = [x.to(runtime.driver.device) for x in arguments]
        outputs[name] = getattr(step, method)(name, *arguments, **scales).cpu()
    return outputs


@pytest.fixture(scope="module")
def stored():
    return pytest.importorskip("safetensors.torch").load_file(STORED)


def test_it_continues_as_the_references_do(driver, stored):
    assert stored["format"] == 1
    runtime = opened(driver)
    runtime.import_sequence(stored, pages=[0], slot=0)
    decoded, prefilled = run(runtime, LENGTH, 1), run(runtime, LENGTH + 1, 4)
    for name, (_, tokens, weights) in inputs().items():
        expected = LAYERS[name].reference(*tokens, *weights)[0][LENGTH:]
        found = torch.cat([decoded[name], prefilled[name]]).double()
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4, msg=name)


def test_it_cannot_meet_an_identity(stored):
    with pytest.raises(hal.HalError, match="identity is None, and not 'rank 0'"):
        opened(hal.select("cpu")).import_sequence(stored, pages=[0], slot=0, identity="rank 0")


def test_a_state_that_would_overflow_is_refused_before_anything_is_written(stored):
    narrow = LAYERS | {"kda": replace(LAYERS["kda"], state_dtype=torch.float16)}
    runtime, large = opened(hal.select("cpu"), narrow), stored["kda/state"] * 1e6
    with pytest.raises(hal.HalError, match=r"'kda/state' holds .* torch\.float16"):
        runtime.import_sequence(stored | {"kda/state": large}, pages=[0], slot=0)
    assert not any(part.any() for cache in runtime.caches.values() for part in cache.values())
