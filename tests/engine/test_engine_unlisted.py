"""Families that the table lacks: run if a probe finds plain attention, and otherwise refused."""

import sys

import pytest
import torch
from tiny_models import CONFIGS, assert_matches, random_prompts, saved, transformers

import hal
from hal.engines import Engine
from hal.engines.transformers.model import PackedModel
from hal.models.families import FAMILIES

PROMPTS = random_prompts(14, 1, 45)
DENSE = CONFIGS["llama"]
SMALL = {"vocab_size": 16, "bos_token_id": None, "eos_token_id": None}
UNLISTED = {
    "gpt2": dict(SMALL, n_embd=32, n_head=2, n_layer=2, scale_attn_by_inverse_layer_idx=True),
    "gemma": DENSE,
    "phimoe": dict(CONFIGS["mixtral"]),  # whose window is only in its mask
    "starcoder2": dict(DENSE, sliding_window=20),
    "vaultgemma": CONFIGS["gemma2"],
    "glm4_moe_lite": dict(CONFIGS["deepseek_v3-plain"], q_lora_rank=16),
}


def build(name, **fields):
    config = transformers.AutoConfig.for_model(name, **fields)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("name", UNLISTED)
def test_plain_attention_runs(tmp_path_factory, monkeypatch, name):
    assert name not in FAMILIES
    monkeypatch.setitem(CONFIGS, name, UNLISTED[name])
    folder = saved(tmp_path_factory, name)
    engine = Engine(folder, driver=hal.select("cpu"), max_batch_tokens=23, drafts=3)
    assert_matches(folder, PROMPTS, engine.generate(PROMPTS, max_new_tokens=8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "qwen2_moe", "mimo_v2_flash"])
def test_the_probe_finds_what_the_table_says(monkeypatch, name, dtype):
    def spelt_out(spec):
        return vars(spec) | {"scale": pytest.approx(spec.softmax_scale), "value_dim": spec.out_dim}

    model = build(name, **CONFIGS[name]).to(dtype)
    listed = PackedModel(model).layers
    monkeypatch.delitem(FAMILIES, name)
    probed = PackedModel(model).layers
    assert list(map(spelt_out, probed.values())) == list(map(spelt_out, listed.values()))


def test_chunks_are_found_and_positions_from_the_cache_are_refused(monkeypatch):
    monkeypatch.delitem(FAMILIES, "llama4_text")
    model = build("llama4_text", **CONFIGS["llama4_text"])
    with pytest.raises(hal.HalError, match="layer 0 takes its positions from transformers' cache"):
        PackedModel(model)
    model, source = build("gemma", **DENSE), sys.modules["transformers.models.gemma.modeling_gemma"]
    model.config.attention_chunk_size = 3000
    chunked = transformers.masking_utils.create_chunked_causal_mask
    monkeypatch.setattr(source, "create_causal_mask", chunked)
    assert {spec.chunk for spec in PackedModel(model).layers.values()} == {3000}


def test_a_window_far_beyond_the_probes_tokens_is_found():
    model = build("phimoe", **UNLISTED["phimoe"] | {"sliding_window": 200_000})
    assert {spec.window for spec in PackedModel(model).layers.values()} == {200_000}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("bloom", dict(SMALL, hidden_size=32, n_head=2), "attention interface|packed tokens"),
        ("mamba", dict(SMALL, hidden_size=32, num_hidden_layers=1), "linear_attention|recurrent"),
        ("lfm2_moe", dict(DENSE, layer_types=["conv", "full_attention"]), "layer_types has 'conv'"),
        ("doge", DENSE, "mask of layer 0"),
    ],
)
def test_other_mixers_are_refused_by_name(name, fields, message):
    with pytest.raises(hal.HalError, match=f"this {name} model is not supported: .*({message})"):
        PackedModel(build(name, **fields))


def shift_tokens(model, monkeypatch):
    mlp = model.model.layers[1].mlp
    mlp.register_forward_hook(lambda module, inputs, output: output + output.roll(1, dims=1))


def ignore_positions(model, monkeypatch):
    rotary = model.model.rotary_emb
    forward = rotary.forward
    rotary.forward = lambda x, position_ids: forward(x, torch.arange(x.shape[1])[None])


def cap_only_in_eager(model, monkeypatch):
    source = sys.modules[type(model).__module__]
    eager = source.eager_attention_forward
    monkeypatch.setattr(
        source,
        "eager_attention_forward",
        lambda module, q, *others, **keywords: eager(
            module, 50 * (q / 50).tanh(), *others, **keywords
        ),
    )


def pass_a_bias(model, monkeypatch):
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"position_bias": torch.ones(1)}),
        with_kwargs=True,
    )


def skip_distant_keys(model, monkeypatch):
    source = sys.modules[type(model).__module__]
    create = source.create_causal_mask

    def strided(batch, head, query, key):
        return (query - key < 5000) | (key % 2 == 0)

    monkeypatch.setattr(
        source, "create_causal_mask", lambda **given: create(**given, and_mask_function=strided)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (shift_tokens, "mixes tokens outside attention"),
        (ignore_positions, "takes their positions from elsewhere"),
        (cap_only_in_eager, "layer 0 is not the softmax"),
        (pass_a_bias, "layer 1 takes position_bias"),
        (skip_distant_keys, "mask of layer 0 is neither"),
    ],
)
def test_what_would_run_and_be_wrong_is_refused(monkeypatch, change, message, dtype):
    model = build("gemma", **DENSE, initializer_range=0.2).to(dtype)
    PackedModel(model)
    change(model, monkeypatch)
    with pytest.raises(hal.HalError, match=message):
        PackedModel(model)
    assert model.config._attn_implementation == "sdpa"
