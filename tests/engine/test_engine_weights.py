"""A checkpoint runs with all of its tensors as they were meant, or not at all."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import CONFIGS, assert_matches, random_prompts, saved, transformers

import hal
from hal.engines import Engine

PROMPTS = random_prompts(9)
UP = "model.layers.1.mlp.up_proj.weight"


def run(folder):
    return Engine(folder, driver=hal.select("cpu")).generate(PROMPTS, max_new_tokens=3)


def store(folder, tensors, form):
    """Write the tensors as one file or as two shards, in either of transformers' formats."""
    stem, suffix = ("pytorch_model", "bin") if "bin" in form else ("model", "safetensors")
    write = torch.save if suffix == "bin" else save_file
    if "sharded" not in form:
        write(tensors, folder / f"{stem}.{suffix}")
        return
    files = {key: f"{stem}-{int('layers.1' in key)}.{suffix}" for key in tensors}
    for file in set(files.values()):
        write({key: tensors[key] for key in tensors if files[key] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps(index))


@pytest.fixture
def changed(tmp_path_factory, tmp_path):
    """Copies a family's checkpoint, with some tensors added, replaced or (by None) removed."""

    def change(name, changes, form="safetensors"):
        folder = shutil.copytree(saved(tmp_path_factory, name), tmp_path / "model")
        file = folder / "model.safetensors"
        tensors = {key: each.clone() for key, each in load_file(file).items()} | changes
        file.unlink()
        store(folder, {key: each for key, each in tensors.items() if each is not None}, form)
        return folder

    return change


FORMS = ["safetensors", "sharded safetensors", "bin", "sharded bin"]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_plain_weights_runs(changed, form):
    folder = changed("llama", {}, form)
    assert_matches(folder, PROMPTS, run(folder))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_quantised_tensors_are_refused_even_if_their_scales_are_elsewhere(changed, form, stored):
    with pytest.raises(hal.HalError, match=rf"quantised tensors: {UP} \({stored}\)"):
        run(changed("llama", {UP: torch.ones(32, 32).to(stored)}, form))


def test_packed_weights_are_refused_with_their_scales(changed):
    packed = {UP: torch.ones(32, 16, dtype=torch.uint8), f"{UP}_scale_2": torch.ones(())}
    with pytest.raises(hal.HalError, match=rf"quantised tensors: {UP} .* scales {UP}_scale_2"):
        run(changed("llama", packed))


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(
    ("name", "key", "named"),
    [
        ("llama", f"{UP}_scale", "up_proj.weight_scale"),
        ("llama", "model.layers.1.self_attn.q_proj.bias", "q_proj.bias"),
        ("llama", "model.layers.0.self_attn.k_proj.k_scale", "k_scale"),
        ("llama", "model.layers.2.input_layernorm.weight", "layers.2"),
        ("deepseek_v3", "model.layers.1.mlp.experts.0.up_proj.weight_scale_inv", "scale_inv"),
        ("deepseek_v3", "model.layers.3.input_layernorm.weight", "layers.3"),
        ("qwen3_5", "model.language_model.layers.0.mlp.up_proj.bias", "up_proj.bias"),
    ],
)
def test_tensors_that_the_model_does_not_take_are_named(changed, form, name, key, named):
    with pytest.raises(hal.HalError, match=f"does not take: .*{named}"):
        run(changed(name, {key: torch.ones(32)}, form))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("qwen3_next", "mtp.fc.weight"),
        ("qwen3_5", "model.visual.extra.weight"),
        ("gemma3_text", "vision_tower.vision_model.post_layernorm.weight"),
        ("gemma3_text", "model.layers.0.self_attn.rotary_emb.inv_freq"),
    ],
)
def test_towers_prediction_layers_and_computed_tables_are_left_out(
    tmp_path_factory, changed, name, key
):
    completions = run(changed(name, {key: torch.ones(4).to(torch.float8_e4m3fn)}))
    assert_matches(saved(tmp_path_factory, name), PROMPTS, completions)


def test_a_stored_causal_mask_is_no_quantised_weight(changed, monkeypatch):
    monkeypatch.setitem(CONFIGS, "gpt_neox", CONFIGS["llama"] | {"head_dim": 8})
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    folder = changed("gpt_neox", {"gpt_neox.layers.0.attention.bias": mask})
    assert_matches(folder, PROMPTS, run(folder))


def test_a_missing_routing_bias_is_refused(changed):
    with pytest.raises(hal.HalError, match=r"lacks 1 .*e_score_correction_bias"):
        run(changed("deepseek_v3", {"model.layers.1.mlp.gate.e_score_correction_bias": None}))


def test_a_missing_shard_is_named(changed):
    folder = changed("llama", {}, "sharded safetensors")
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(hal.HalError, match=r"absent: model-1\.safetensors"):
        run(folder)


def test_an_adapter_is_not_dropped(changed):
    folder = changed("llama", {})
    save_file({"lora_A.weight": torch.ones(2, 32)}, folder / "adapter_model.safetensors")
    with pytest.raises(hal.HalError, match="holds an adapter"):
        run(folder)


def test_an_old_transformers_is_refused(tmp_path_factory, monkeypatch):
    folder = saved(tmp_path_factory, "mamba2")
    monkeypatch.setattr(f"{transformers.__name__}.__version__", "5.24.1")
    with pytest.raises(hal.HalError, match=r"5\.24\.1 computes .*'transformers>=5\.25'"):
        run(folder)
