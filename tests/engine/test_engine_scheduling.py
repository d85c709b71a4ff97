"""The scheduler, drafter and sampler, without a model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import write_config

import hal
from hal.engines import Stats
from hal.engines.transformers.checkpoint import Checkpoint
from hal.engines.transformers.decoding import Decoding
from hal.engines.transformers.drafts import NgramDrafter
from hal.engines.transformers.request import Request
from hal.engines.transformers.scheduler import Scheduled, Scheduler

END = 3


def next_token(history):
    """A stand-in model that repeats itself often, and depends on all of its history."""
    return END if sum(history) % 23 == 22 else (history[-1] + (sum(history) % 5 == 0)) % 3


def run_step(pool, step):
    """Pass the tokens through a real cache, and return each row's history as it was read back.

    With scores of 0, attention gives the mean of the values, which are the tokens and their
    squared positions. So a page that is lost, shared or out of order shows.
    """
    planned = pool.plan([each.row for each in step])
    histories = [each.request.tokens[: each.past] + each.row.tokens for each in step]
    values = [
        torch.tensor([[x * (at + 1.0), 1] for at, x in enumerate(each)]) for each in histories
    ]
    new = torch.cat([own[each.past :] for own, each in zip(values, step)])[:, None]
    for name, window in ("full", None), ("window", pool.runtime.groups["window"].window):
        means = planned.attention(name, 0 * new, 0 * new, new)[:, 0]
        expected = [
            own[max(0, end - (window or end)) : end].mean(0)
            for own, each in zip(values, step)
            for end in range(each.past + 1, len(own) + 1)
        ]
        torch.testing.assert_close(means, torch.stack(expected))
    planned.causal_conv("conv", new[:, 0], torch.ones(2, 2))
    return histories


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    prompts=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=20), min_size=1, max_size=6),
    new=st.integers(1, 20),
    budget=st.integers(1, 16),
    drafts=st.integers(0, 4),
    rows=st.integers(1, 5),
    page_size=st.integers(1, 5),
    window=st.integers(1, 9),
    spare=st.integers(0, 20),
)
def test_no_request_is_lost_and_no_memory_leaks(
    prompts, new, budget, drafts, rows, page_size, window, spare
):
    layers = {
        "full": hal.Attention(heads=1, kv_heads=1, head_dim=2),
        "window": hal.Attention(heads=1, kv_heads=1, head_dim=2, window=window),
        "conv": hal.CausalConv(channels=2, width=2),
    }
    drafts, longest = min(drafts, budget - 1), max(map(len, prompts)) + new - 1
    limits = hal.Limits(rows=min(rows, budget), tokens=budget, context=64, drafts=drafts)
    runtime = hal.select("cpu").open(
        layers,
        limits,
        dtype=torch.float32,
        page_size=page_size,
        cache_groups={"window": ["window"]},
    )
    pool = hal.Pool(runtime, hal.Pool.memory_for(runtime, [longest] + [spare] * (spare > 0)))
    requests = [
        Request(index, list(prompt), len(prompt) + new, frozenset([END]))
        for index, prompt in enumerate(prompts)
    ]
    scheduler = Scheduler(requests, pool, Stats())
    while step := scheduler.schedule():
        samples = []
        for each, history in zip(step, run_step(pool, step)):
            ends = range(len(history) - each.samples + 1, len(history) + 1)
            samples += [(next_token(history[:end]), 0.0) for end in ends]
        scheduler.commit(step, samples)

    for prompt, request in zip(prompts, requests, strict=True):
        expected = list(prompt)
        while len(expected) < len(prompt) + new and expected[-1] != END:
            expected.append(next_token(expected))
        assert request.tokens == expected
    assert (pool.stats.sequences, pool.stats.pages, pool.stats.states) == (0, 0, 0)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([7], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([1, 2, 8, 9, 2, 7, 1, 2], [8, 9, 2]),  # The longer match beats the later one.
        ([5, 6, 5], [6, 5, 6]),
    ],
)
def test_drafts_continue_an_earlier_match(tokens, expected):
    grown = NgramDrafter()
    for length in range(1, len(tokens)):
        grown.propose(tokens[:length], 3)
    assert grown.propose(tokens, 3) == NgramDrafter().propose(tokens, 3) == expected


def sample(tmp_path, logits, temperature):
    """Each row of logits stands for one of 40 prompts, at a position of its own."""
    source = Checkpoint(write_config(tmp_path, "llama"))
    options = {"temperature": temperature, "seed": 0, "has_end_tokens": False}
    step = [
        Scheduled(Request(at % 40, [0] * (1 + at // 40), 200, frozenset()), None, 0, samples=1)
        for at in range(len(logits))
    ]
    return Decoding(source, {}, device=logits.device, **options).sample(logits, step)


@pytest.mark.parametrize("temperature", [1e-300, 0.5, 1.0, 3.0, 1e300])
def test_samples_follow_the_tempered_distribution(tmp_path, driver, temperature):
    logits, count = torch.tensor([2.0, 1.0, 0.0, -1.0]), 4000
    drawn = sample(tmp_path, logits.expand(count, -1).to(driver.device), temperature)
    tokens, logprobs = (torch.tensor(column) for column in zip(*drawn, strict=True))
    expected = (logits.double() / temperature).softmax(dim=0).float()
    # Four standard deviations of a frequency in 4,000 draws are at most 0.032.
    torch.testing.assert_close(tokens.bincount(minlength=4) / count, expected, rtol=0, atol=0.032)
    torch.testing.assert_close(logprobs, logits.log_softmax(dim=0)[tokens])


@pytest.mark.parametrize("temperature", [0, 0.01])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_overflowed_are_reported(tmp_path, bad, temperature):
    drawn = sample(tmp_path, torch.tensor([[0.0, 1.0], [0.0, bad]]), temperature)
    good, failed = (Request(index, [0], 2, frozenset()) for index in range(2))
    good.append(*drawn[0])
    failed.append(*drawn[1])
    assert (good.tokens, good.error) == ([0, 1], None)
    assert failed.tokens == [0]
    assert "position 1 are not finite" in failed.error
