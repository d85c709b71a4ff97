"""The scheduler, pool, drafter and sampler, without a model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hal.engines import Stats
from hal.engines.transformers.drafts import NgramDrafter
from hal.engines.transformers.pool import PageGroup, Pool
from hal.engines.transformers.sampling import sample
from hal.engines.transformers.scheduler import Request, Scheduler

END = 3


def next_token(history):
    """A stand-in model that repeats itself often, and depends on all of its history."""
    return END if sum(history) % 23 == 22 else (history[-1] + (sum(history) % 5 == 0)) % 3


def read_back(memory, groups, row):
    """Write a row's tokens through its page tables, and check all that it can reach."""
    past = row.request.past
    history = row.request.tokens[:past] + row.tokens
    for name, group in groups.items():
        for position in range(max(0, past + 1 - (group.window or past + 1)), len(history)):
            page = row.lease.pages[name][position // group.page_size]
            assert page >= 0
            cell = (name, page, position % group.page_size)
            entry = (row.request.index, position, history[position])
            if position >= past:
                memory[cell] = entry
            assert memory[cell] == entry
    assert past == 0 or memory[row.lease.slot] == row.request.index
    memory[row.lease.slot] = row.request.index
    return history


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    prompts=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=20), min_size=1, max_size=6),
    new=st.integers(1, 20),
    budget=st.integers(1, 16),
    drafts=st.integers(0, 4),
    slots=st.integers(1, 5),
    page_size=st.integers(1, 5),
    window=st.integers(1, 9),
    spare_pages=st.integers(0, 6),
)
def test_no_request_is_lost_and_no_page_is_shared(
    prompts, new, budget, drafts, slots, page_size, window, spare_pages
):
    groups = {"full": PageGroup(page_size, None), "window": PageGroup(page_size, window)}
    longest = max(map(len, prompts)) + new - 1
    pages = {name: group.peak(longest, budget) + spare_pages for name, group in groups.items()}
    pool = Pool(groups, pages, slots)
    requests = [
        Request(index, list(prompt), len(prompt) + new, frozenset([END]))
        for index, prompt in enumerate(prompts)
    ]
    scheduler = Scheduler(requests, pool, budget, drafts, Stats())
    memory = {}
    while rows := scheduler.schedule():
        assert sum(len(row.tokens) for row in rows) <= budget
        samples = []
        for row in rows:
            assert row.drafts <= drafts
            history = read_back(memory, groups, row)
            ends = range(len(history) - row.samples + 1, len(history) + 1)
            samples += [(next_token(history[:end]), 0.0) for end in ends]
        scheduler.commit(rows, samples)

    for prompt, request in zip(prompts, requests, strict=True):
        expected = list(prompt)
        while len(expected) < len(prompt) + new and expected[-1] != END:
            expected.append(next_token(expected))
        assert request.tokens == expected
    assert {name: sorted(free) for name, free in pool._pages.items()} == {
        name: list(range(count)) for name, count in pages.items()
    }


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


@pytest.mark.parametrize("temperature", [1e-300, 0.5, 1.0, 3.0, 1e300])
def test_samples_follow_the_tempered_distribution(driver, temperature):
    logits, count = torch.tensor([2.0, 1.0, 0.0, -1.0]), 4000
    places = [(index % 40, index // 40) for index in range(count)]
    drawn = sample(logits.expand(count, -1).to(driver.device), places, temperature, seed=0)
    tokens, logprobs = (torch.tensor(column) for column in zip(*drawn, strict=True))
    expected = (logits.double() / temperature).softmax(dim=0).float()
    # Four standard deviations of a frequency in 4,000 draws are at most 0.032.
    torch.testing.assert_close(tokens.bincount(minlength=4) / count, expected, rtol=0, atol=0.032)
    torch.testing.assert_close(logprobs, logits.log_softmax(dim=0)[tokens])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_overflowed_are_reported(bad):
    drawn = sample(torch.tensor([[0.0, 1.0], [0.0, bad]]), [(0, 1), (1, 1)], 0.0, seed=0)
    good, failed = (Request(index, [0], 2, frozenset()) for index in range(2))
    good.append(*drawn[0])
    failed.append(*drawn[1])
    assert (good.tokens, good.error) == ([0, 1], None)
    assert failed.tokens == [0]
    assert "position 1 are not finite" in failed.error
