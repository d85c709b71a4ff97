"""What is shared, when, and with whom."""

import random

import pytest
import torch

import hal

from .model import HYBRID, LIMITS, VOCABULARY, WINDOW, Model, layers_of

KINDS = {
    "hybrid": HYBRID,
    "attention": layers_of("attention"),
    "window": WINDOW,
    "state": layers_of("conv"),
}


def text(seed, count):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def opened(kind="hybrid", memory="2MiB", **options):
    return Model(hal.select("cpu"), KINDS[kind], memory=memory, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_that_share_300_tokens_hit_on_288_from_the_third(kind):
    model = opened(kind)
    hits = [model.serve(text(0, 300) + text(n, 60)) for n in range(1, 5)]
    assert hits == [0, 288 if kind == "attention" else 0, 288, 288]


def test_a_fork_is_seen_between_prompts_of_one_step():
    model = opened()
    prompts = [text(0, 50) + text(n, 25) for n in (1, 2, 3)]
    requests = [model.admit(prompt) for prompt in prompts[:2]]
    model.step(list(zip(requests, prompts)))
    assert model.serve(prompts[2]) == 48


def test_a_burst_of_prompts_keeps_one_state_at_their_fork():
    model = opened("state")
    model.serve(text(0, 20) + text(1, 15))
    requests = [model.admit(text(0, 20) + text(n, 15)) for n in (2, 3, 4, 5)]
    own = model.pool.stats.states
    rows = [(request, request.waiting) for request in requests]
    step = model.plan(rows)
    assert model.pool.stats.states == own // 4 * (4 + 4 + 1)  # their own, their ends and the fork
    model.run(step, rows)
    assert model.serve(text(0, 20) + text(6, 15)) == 16


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_turn_starts_where_the_first_ended(kind):
    model, prompt, answer = opened(kind), text(1, 50), text(2, 21)
    model.serve(prompt, answer)
    assert model.serve(prompt + answer + text(3, 9)) == (64 if kind == "attention" else 71)
    assert model.serve(prompt + text(4, 9)) == 48  # the answer was edited
    assert model.pool.stats.prompt_tokens == 50 + 80 + 59


@pytest.mark.parametrize("kind", KINDS)
def test_a_repeated_prompt_leaves_a_token_to_run(kind):
    model = opened(kind)
    assert [model.serve(text(1, 64)) for _ in range(2)] == [0, 48]


@pytest.mark.parametrize("kind", KINDS)
def test_salts_and_uncached_prompts_share_nothing(kind):
    model, prompt = opened(kind), text(1, 70)
    assert model.serve(prompt, cache=False) == 0
    assert [model.serve(prompt, salt=salt) for salt in (b"", b"a", b"a\0", b"a")] == [0, 0, 0, 64]
    assert model.serve(prompt, cache=False) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_is_shared_only_once_every_layer_has_run(kind):
    model, prompt = opened(kind), text(1, 70)
    rows = [(model.admit(prompt), prompt)]
    step = model.plan(rows)
    for name in model.layers:
        assert model.admit(prompt).sequence.length == 0
        model.call(step, name, model.inputs(name, rows))
    assert model.serve(prompt) == 64


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_never_shared(kind):
    model, tokens = opened(kind), text(1, 40)
    request = model.admit(tokens[:30])
    model.step([(request, tokens[:33], 3)])
    assert model.serve(tokens[:34]) == 16
    model.pool.clear()
    request = model.admit(tokens[:30])
    model.step([(request, tokens[:33], 3)])
    model.release(request)
    assert model.serve(tokens) == (16 if kind == "attention" else 30)


@pytest.mark.parametrize("resolved, hit", [(False, 16), (True, 34)])
def test_tokens_that_were_on_the_device_are_cached_once_they_are_resolved(resolved, hit):
    model, tokens = opened(), text(1, 30) + [0] * 10
    request = model.admit(tokens[:30])
    model.step([(request, tokens[:30])])
    for token in tokens[30:34]:
        model.step([(request, [token])], hidden=True)
    if resolved:
        model.resolve(request)
    model.release(request)
    assert model.serve(tokens) == hit


def test_a_bidirectional_range_keeps_its_row_and_is_not_shared():
    spec = hal.Attention(heads=1, kv_heads=1, head_dim=8, bidirectional=True)
    pool = hal.Pool(hal.select("cpu").open({"a": spec}, LIMITS, dtype=torch.float32), "1MiB")
    empty, seeing, causal = pool.admit([1]), pool.admit(text(1, 60)), pool.admit(text(2, 60))
    rows = [(empty, []), (seeing, text(1, 60)), (causal, text(2, 60))]
    q, positions = torch.zeros(120, 1, 8), torch.arange(60.0).repeat(2)[:, None, None]
    out = pool.plan(rows, bidirectional=[(1, 20, 50)]).attention("a", q, q, q + positions)
    assert out[[20, 80], 0, 0].tolist() == pytest.approx([49 / 2, 20 / 2])  # the mean position seen
    pool.release(seeing)
    assert [pool.admit(text(n, 60)).length for n in (1, 2)] == [16, 48]


def test_equal_prompts_of_one_step_end_up_on_the_same_pages():
    model, prompt = opened("attention"), text(1, 49)
    requests = [model.admit(prompt) for _ in range(3)]
    model.step([(request, prompt) for request in requests])
    assert model.pool.stats.pages == (3 + 3) * 16 * 512
    model.step([(request, [n]) for n, request in enumerate(requests)])
    for request in requests:
        model.release(request)


def test_after_clear_nothing_of_a_running_sequence_is_cached():
    model, prompt = opened(), text(1, 70)
    request = model.admit(prompt)
    model.step([(request, prompt)])
    model.pool.clear()
    model.step([(request, [1])])
    model.release(request)
    assert model.serve([*prompt, 1, 2]) == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("host_memory", [None, "4MiB"])
def test_an_evicted_prefix_comes_back_from_the_host(kind, host_memory):
    model = opened(kind, memory=[100, 100], host_memory=host_memory)
    for seed in range(8):
        model.serve(text(seed, 90))
        model.poison_free_memory()
    assert model.serve(text(0, 90)) == (80 if host_memory else 0)


def test_a_shared_prefix_is_on_the_host_once():
    model = opened("attention", host_memory="1MiB")
    parent = model.admit(text(1, 150))
    model.step([(parent, text(1, 150))])
    family = [parent, *(model.fork(parent) for _ in range(3))]
    for request in family:
        model.pool.suspend(request.sequence)
    assert model.pool.stats.suspended == (9 + 4) * 16 * 512
    model.pool.clear()
    model.poison_free_memory()
    for request in family:
        model.pool.resume(request.sequence)
    assert model.pool.stats.pages == (9 + 4) * 16 * 512
    model.step([(request, [n]) for n, request in enumerate(family)])
    for request in family:
        model.release(request)


def test_a_long_prefix_is_evicted_from_its_end():
    model = opened("attention", memory=[400])
    model.serve(text(1, 400))
    model.serve(text(2, 40))
    assert 288 <= model.serve(text(1, 400)) < 384


def test_a_hit_needs_no_room_for_a_second_state():
    model = Model(hal.select("cpu"), layers_of("linear"), memory=[1])
    model.serve(text(1, 40))
    assert model.serve(text(1, 40) + text(2, 5)) == 40
