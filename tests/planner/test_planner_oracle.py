"""The reader against transformers, which builds its own model from the same file."""

import json

import pytest
import torch
from planner_configs import CONFIGS, config

import hal
from hal.engines.transformers.model import PackedModel

transformers = pytest.importorskip("transformers")
NOT_BUILT = {"bailing_hybrid", "kimi_k2", "minimax_m1"}  # by transformers, under these names


def built(folder, name):
    """The plan and the model, after checking that transformers' rewrite of the file reads alike."""
    (folder / "config.json").write_text(json.dumps(config(name, pad_token_id=None)))
    plan = hal.plan_cache(folder)
    theirs = transformers.AutoConfig.from_pretrained(folder)
    theirs.save_pretrained(folder)
    assert hal.plan_cache(folder).layers == plan.layers
    with torch.device("meta"):
        return plan, transformers.AutoModelForCausalLM.from_config(theirs)


@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - NOT_BUILT))
def test_a_file_gives_the_specs_that_the_engine_runs_its_model_with(tmp_path, name):
    """The engine reads the configuration as transformers completed it, and is itself compared
    with transformers' results."""
    plan, module = built(tmp_path, name)
    assert PackedModel(module).layers == plan.layers


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "kimi_linear"])
def test_delta_layers_have_the_modules_convolutions_and_decays(tmp_path, name):
    plan, module = built(tmp_path, name)
    for index, layer in enumerate(module.model.layers):
        taps = [m.weight for m in layer.modules() if isinstance(m, torch.nn.Conv1d)]
        assert (f"{index}.delta" in plan.layers) == bool(taps)
        if taps:
            conv, delta = plan.layers[f"{index}.conv"], plan.layers[f"{index}.delta"]
            assert conv == hal.CausalConv(sum(map(len, taps)), taps[0].shape[-1])
            [bias] = [p for key, p in layer.named_parameters() if key.endswith("dt_bias")]
            assert bias.numel() == delta.heads * (delta.key_dim if delta.per_channel else 1)


def test_gemma_4_keeps_keys_where_the_modules_project_them(tmp_path):
    plan, module = built(tmp_path, "gemma4_text")
    assert plan.options["shared"] == {"2.attn": "0.attn", "3.attn": "1.attn"}
    for spec, layer in zip(plan.layers.values(), module.model.layers, strict=True):
        theirs = layer.self_attn
        assert (spec.head_dim, spec.scale) == (theirs.head_dim, theirs.scaling)
        assert spec.window == theirs.sliding_window
        if not theirs.is_kv_shared_layer:
            assert spec.kv_heads * spec.head_dim == theirs.k_proj.out_features
