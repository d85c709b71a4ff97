"""Spellings that read the same, and files that are refused with their cause."""

import codecs
import contextlib
import json
import math
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from planner_configs import CONFIGS, config

import hal
from hal.models.families import FAMILIES

CPU = hal.select("cpu")
TEXT = json.dumps(config("nemotron_h", time_step_limit=[0.0, math.inf], note="é"), indent=1)


def report(source, **options):
    return hal.plan_cache(source, driver=CPU, **options).report


def refused(source, cause, **options):
    with pytest.raises(hal.HalError, match=cause):
        report(source, **options)


def test_every_family_has_a_configuration_here():
    assert CONFIGS.keys() == FAMILIES.keys()


@pytest.mark.parametrize(
    ("name", "per_token", "per_sequence"),
    [
        ("llama", 4 * 2 * 2 * 12 * 2, 0),
        ("kimi_k2", 4 * (24 + 8) * 2, 0),
        ("glm_moe_dsa", 4 * (24 + 8) * 2, 0),
        ("gemma4_text", (2 * 16 + 1 * 32) * 2 * 2, 0),
        ("nemotron_h", 2 * 2 * 16 * 2, 8 * 10 * 16 * 4 + (80 + 2 * 2 * 16) * 3 * 2),
        ("falcon_h1", 4 * 2 * 2 * 12 * 2, 4 * (8 * 10 * 16 * 4 + (80 + 2 * 2 * 16) * 3 * 2)),
        ("minimax_m1", 2 * 2 * 2 * 12 * 2, 2 * 4 * 12 * 12 * 4),
        ("bailing_hybrid", (24 + 8) * 2, 3 * 4 * 16 * 16 * 4),
        ("qwen3_next", 2 * 2 * 16 * 2, 3 * (4 * 8 * 12 * 4 + (2 * 2 * 8 + 4 * 12) * 2 * 2)),
        ("kimi_linear", (24 + 8) * 2, 3 * (2 * 12 * 12 * 4 + 3 * 2 * 12 * 3 * 2)),
    ],
)
def test_bare_sizes_hold_whatever_the_drafts_and_pages(name, per_token, per_sequence):
    for found in report(config(name)), report(config(name), drafts=7, page_size=5):
        assert found["kv_bytes_per_token"] == per_token
        assert found["state_bytes_per_sequence"] == per_sequence
        slot = found["groups"].get("state", {"bytes": 0})["bytes"]
        assert found["ring_bytes_per_sequence"] == slot - per_sequence


def test_indexer_keys_are_counted_apart_for_the_layers_that_keep_them():
    assert report(config("glm_moe_dsa"))["indexer_bytes_per_token"] == 4 * 12 * 2
    some = config("glm_moe_dsa", indexer_types=["full", "shared"] * 2)
    assert report(some)["indexer_bytes_per_token"] == 2 * 12 * 2


def test_kimi_keeps_a_decay_for_each_channel():
    [entry] = [x for x in report(config("kimi_linear"))["layers"] if "0.delta" in x["names"]]
    assert entry["names"] == ["0.delta", "1.delta", "3.delta"]
    assert entry["parts"]["ring_decays"]["shape"] == [2, 16, 12]


@pytest.mark.parametrize(
    ("name", "without", "changes"),
    [
        ("llama", "torch_dtype", {"dtype": "torch.bfloat16"}),
        ("llama", "", {"head_dim": None, "num_hidden_layers": 4.0, "unread": math.nan}),
        ("llama", "", {"sliding_window": 8}),
        ("nemotron_h", "head_dim", {"attention_head_dim": 16}),
        ("nemotron_h", "", {"time_step_limit": [0, 1e308], "mamba_ssm_cache_dtype": "float32"}),
        ("nemotron_h", "", {"time_step_limit": [0, {"__float__": "Infinity"}]}),
        (
            "nemotron_h",
            "hybrid_override_pattern num_hidden_layers",
            {"layers_block_type": ["mamba", "mlp", "attention", "moe"]},
        ),
        ("bamba", "", {"mamba_d_head": "auto"}),
    ],
)
def test_spellings_read_the_same(name, without, changes):
    assert report(config(name, *without.split(), **changes)) == report(config(name))


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
        ("kimi_k25", "kimi_k2"),
        ("kimi_k3", "kimi_linear"),
        ("llama4", "llama4_text"),
        ("mistral3", "mistral"),
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
    ],
)
def test_a_wrapped_model_reads_as_its_text_config(outer, inner):
    plain = report(config(inner, torch_dtype="float16"))
    text = config(inner, torch_dtype="float16")
    assert report({"model_type": outer, "text_config": text}) == plain
    text = config(inner, "model_type", "torch_dtype")
    assert report({"model_type": outer, "dtype": "float16", "text_config": text}) == plain


def test_what_a_file_leaves_out_is_said():
    old = report(config("llama", "num_key_value_heads", "torch_dtype", "max_position_embeddings"))
    assert old["kv_bytes_per_token"] == 4 * 2 * 4 * 12 * 2
    assert "lacks dtype" in old["notes"][0]
    assert old["context"] is old["total_bytes"] is None


@pytest.mark.parametrize(
    "key", ["num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"]
)
def test_prediction_layers_are_left_out_with_a_note(key):
    plain, predicting = (report(config("llama", **{key: count})) for count in (0, 2))
    assert plain["notes"] == []
    assert predicting == plain | {
        "notes": ["Multi-token prediction layers are left out: the model has 2."]
    }


def test_a_deeply_nested_value_is_refused_by_name():
    nested = []
    for _ in range(5000):
        nested = [nested]
    for key in "hidden_size", "torch_dtype", "model_type", "layer_types":
        refused(config("llama", **{key: nested}), key)


def test_the_files_state_dtype_is_used():
    plan = hal.plan_cache(config("nemotron_h", mamba_ssm_cache_dtype="float16"))
    assert plan.layers["0.ssm"].state_dtype == torch.float16


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        *(TEXT.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        TEXT.replace("\\u00e9", "é").encode("cp1252"),
        TEXT.replace("{", '{"n_groups": 2,').encode(),
        TEXT.replace("{", '{"a": "\\\\", "b": "\\"' + "[" * 99 + '",').encode(),
        TEXT.replace("{", '{"a":' + "[" * 63 + "]" * 63 + ",").encode(),
    ],
    ids=lambda data: str(len(data)),
)
def test_encodings_read_the_same(tmp_path, data):
    (tmp_path / "config.json").write_bytes(data)
    assert report(tmp_path) == report(str(tmp_path / "config.json")) == report(config("nemotron_h"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        (TEXT[:-9], "is not JSON.*line"),
        ("[1]", "must hold a JSON object"),
        ("[" * 10**6, "nested too deeply"),
        ('"\\' * 10**6, "is not JSON"),
        ('{"a":' + "9" * 10**5 + "}", "is not JSON"),
        (TEXT.replace("{", '{"n_groups": 4,'), "'n_groups' twice, as 4 and 2"),
        (TEXT.ljust(16 * 2**20 + 1), "over 16 MiB"),
    ],
    ids=lambda text: str(len(text)),
)
def test_a_bad_file_is_refused(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    refused(tmp_path, f"config.json.*{cause}")


def test_what_is_no_file_is_refused(tmp_path):
    refused(tmp_path, "config.json.*No such file")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "config.json").mkdir()
    refused(tmp_path / "pipe", "not a regular file")
    refused(tmp_path, "not a regular file")
    refused("a\0b", "cannot be read")
    refused(5, "must be a path")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({}, "lacks model_type"),
        (config("llama", model_type="jamba"), "'jamba' is unknown; hal plans .*mistral"),
        ({"model_type": "other", "text_config": config("llama")}, "'other' is unknown"),
        ({"model_type": "gemma3"}, "lacks text_config"),
        (
            {"model_type": "gemma3", "text_config": config("gemma3_text", "head_dim")},
            "lacks text_config.head_dim",
        ),
        (config("qwen3", "head_dim"), "lacks head_dim"),
        (config("mistral", "sliding_window"), "lacks sliding_window"),
        (config("mistral", "num_key_value_heads"), "lacks num_key_value_heads"),
        *(
            (config("llama", num_hidden_layers=x), "num_hidden_layers is .* from 1 to 1024")
            for x in (0, -1, 10**12, 2.5, "4", True, math.nan, math.inf, [4])
        ),
        (config("llama", num_key_value_heads=3), "multiple of kv_heads"),
        (config("llama", hidden_size=50), "multiple of num_attention_heads"),
        (config("llama", torch_dtype="int4"), "torch_dtype is 'int4'"),
        (config("llama", layer_types=["sliding_attention"] * 4), "has 'sliding_attention'"),
        (config("gpt_oss", num_hidden_layers=5), "has 4 layers, and num_hidden_layers is 5"),
        (config("nemotron_h", hybrid_override_pattern="M-*X"), "has 'X'"),
        (config("nemotron_h", hybrid_override_pattern="-E-E"), "no layer"),
        (config("nemotron_h", time_step_limit=[0, math.nan]), "time_step_limit is"),
        (config("bamba", attn_layer_indices=[4]), "from 0 to 3"),
        (config("kimi_linear", num_hidden_layers=5), "layer 5 must be in exactly one"),
        (config("gemma4_text", num_kv_shared_layers=3), "a cache of each kind"),
        (config("gemma4_text", per_layer_config={"9": {}}), "names layer '9'"),
        (config("gemma3_text", use_bidirectional_attention=True), "only causal"),
        (config("glm_moe_dsa", index_topk_freq=2), "lacks indexer_types"),
        (config("glm_moe_dsa", indexer_types=["shared", "full"] * 2), "nothing to reuse"),
        (config("deepseek_v4", compress_ratios=[0, 1, 2, 1]), "compress_ratios has 1"),
        (config("deepseek_v4", compress_ratios=[0, 4]), "has 2 layers"),
        (config("deepseek_v4", "qk_rope_head_dim"), "lacks partial_rotary_factor or qk_rope"),
        (config("qwen4_text", indexer_budget=25), "a multiple of indexer_compress_ratio"),
        (config("qwen4_text", indexer_kv_heads=2), "indexer_kv_heads is 2"),
        (config("qwen4_exp_text", ple_layer_ids=[0]), "count from 1"),
        (config("bailing_hybrid", architectures=["BailingHybridForCausalLM"]), "no other Ling"),
    ],
)
def test_a_bad_configuration_is_refused(source, cause):
    refused(source, cause)


@pytest.mark.parametrize("name", CONFIGS)
def test_no_value_of_any_field_raises_another_error(name):
    odd = None, 0, -1, 2**31 - 1, 10**400, 1e-320, math.nan, "x", True, [], [[1]] * 4, {"a": {}}
    for key in CONFIGS[name]:
        for value in odd:
            with contextlib.suppress(hal.HalError):
                found = report(config(name, **{key: value}))
                assert json.loads(json.dumps(found, allow_nan=False)) == found


def test_a_name_on_the_hub_fetches_only_its_configuration(tmp_path, monkeypatch):
    (tmp_path / "fetched").write_text(TEXT)
    files = {("owner/model", "config.json"): tmp_path / "fetched"}
    hub = SimpleNamespace(hf_hub_download=lambda *asked: files[asked])
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert report("owner/model") == report(config("nemotron_h"))
    refused("owner/other", "no file or folder here, and the Hub gave no config.json")
    refused("owner/model.json", "No such file")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    refused("owner/model", "needs huggingface_hub")
