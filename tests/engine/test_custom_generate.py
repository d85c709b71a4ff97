"""`model.generate(..., custom_generate=hal.engines.generate)` against plain `generate`."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from test_engine_graphs import replays  # noqa: F401 (a fixture)
from test_engine_text import sentencepiece
from tiny_models import CONFIGS, load, oracle, random_prompts, saved, transformers

import hal
from hal.engines.transformers import lockstep
from hal.engines.transformers.norms import norm_changes

PROMPTS = random_prompts(14, 1, 30, 23)
HYBRIDS = ["nemotron_h", "qwen3_5_text", "lfm2", "olmo_hybrid", "falcon_h1"]
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def padded(prompts, device="cpu"):
    width = max(map(len, prompts))
    rows = {
        "input_ids": [[0] * (width - len(each)) + each for each in prompts],
        "attention_mask": [[0] * (width - len(each)) + [1] * len(each) for each in prompts],
    }
    return {name: torch.tensor(values, device=device) for name, values in rows.items()}


def on_hal(model, **arguments):
    return model.generate(**{"max_new_tokens": 8} | arguments, custom_generate=hal.engines.generate)


def assert_matches(folder, prompts, output):
    """Every log-probability of every step, against one uncached forward of the row alone."""
    logprobs = torch.stack(output.logits, dim=1).log_softmax(-1).cpu()
    for row, prompt in enumerate(prompts):
        generated = output.sequences[row, -len(output.logits) :].tolist()
        expected = oracle(folder, prompt, generated)
        torch.testing.assert_close(logprobs[row], expected, rtol=0, atol=1e-4)


@pytest.fixture
def folder(tmp_path_factory, request):
    return saved(tmp_path_factory, getattr(request, "param", "bamba"))


@pytest.fixture
def model(folder):
    return load(folder)


@pytest.mark.parametrize("folder", CONFIGS, indirect=True)
def test_every_family_matches_one_forward(folder, model):
    output = on_hal(
        model, **padded(PROMPTS), **WITH_LOGITS, max_new_tokens=4, prefill_chunk_size=19
    )
    assert_matches(folder, PROMPTS, output)


@pytest.mark.parametrize("folder", HYBRIDS, indirect=True)
def test_greedy_tokens_with_a_penalty_and_stop_strings_are_those_of_transformers(model):
    options = dict(padded(PROMPTS), max_new_tokens=16, repetition_penalty=1.3, pad_token_id=0)
    options |= {"tokenizer": sentencepiece(), "eos_token_id": 2}
    unstopped = model.generate(**options)
    options["stop_strings"] = ["c", "d", "e"]
    expected = model.generate(**options)
    assert expected.tolist() != unstopped.tolist()
    assert on_hal(model, **options).tolist() == expected.tolist()


@pytest.mark.parametrize("ends", [None, [3, 4]])
@pytest.mark.parametrize("folder", ["nemotron_h"], indirect=True)
def test_samples_scores_and_the_streamer_are_those_of_transformers(model, ends):
    class Recorder(list):
        put = lambda self, tokens: self.append(tokens.tolist())  # noqa: E731
        end = lambda self: self.append("end")  # noqa: E731

    def favour_one(input_ids, scores):
        return scores + (torch.arange(scores.shape[1]) == input_ids.shape[1] % 16)

    def ends_in_seven(input_ids, scores):
        return input_ids[:, -1] == 7

    options = dict(padded(PROMPTS), **WITH_LOGITS, do_sample=True, top_p=0.9, temperature=1.5)
    options |= {"num_return_sequences": 2, "max_new_tokens": 12, "eos_token_id": ends}
    options |= {"logits_processor": [favour_one], "stopping_criteria": [ends_in_seven]}
    theirs, ours = Recorder(), Recorder()
    torch.manual_seed(0)
    expected = model.generate(**options, streamer=theirs)
    torch.manual_seed(0)
    actual = on_hal(model, **options, streamer=ours)
    assert type(actual) is type(expected)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.scores, expected.scores, rtol=0, atol=1e-4)
    assert ours == theirs


def test_a_processor_may_run_the_model_itself(model):
    options = {"input_ids": torch.tensor(PROMPTS[:1]), "guidance_scale": 3.0, "max_new_tokens": 8}
    assert on_hal(model, **options).tolist() == model.generate(**options).tolist()


@pytest.mark.parametrize("folder", ["qwen3_next"], indirect=True)
def test_embeddings_stand_for_tokens(folder, model):
    inputs = padded(PROMPTS)
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_matches(
        folder, PROMPTS, on_hal(model, inputs_embeds=embeddings, **inputs, **WITH_LOGITS)
    )


@pytest.mark.parametrize("drafts", [None, 3])
@pytest.mark.parametrize("folder", ["nemotron_h", "gemma2"], indirect=True)
def test_caches_grow_and_drafts_save_steps(folder, model, monkeypatch, drafts):
    monkeypatch.setattr(lockstep, "FIRST_ROOM", 3)
    prompts, steps = PROMPTS[2:3] if drafts else PROMPTS, []
    model.register_forward_hook(lambda *_: steps.append(1))
    options = {"max_new_tokens": 60, "prompt_lookup_num_tokens": drafts}
    assert_matches(folder, prompts, on_hal(model, **padded(prompts), **WITH_LOGITS, **options))
    assert (len(steps) < 60) == bool(drafts)


@pytest.mark.parametrize(("longest", "draft"), [(1, 9), (None, 8), (4, 7)])
def test_drafts_follow_a_match_as_long_as_is_asked_for(model, longest, draft):
    prompt, inputs = [1, 2, 3, 4, 7, 2, 3, 4, 8, 4, 9, 1, 2, 3], []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: inputs.append(ids[0]))
    options = {"prompt_lookup_num_tokens": 1, "max_matching_ngram_size": longest}
    on_hal(model, **padded([prompt]), **options, sequence_bias=[[[4], 100.0]], max_new_tokens=3)
    assert inputs[1].tolist() == [[4, draft]]


class Adapted(torch.nn.Module):
    """Like a quantised or LoRA layer, its `weight` is not its matrix."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.weight = layer, torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize(
    "folder", ["kimi_linear", "qwen3_next", "bamba", "glm_moe_dsa", "deepseek_v4"], indirect=True
)
def test_it_runs_the_layers_that_the_model_has(folder, model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear) and "proj" in name:
                setattr(parent, name, Adapted(child))
    assert_matches(folder, PROMPTS, on_hal(model, **padded(PROMPTS), **WITH_LOGITS))


def test_only_norms_that_compute_the_same_are_fused(model, monkeypatch):
    plain, replaced = model.model.final_layernorm, model.model.layers[0].input_layernorm
    replaced.forward = lambda x: 2 * x
    fused = [module for module, _, _ in norm_changes(model)]
    assert plain in fused and replaced not in fused
    assert model.model.layers[0].mamba.norm not in fused
    forward = type(plain).forward
    monkeypatch.setattr(type(plain), "forward", lambda self, x: forward(self, x.clamp(-100, 100)))
    assert norm_changes(model) == []


@pytest.mark.parametrize("folder", ["qwen3_5", "nemotron_h"], indirect=True)
def test_plain_calls_in_between_do_not_cost_the_runner(model):
    ids, runners = torch.tensor(PROMPTS[:1]), []
    for _ in range(2):
        on_hal(model, input_ids=ids, max_new_tokens=2)
        runners.append(lockstep._IDLE[model].runner)
        model.generate(ids, max_new_tokens=2)
    assert runners[0] is runners[1]


@pytest.mark.parametrize("folder", ["mistral"], indirect=True)
def test_a_change_to_the_configuration_holds_from_the_next_call(model):
    ids, engine = torch.tensor(PROMPTS[2:3]), hal.engines.Engine(model)
    outputs = []
    for window in 20, 5:
        model.config.sliding_window = window
        outputs.append(model.generate(ids, max_new_tokens=8).tolist())
        assert on_hal(model, input_ids=ids).tolist() == outputs[-1]
        [completion] = engine.generate(ids, max_new_tokens=8)
        assert [PROMPTS[2] + completion.tokens] == outputs[-1]
    assert outputs[0] != outputs[1]


def test_the_model_is_left_as_it_was_even_after_an_error(model):
    mixer, ids = model.model.layers[0].mamba, torch.tensor(PROMPTS[:1])
    mixer.forward = own = mixer.forward  # as `kernels` and `accelerate` replace it
    before = model(ids).logits
    on_hal(model, input_ids=ids)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        on_hal(model, input_ids=ids)
    assert mixer.forward is own
    assert model.config._attn_implementation == "sdpa"
    after = copy.deepcopy(model)(ids).logits
    assert torch.equal(after, before)
    model(ids).logits.sum().backward()


def test_another_thread_is_refused_and_not_given_wrong_logits(model):
    errors = []

    def call():
        try:
            model.model(torch.tensor(PROMPTS[:1]))
        except hal.HalError as error:
            errors.append(str(error))

    def meanwhile(*_):
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()

    model.lm_head.register_forward_hook(meanwhile)
    on_hal(model, input_ids=torch.tensor(PROMPTS[:1]), max_new_tokens=1)
    assert errors == ["another thread is running this model on hal; take turns with it"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 2}, r"beam search \(num_beams=2\)"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "contrastive search"),
        ({"dola_layers": "high"}, "dola"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"is_causal": False}, "is_causal is false"),
        ({"synced_gpus": True}, "synced_gpus"),
        ({"cache_implementation": "offloaded"}, "cache_implementation='offloaded'"),
        ({"prompt_lookup_num_tokens": 2}, "one prompt at a time"),
        ({"prompt_lookup_num_tokens": 64}, "prompt_lookup_num_tokens is 64; .* at most 63"),
        ({"attention_mask": torch.tensor([[1, 1], [1, 0]])}, "row 1 .* pad on the left"),
        ({"attention_mask": torch.tensor([[1, 1], [0, 0]])}, "is empty"),
        ({"labels": torch.ones(2, 2)}, "these inputs: labels"),
        ({"driver": "cpu"}, "what hal.select returns"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(model, arguments, message):
    with pytest.raises(hal.HalError, match=message):
        on_hal(model, input_ids=torch.ones(2, 2, dtype=torch.long), **arguments)


def test_a_cache_an_assistant_and_scattered_weights_are_refused(model):
    ids = torch.tensor(PROMPTS[:1])
    with pytest.raises(hal.HalError, match="cannot continue from past_key_values"):
        on_hal(model, input_ids=ids, past_key_values=transformers.DynamicCache())
    with pytest.raises(hal.HalError, match="assistant_model"):
        on_hal(model, input_ids=ids, assistant_model=model)
    model.lm_head.to("meta")
    with pytest.raises(hal.HalError, match="weights are on cpu, meta"):
        on_hal(model, input_ids=ids)


def test_graphs_are_kept_until_the_model_changes(folder, driver, replays, monkeypatch, tmp_path):  # noqa: F811
    model, opened, open_ = load(folder).to(driver.device), [], hal.Driver.open
    monkeypatch.setattr(hal.Driver, "open", lambda *a, **k: opened.append(1) or open_(*a, **k))
    prompts = random_prompts(5, 2)
    options = dict(WITH_LOGITS, driver=driver, max_new_tokens=3)
    for some in prompts, prompts[1:]:
        assert_matches(folder, some, on_hal(model, **padded(some, driver.device), **options))
    assert (len(opened), len(replays)) == (1, 4)

    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, prompts, on_hal(model, **padded(prompts, driver.device), **options))
    assert len(opened) == 2
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
