"""The models that choose or compress their keys, at contexts many times what they attend to."""

import json
import random

import pytest
import torch
from test_custom_generate import WITH_LOGITS, on_hal, padded
from test_custom_generate import assert_matches as assert_logits_match
from test_custom_generate_images import IMAGE, images, with_types
from test_engine_command import generate, lines
from tiny_models import (
    CONFIGS,
    assert_matches,
    choosing_all,
    load,
    oracle,
    random_prompts,
    saved,
    script_drafts,
    transformers,
    write_config,
)

import hal
from hal.engines import Completion, Engine

FAMILIES = ["deepseek_v32", "glm_moe_dsa", "deepseek_v4", "qwen4_exp_text"]
# A token attends to 8 tokens, or to 3 entries of 4 tokens each.
PROMPTS = random_prompts(101, 2, 47)


@pytest.fixture
def folder(tmp_path_factory, name):
    return saved(tmp_path_factory, name)


def on_cpu(model, **options):
    return Engine(model, driver=hal.select("cpu"), **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_command_matches_one_forward_which_dense_attention_would_not(folder, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text("\n".join(json.dumps({"tokens": prompt}) for prompt in PROMPTS))
    options = ["--max-new-tokens", 16, "--max-batch-tokens", 27, "--drafts", 3, "--json"]
    output = lines(generate(folder, "--prompts-file", file, *options))
    completions = [Completion(**line, finish="length") for line in output]
    assert_matches(folder, PROMPTS, completions)

    tokens = completions[0].tokens
    dense = oracle(choosing_all(folder), PROMPTS[0], tokens)[range(len(tokens)), tokens]
    assert (dense - torch.tensor(completions[0].logprobs)).abs().max() > 1e-2


@pytest.mark.parametrize("name", FAMILIES)
def test_a_withdrawn_draft_leaves_no_trace_in_a_group_that_it_ended(folder, monkeypatch):
    """Two of five drafts are kept, so steps begin at every place in a group."""
    prompts = PROMPTS[1:]
    plain = on_cpu(folder).generate(prompts, max_new_tokens=20)
    script_drafts(monkeypatch, prompts, plain, right=2)
    engine = on_cpu(folder, drafts=5)
    assert_matches(folder, prompts, engine.generate(prompts, max_new_tokens=20))
    assert 0 < engine.stats.accepted < engine.stats.drafted


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cached_prefix_brings_its_index_keys_and_unfinished_groups(folder):
    engine = on_cpu(folder)
    [first] = engine.generate(PROMPTS[2:], max_new_tokens=4)
    longer = [PROMPTS[2] + first.tokens + PROMPTS[0][:9]]
    assert_matches(folder, longer, engine.generate(longer, max_new_tokens=4))
    assert engine.stats.cached >= 32


@pytest.mark.parametrize("name", FAMILIES)
def test_custom_generate_with_chunks_and_drafts(folder):
    options = {"prefill_chunk_size": 27, "prompt_lookup_num_tokens": 3, "max_new_tokens": 12}
    output = on_hal(load(folder), **padded(PROMPTS[:1]), **WITH_LOGITS, **options)
    assert_logits_match(folder, PROMPTS[:1], output)


def test_deepseek_v4_at_its_published_ratios_and_window(tmp_path_factory, monkeypatch):
    sizes = {"compress_rate_hca": 128, "sliding_window": 128, "max_position_embeddings": 512}
    monkeypatch.setitem(CONFIGS, "deepseek_v4-long", CONFIGS["deepseek_v4"] | sizes)
    folder, prompts = saved(tmp_path_factory, "deepseek_v4-long"), random_prompts(379, 123)
    engine = on_cpu(folder, max_batch_tokens=100, drafts=3)
    assert_matches(folder, prompts, engine.generate(prompts, max_new_tokens=10))


def test_ngrams_of_large_ids_survive_bfloat16(tmp_path):
    config = write_config(tmp_path, "qwen4_exp_text", vocab_size=2**17)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(config), dtype=torch.bfloat16
    ).eval()
    prompt = [*random.Random(0).sample(range(2**17), 9), 0, 255, 5, 2**16 - 1, 2**17 - 1]
    hashes = []
    table = model.model.layers[0].ple.ple_embedding.ngram_embedding
    table.register_forward_hook(lambda module, given, output: hashes.append(given[0]))
    model(torch.tensor([prompt]), use_cache=False)
    expected = hashes.pop()[0]
    on_cpu(model, max_batch_tokens=3).generate([prompt], max_new_tokens=1)
    assert torch.cat(hashes)[:, -1].tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["deepseek_v4", "qwen4_text"])
def test_positions_that_would_misplace_the_groups_are_refused(folder):
    positions = torch.arange(1, 48)[None]
    with pytest.raises(hal.HalError, match="these position_ids with a model that pools its keys"):
        on_hal(load(folder), **padded(PROMPTS[2:]), position_ids=positions)


def test_an_image_in_qwen4_is_refused(tmp_path_factory, monkeypatch):
    monkeypatch.setitem(CONFIGS, "qwen4-images", CONFIGS["qwen4"] | {"image_token_id": IMAGE})
    model = load(saved(tmp_path_factory, "qwen4-images"))
    inputs = with_types("qwen3_5", padded([[1, *[IMAGE] * 4, 2]])) | images("qwen3_5", 1)
    with pytest.raises(hal.HalError, match="from images with a model that pools its keys"):
        on_hal(model, **inputs)
