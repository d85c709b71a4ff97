"""The example engine gives what one uncached pass for each token gives."""

import runpy
from pathlib import Path

import pytest
import torch

import hal

EXAMPLE = Path(__file__).parents[2] / "examples" / "engine.py"
LAYERS = {"linear": hal.LinearAttention(2, 16, 16), "attention": hal.Attention(2, 2, 16)}
EMBED, HEAD = torch.randn(2, 12, 2, 16, generator=torch.Generator().manual_seed(0))
SLOPES = torch.tensor([0.05, 0.5])


def logits(tokens, linear, attention):
    x = EMBED[tokens]
    x = x + linear(x, x, x, SLOPES).float() / 8
    return (x + attention(x, x.flip(1), x)).flatten(1).float() @ HEAD.flatten(1).T


def model(step, tokens):
    return logits(
        tokens,
        lambda *inputs: step.linear_attention("linear", *inputs),
        lambda *inputs: step.attention("attention", *inputs),
    )


def opened(lengths):
    limits = hal.Limits(rows=4, tokens=24, context=128, drafts=3)
    runtime = hal.select("cpu").open(LAYERS, limits, dtype=torch.float32)
    return hal.Pool(runtime, hal.Pool.memory_for(runtime, lengths))


@pytest.mark.parametrize("lengths", [[100] * 8, [60, 30]])
def test_its_tokens_are_the_likeliest(lengths):
    generate, pool = runpy.run_path(str(EXAMPLE))["generate"], opened(lengths)
    prompts = [[n * n % 11 for n in range(36)] + [user] * (1 + 2 * user) for user in range(6)]
    texts = generate(pool, model, prompts, new=12)
    for prompt, text in zip(prompts, texts):
        assert text[: len(prompt)] == prompt and len(text) == len(prompt) + 12
        mixers = [lambda *x, spec=spec: spec.reference(*x)[0] for spec in LAYERS.values()]
        scores = logits(text[:-1], *mixers).log_softmax(1)[len(prompt) - 1 :]
        chosen = scores[range(12), text[len(prompt) :]]
        assert torch.allclose(chosen, scores.max(1).values, atol=1e-4)
    assert pool.stats.hit_tokens and not pool.stats.sequences


def test_it_gives_up_on_a_prompt_that_cannot_fit():
    with pytest.raises(hal.OutOfCache):
        runpy.run_path(str(EXAMPLE))["generate"](opened([20]), model, [[1] * 120], new=4)


def test_it_is_short_and_runs(capsys, monkeypatch):
    monkeypatch.setenv("HAL_DRIVER", "cpu")
    assert len(EXAMPLE.read_text().splitlines()) < 80
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    second = capsys.readouterr().out.splitlines()[1].split()
    assert int(second[2]) >= 6 * 60  # all of the first turns
