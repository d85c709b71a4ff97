"""generation_config.json's settings, against transformers' own `generate`."""

import json
import shutil

import pytest
import torch
from tiny_models import VOCABULARY, assert_matches, random_prompts, saved, transformers

import hal
from hal.engines import Engine, GenerationError

PROMPTS = random_prompts(14, 1, 30, 5)
NEW = 12
BUSY = {"max_batch_tokens": 23, "drafts": 3, "micro_batches": 2, "cache_tokens": 64}
ENDS = list(range(8))


@pytest.fixture
def configured(tmp_path_factory, tmp_path):
    def configure(settings):
        folder = shutil.copytree(saved(tmp_path_factory, "llama"), tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return folder

    return configure


def ours(folder, prompts=PROMPTS, **options):
    engine = Engine(folder, driver=hal.select("cpu"), **BUSY)
    return engine.generate(prompts, **{"max_new_tokens": NEW} | options)


def tokens(completions):
    return [each.tokens for each in completions]


def theirs(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return [
        model.generate(torch.tensor([each]), max_new_tokens=NEW, do_sample=False)[0].tolist()[
            len(each) :
        ]
        for each in PROMPTS
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5},
        {"encoder_repetition_penalty": 2.0},
        {"no_repeat_ngram_size": 2},
        {"encoder_no_repeat_ngram_size": 2},
        {"sequence_bias": [[[3], 2.0], [[3, 3], -9.0]]},
        {"bad_words_ids": [[a, b] for a in range(16) for b in range(8)] + [[9]]},
        {"suppress_tokens": ENDS},
        {"begin_suppress_tokens": list(range(14))},
        {"begin_suppress_tokens": list(range(14)), "forced_bos_token_id": 3},
        {"forced_eos_token_id": 2},
        {"min_length": 18, "eos_token_id": ENDS},
        {"min_length": 40, "min_new_tokens": 6, "eos_token_id": ENDS},
        {"exponential_decay_length_penalty": [2, 3.0], "eos_token_id": 1},
        {"repetition_penalty": 1.7, "sequence_bias": [[[5], 3.0]], "do_sample": True, "top_k": 2},
    ],
    ids="+".join,
)
def test_greedy_tokens_are_those_of_transformers(configured, settings):
    folder = configured(settings)
    completions = ours(folder)
    assert tokens(completions) == theirs(folder)
    assert_matches(folder, PROMPTS, completions, greedy=False)  # The model's, before penalties.
    plain = ours(folder, ignore_generation_config=True)
    assert_matches(folder, PROMPTS, plain)
    assert tokens(plain) != tokens(completions)


def test_without_the_file_the_settings_come_from_config_json(configured):
    folder = configured({})
    plain = tokens(ours(folder))
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"repetition_penalty": 1.5}))
    assert tokens(ours(folder)) == theirs(folder) != plain


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 3},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"top_h": 0.5},
        {"typical_p": 0.4},
        {"epsilon_cutoff": 0.06},
        {"eta_cutoff": 0.3},
        {"top_k": 6, "top_p": 0.8, "repetition_penalty": 1.5, "suppress_tokens": [0, 1]},
    ],
    ids="+".join,
)
def test_samples_follow_the_distribution_of_transformers(configured, settings):
    folder, prompt, count = configured(settings | {"do_sample": True}), [3, 7], 1000
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    options = {"max_new_tokens": 1, "temperature": 1.4}
    output = model.generate(
        torch.tensor([prompt]), output_scores=True, return_dict_in_generate=True, **options
    )
    expected = output.scores[0][0].softmax(dim=0)
    drawn = tokens(Engine(folder, driver=hal.select("cpu")).generate([prompt] * count, **options))
    frequencies = torch.tensor(drawn)[:, 0].bincount(minlength=VOCABULARY) / count
    assert not expected.all()
    assert (frequencies > 0).tolist() == (expected > 0).tolist()
    # Four standard deviations of a frequency in 1,000 draws are at most 0.064.
    torch.testing.assert_close(frequencies, expected, rtol=0, atol=0.064)


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_bans_hold_at_any_temperature(configured, temperature):
    folder = configured({"suppress_tokens": ENDS, "top_k": 1, "do_sample": True})
    assert tokens(ours(folder, temperature=temperature)) == theirs(folder)


def test_samples_with_settings_do_not_depend_on_batching_or_drafts(configured):
    folder = configured({"repetition_penalty": 1.2, "top_p": 0.7, "do_sample": True})
    alone = Engine(folder, driver=hal.select("cpu"), max_sequences=1)
    expected = alone.generate(PROMPTS, max_new_tokens=NEW, temperature=0.8)
    assert tokens(ours(folder, temperature=0.8)) == tokens(expected)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_prompt_fails_when_every_token_is_banned(configured, temperature):
    folder = configured({"no_repeat_ngram_size": 1, "top_h": 0.9, "do_sample": True})
    with pytest.raises(GenerationError, match=r"prompt 1: .*bans every token") as raised:
        ours(folder, [list(range(14)), [1]], temperature=temperature)
    failed, good = raised.value.completions
    assert (sorted(failed.tokens), failed.finish, good.finish) == ([14, 15], "error", "length")


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"guidance_scale": 1.5},
        {"penalty_alpha": 0.6},
        {"dola_layers": "high"},
        {"force_words_ids": [[1]]},
        {"token_healing": True},
        {"watermarking_config": {"bias": 2.0}},
        {"stop_strings": ["a"]},
        {"repetition_penalty": -1},
        {"repetition_penalty": "high"},
        {"bad_words_ids": [[VOCABULARY]]},
        {"forced_eos_token_id": VOCABULARY},
        {"top_p": -0.5},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_applied_is_named_before_the_weights_load(configured, settings):
    folder, [name] = configured(settings), settings
    assert_matches(folder, PROMPTS[:1], ours(folder, PROMPTS[:1], ignore_generation_config=True))
    (folder / "model.safetensors").unlink()
    with pytest.raises(hal.HalError, match=f"sets {name} to"):
        ours(folder, temperature=1)


def test_the_defaults_that_old_checkpoints_spell_out_change_nothing(configured):
    folder = configured(transformers.GenerationConfig._get_default_generation_params())
    assert_matches(folder, PROMPTS, ours(folder))


@pytest.mark.parametrize("cut_off", [{"top_k": 3}, {"top_p": 0.6}], ids=str)
def test_a_calls_cut_offs_replace_those_of_the_file(configured, cut_off):
    folder = configured(cut_off | {"do_sample": True})
    expected = tokens(ours(folder, temperature=1.5))
    (folder / "generation_config.json").write_text(
        json.dumps(dict.fromkeys(cut_off, 1) | {"do_sample": True})
    )
    assert tokens(ours(folder, temperature=1.5, **cut_off)) == expected
    assert tokens(ours(folder, temperature=1.5)) != expected
