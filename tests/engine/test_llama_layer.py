"""hal's own forward pass for plain Llama layers: when it runs, and when it must not."""

import functools

import pytest
import torch
from test_custom_generate import PROMPTS, WITH_LOGITS, Adapted, assert_matches, on_hal, padded
from tiny_models import load, saved, transformers, write_config

from hal.engines.transformers import llama_layer

modeling = transformers.models.llama.modeling_llama


@pytest.fixture
def stood_in(monkeypatch):
    """The number of tokens in each call of a stand-in."""
    seen, forward = [], llama_layer.LlamaLayer.forward

    def spy(layer, step, hidden, *others):
        seen.append(hidden.shape[1])
        return forward(layer, step, hidden, *others)

    monkeypatch.setattr(llama_layer.LlamaLayer, "forward", spy)
    return seen


@pytest.fixture
def model(tmp_path_factory):
    return load(saved(tmp_path_factory, "llama"))


def logprobs(generate, **options):
    output = generate(**padded(PROMPTS[:1]), **WITH_LOGITS, max_new_tokens=3, **options)
    return torch.stack(output.logits).log_softmax(-1)


def assert_as_plain(model):
    ours = logprobs(functools.partial(on_hal, model))
    torch.testing.assert_close(ours, logprobs(model.generate), rtol=0, atol=1e-4)
    return ours


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_it_matches_one_forward_in_steps_of_any_size(tmp_path_factory, stood_in, monkeypatch, name):
    monkeypatch.setattr(llama_layer, "_BLOCK_TOKENS", 25)
    folder = saved(tmp_path_factory, name)
    model = load(folder)
    for prompts, chunk in (PROMPTS, 68), (PROMPTS[:1], 13):
        options = dict(WITH_LOGITS, max_new_tokens=3, prefill_chunk_size=chunk)
        assert_matches(folder, prompts, on_hal(model, **padded(prompts), **options))
    assert set(stood_in) == {68, 4, 13, 1}
    assert not any("forward" in vars(module) for module in model.modules())


def test_it_adds_every_bias(tmp_path, stood_in):
    write_config(tmp_path, "llama", attention_bias=True, mlp_bias=True)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(0.0, 0.2)
    assert_as_plain(model)
    assert stood_in


def hook(model, patch):
    model.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, given, out: 2 * out)


def hook_that_reads_every_token(model, patch):
    model.model.norm.register_forward_pre_hook(lambda _, given: given[0].cumsum(1))


def global_hook(model, patch):
    def double(module, given, out):
        return 2 * out if isinstance(module, modeling.LlamaMLP) else out

    patch.setitem(torch.nn.modules.module._global_forward_hooks, -1, double)


def adapter(model, patch):
    attention = model.model.layers[0].self_attn
    attention.v_proj = Adapted(torch.nn.Sequential(attention.v_proj, torch.nn.Tanh()))


def forward_of_a_module(model, patch):
    model.model.layers[0].mlp.forward = torch.tanh


def forward_of_a_class(model, patch):
    forward = modeling.LlamaMLP.forward
    doubled = functools.wraps(forward)(lambda self, x: 2 * forward(self, x))
    patch.setattr(modeling.LlamaMLP, "forward", doubled)


def rotary_function(model, patch):
    patch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))


@pytest.mark.parametrize(
    "change",
    [
        hook,
        hook_that_reads_every_token,
        global_hook,
        adapter,
        forward_of_a_module,
        forward_of_a_class,
        rotary_function,
    ],
)
def test_a_change_between_calls_takes_effect(model, monkeypatch, stood_in, change):
    before = assert_as_plain(model)
    assert stood_in
    change(model, monkeypatch)
    assert not torch.allclose(assert_as_plain(model), before, atol=1e-2)


def test_a_hook_that_is_added_between_steps_is_called(model, stood_in):
    calls = []

    def add_hook(ids, scores):
        if ids.shape[1] == len(PROMPTS[0]):
            model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
        return scores

    logprobs(functools.partial(on_hal, model), logits_processor=[add_hook])
    assert len(calls) == 2
    assert set(stood_in) == {len(PROMPTS[0])}
