"""`Engine` from Python: seeds, stopping, memory, and what it refuses."""

import shutil

import numpy as np
import pytest
import torch
from tiny_models import (
    CONTEXT,
    assert_matches,
    load,
    random_prompts,
    saved,
    script_drafts,
    transformers,
    write_config,
)

import hal
from hal.engines import Engine
from hal.models.config import layer_types, specs
from hal.models.families import FAMILIES, Family

PROMPTS = random_prompts(14, 3, 30)


def on_cpu(folder, **options):
    return Engine(folder, **{"driver": hal.select("cpu")} | options)


def tokens(engine, prompts=PROMPTS, **options):
    return [each.tokens for each in engine.generate(prompts, **{"max_new_tokens": 12} | options)]


@pytest.fixture
def llama(tmp_path_factory):
    return saved(tmp_path_factory, "llama")


@pytest.fixture
def hybrid(tmp_path_factory):
    return saved(tmp_path_factory, "bamba")


def test_seeded_samples_do_not_depend_on_batching_or_drafts(hybrid, driver):
    if driver.emulated:
        pytest.skip("sampling uses no kernel of the driver")
    plain = Engine(hybrid, driver=driver, dtype="float32", max_sequences=1)
    options = {"max_batch_tokens": 23, "drafts": 3, "micro_batches": 2, "cache_tokens": 64}
    busy = Engine(hybrid, driver=driver, dtype="float32", **options)
    sampling = {"max_new_tokens": 24, "temperature": 0.7}
    completions = busy.generate(PROMPTS, seed=5, **sampling)
    assert 0 < busy.stats.accepted < busy.stats.drafted
    assert busy.stats.preempted > 0
    assert_matches(hybrid, PROMPTS, completions, greedy=False)
    assert [each.tokens for each in completions] == tokens(plain, seed=5, **sampling)
    assert [each.tokens for each in completions] != tokens(busy, seed=6, **sampling)


def test_numbers_may_come_from_numpy_or_torch(llama):
    expected = tokens(on_cpu(llama), max_new_tokens=[3, 1, 2], temperature=0.5, top_k=4, seed=1)
    engine = on_cpu(llama, max_batch_tokens=np.int64(32), cache_tokens=np.int32(64))
    sampling = {"temperature": np.float32(0.5), "top_k": np.int64(4), "seed": np.int64(1)}
    for lengths in np.array([3, 1, 2]), torch.tensor([3, 1, 2]), list(np.array([3, 1, 2])):
        assert tokens(engine, max_new_tokens=lengths, **sampling) == expected


def test_equal_prompts_get_their_own_samples(llama):
    first, second = tokens(on_cpu(llama), [[1, 2], [1, 2]], temperature=2.0)
    assert first != second


@pytest.mark.parametrize("name", ["falcon_h1", "minimax"])
@pytest.mark.parametrize("right", range(4))
def test_each_number_of_accepted_drafts(tmp_path_factory, monkeypatch, name, right):
    folder, prompt = saved(tmp_path_factory, name), PROMPTS[0]
    engine = on_cpu(folder, drafts=3)
    script_drafts(monkeypatch, [prompt], engine.generate([prompt], max_new_tokens=13), right)
    completions = engine.generate([prompt], max_new_tokens=13)
    assert_matches(folder, [prompt], completions)
    assert engine.stats.accepted == 12 // (right + 1) * right


@pytest.mark.parametrize("drafts", [0, 3])
def test_an_end_token_stops_a_sequence_unless_ignored(llama, tmp_path, drafts):
    [free] = tokens(on_cpu(llama), PROMPTS[:1])
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [99, {free[5]}]}}')
    engine = on_cpu(folder, drafts=drafts)
    [stopped] = engine.generate(PROMPTS[:1], max_new_tokens=12)
    assert (stopped.tokens, stopped.finish) == (free[: free.index(free[5]) + 1], "eos")
    assert tokens(engine, PROMPTS[:1], ignore_eos=True) == [free]


def test_the_context_ends_a_sequence(llama):
    prompts = random_prompts(CONTEXT - 1, CONTEXT - 3, 2)
    completions = on_cpu(llama, drafts=3).generate(prompts, max_new_tokens=5)
    assert [(len(each.tokens), each.finish) for each in completions] == [
        (1, "context"),
        (3, "context"),
        (5, "length"),
    ]
    assert_matches(llama, prompts, completions)


def test_an_engine_serves_smaller_and_larger_calls_and_survives_an_interruption(hybrid):
    def interrupt(stats):
        raise KeyboardInterrupt

    engine = on_cpu(hybrid, drafts=3, micro_batches=4)
    assert engine.generate([]) == []
    for prompts, new in [([[5]], 1), (PROMPTS, 6), (PROMPTS[1:], 4)]:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(prompts, max_new_tokens=new, progress=interrupt)
        assert_matches(hybrid, prompts, engine.generate(prompts, max_new_tokens=new))


@pytest.mark.parametrize("name", ["llama", "gemma2", "nemotron_h", "qwen3_5_text"])
def test_a_second_turn_reuses_the_first(tmp_path_factory, name):
    folder = saved(tmp_path_factory, name)
    engine = on_cpu(folder)
    [first] = engine.generate(PROMPTS[2:], max_new_tokens=21)
    assert engine.stats.cached == 0
    second = [PROMPTS[2] + first.tokens + PROMPTS[0]]
    assert_matches(folder, second, engine.generate(second, max_new_tokens=4))
    assert engine.stats.cached >= 48  # of the 50 tokens that have run
    assert engine.stats.computed == len(second[0]) - engine.stats.cached + 3


def test_a_loaded_model_runs_as_it_is_and_stays_usable(hybrid, tmp_path):
    model, ids = load(hybrid), torch.tensor(PROMPTS[:1])
    before = model(ids).logits
    engine = Engine(model)
    assert_matches(hybrid, PROMPTS, engine.generate(PROMPTS, max_new_tokens=4))
    assert torch.equal(model(ids).logits, before)
    with pytest.raises(ValueError, match="is not supported"):
        load(hybrid, attn_implementation="hal")
    assert not [name for name in transformers.AttentionInterface() if "hal" in name]

    with torch.no_grad():  # Prefixes that the old weights computed must not be used.
        model.get_input_embeddings().weight.neg_()
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, PROMPTS, engine.generate(PROMPTS, max_new_tokens=4))
    for options in {"dtype": "float16"}, {"random_weights": 0}:
        with pytest.raises(hal.HalError, match="a loaded model keeps its weights"):
            Engine(model, **options)
    with pytest.raises(hal.HalError, match="model is a Linear"):
        Engine(torch.nn.Linear(1, 1))


def test_scarce_memory_makes_requests_wait(hybrid, monkeypatch):
    driver = hal.select("cpu")
    prompts = random_prompts(*[14] * 8)
    monkeypatch.setattr(type(driver), "free_memory", lambda self: 90_000)
    engine = Engine(hybrid, driver=driver)
    finished = set()
    completions = engine.generate(
        prompts, max_new_tokens=6, progress=lambda stats: finished.add(stats.finished)
    )
    assert_matches(hybrid, prompts, completions)
    assert finished > {0, 8}, "with room for all, they would finish together"

    monkeypatch.setattr(type(driver), "free_memory", lambda self: 1000)
    with pytest.raises(hal.HalError, match="a sequence of 19 tokens needs"):
        Engine(hybrid, driver=driver).generate(prompts, max_new_tokens=6)


def test_a_window_frees_the_pages_behind_it(tmp_path_factory):
    folder, prompts = saved(tmp_path_factory, "mistral"), random_prompts(110)
    engine = on_cpu(folder, max_batch_tokens=12, cache_tokens=48)
    assert_matches(folder, prompts, engine.generate(prompts, max_new_tokens=8))


def test_random_weights_need_only_a_config_and_follow_their_seed(tmp_path):
    folder = write_config(tmp_path, "nemotron_h", quantization_config={"quant_method": "fp8"})
    first, again, other = (
        on_cpu(folder, random_weights=seed).generate([[1, 2]], max_new_tokens=3)
        for seed in (0, 0, -1)
    )
    assert first == again != other
    assert first[0].text is None


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
LONGROPE = dict(DYNAMIC, rope_type="longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": DYNAMIC, "max_position_embeddings": 32},
        {"rope_parameters": dict(LONGROPE, original_max_position_embeddings=32)},
    ],
)
def test_rotary_frequencies_that_follow_the_length_end_the_context(llama, tmp_path, changes):
    folder = write_config(shutil.copytree(llama, tmp_path / "model"), "llama", **changes)
    completions = on_cpu(folder).generate(PROMPTS, max_new_tokens=5)
    assert [each.finish for each in completions] == ["length", "length", "context"]
    assert_matches(folder, PROMPTS, completions)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "minimax_m1"}, "'minimax_m1' is not supported"),
        ("llama", {"model_type": "distilbert"}, "no causal language model"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave is true"),
        ("glm_moe_dsa", {"rope_interleave": False}, "rope_interleave is false"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"] * 2}, "nothing to reuse"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("qwen3", {"use_sliding_window": False}, "sliding_window"),
        ("mamba2", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("nemotron_h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act is 'relu'"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, r"config \(mxfp4\)"),
        ("llama", {"hidden_size": "wide"}, "cannot load the configuration"),
        ("llama", {}, "cannot load the weights"),
    ],
)
def test_a_model_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(hal.HalError, match=message):
        on_cpu(write_config(tmp_path, name, **changes)).generate([[1]])


def test_missing_weights_are_refused_and_not_made_up(llama, tmp_path):
    folder = write_config(shutil.copytree(llama, tmp_path / "model"), "llama", num_hidden_layers=3)
    with pytest.raises(hal.HalError, match=r"lacks 9 of the model's weights, such as .*layers\.2"):
        tokens(on_cpu(folder))


@pytest.mark.parametrize(
    ("name", "family", "message"),
    [
        ("mistral", Family(listed=()), r"transformers asks for \(0.25, 20, None"),
        (
            "llama",
            Family(layer_types.all_state, (), state=specs.minimax_lightning),
            "found 0 of the 2 recurrent",
        ),
    ],
)
def test_a_transformers_that_differs_from_the_table_is_noticed(
    tmp_path_factory, monkeypatch, name, family, message
):
    monkeypatch.setitem(FAMILIES, name, family)
    with pytest.raises(hal.HalError, match=message):
        tokens(on_cpu(saved(tmp_path_factory, name)))


def test_the_files_state_dtype_is_used(tmp_path):
    folder = write_config(tmp_path, "nemotron_h", mamba_ssm_cache_dtype="float16")
    engine = on_cpu(folder, random_weights=0)
    tokens(engine)
    assert "state_dtype=torch.float16" in engine.explain()


@pytest.mark.parametrize(
    ("opening", "call", "message"),
    [
        ({"max_batch_tokens": 0}, {}, "max_batch_tokens is 0"),
        ({"driver": "cpu"}, {}, "what hal.select returns"),
        ({"tokenizer": "owner/name"}, {}, "tokenizer is a str"),
        ({"drafts": -1}, {}, "drafts is -1"),
        ({"dtype": "int8"}, {}, "dtype is 'int8'"),
        ({"random_weights": False}, {}, "a seed, is False"),
        ({"cache_tokens": 16}, {}, "cache_tokens is 16, and the longest sequence has 41"),
        ({"memory": "16KiB"}, {}, "a sequence of 41 tokens needs"),
        ({"memory": "1MiB", "cache_tokens": 64}, {}, "not both"),
        ({}, {"max_new_tokens": [1, 2]}, "2 entries, for 3 prompts"),
        ({}, {"max_new_tokens": [1, 0, 2]}, "prompt 2: max_new_tokens is 0"),
        ({}, {"top_p": 0.5}, "give a temperature"),
        ({}, {"top_p": 1.5, "temperature": 1}, "top_p is 1.5"),
        ({}, {"stop": [""]}, "stop is"),
        ({}, {"stop": "a"}, "stop is .* no tokenizer"),
        ({}, {"on_text": print}, "needs a tokenizer"),
        ({}, {"max_new_tokens": 2.5}, "max_new_tokens is 2.5"),
        ({}, {"temperature": float("nan")}, "temperature is nan"),
        ({}, {"prompts": "text"}, "put it in a list"),
        ({}, {"prompts": [1, 2]}, "prompt 1: a prompt is text or a list"),
        ({}, {"prompts": [[1], "text"]}, "prompt 2: .* has no tokenizer"),
        ({}, {"chat": True}, "prompt 1: the chat template applies to text"),
    ],
)
def test_a_bad_argument_is_refused(llama, opening, call, message):
    with pytest.raises(hal.HalError, match=message):
        tokens(on_cpu(llama, **opening), **call)
