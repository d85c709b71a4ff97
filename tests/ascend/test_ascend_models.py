"""The attention layers of public models run on the operators, with fallbacks forbidden."""

import json

import pytest

import hal

from . import configs

# One of each combination of head sizes, mask and sinks. Other models differ only in their scale, in
# their window's length, or in head counts that lie between these.
LAYERS = {
    "SmolLM2": hal.Attention(9, 3, 64),
    "gpt-oss": hal.Attention(64, 8, 64, sinks=True),
    "gpt-oss-window": hal.Attention(64, 8, 64, window=128, sinks=True),
    "Nemotron-3-Ultra": hal.Attention(64, 2, 128),
    "GLM-4.5": hal.Attention(96, 8, 128),
    "Olmo-3-window": hal.Attention(32, 32, 128, window=4096),
    "Llama-4-chunk": hal.Attention(40, 8, 128, chunk=8192),
    "MiMo-V2": hal.Attention(64, 4, 192, value_dim=128),
    "MiMo-V2-window": hal.Attention(64, 8, 192, value_dim=128, window=129, sinks=True),
    "Qwen3.5": hal.Attention(24, 4, 256),
    "Gemma-3-window": hal.Attention(4, 1, 256, window=512),
    "Gemma-4": hal.Attention(16, 2, 512),
    "Kimi-K3": hal.LatentAttention(96, 512, nope_dim=128, rope_dim=64, value_dim=128),
    "GLM-5": hal.LatentAttention(64, 512, nope_dim=192, rope_dim=64, value_dim=256),
}


@pytest.mark.parametrize("model", LAYERS)
def test_a_layer_at_its_true_size(driver, model):
    """Long windows and chunks are not outgrown here: test_ascend_masks.py does that."""
    spec = LAYERS[model]
    configs.serve(driver, spec, past=spec.reach if (spec.reach or 0) in range(1, 513) else 9)


def test_the_script_names_the_models_that_are_refused(tmp_path, capsys):
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"num_key_value_heads": 2, "hidden_size": 128}
    for name, size in ("usual", 64), ("odd", 72):
        (tmp_path / f"{name}.json").write_text(json.dumps(config | {"head_dim": size}))
    assert configs.main([tmp_path]) == 1
    refused, served, summary = capsys.readouterr().out.splitlines()
    assert refused.startswith("REFUSED  odd") and "the head size is 72" in refused
    assert served.startswith("ok") and served.endswith("usual")
    assert summary.endswith("2 distinct layers of 2 models, 1 refused")
