"""Every family, however it is batched, against one uncached transformers forward."""

import pytest
import torch
from tiny_models import (
    CONFIGS,
    assert_matches,
    assert_matches_in_half_precision,
    choosing_all,
    random_prompts,
    saved,
    script_drafts,
)

import hal
from hal.engines import Engine
from hal.models.families import FAMILIES, WRAPPERS

# Lengths on both sides of a page (16), the window (20), and the budgets below.
PROMPTS = random_prompts(14, 1, 30, 45, 16)
NEW = 20
EVERYTHING = {
    "max_batch_tokens": 23,
    "drafts": 3,
    "micro_batches": 2,
    "max_sequences": 4,
    "cache_tokens": 80,
}


@pytest.fixture
def folder(tmp_path_factory, name):
    return saved(tmp_path_factory, name)


@pytest.fixture
def fast_driver(driver):
    if driver.emulated:
        pytest.skip("the Triton interpreter is too slow for this; see test_emulated_kernels")
    return driver


@pytest.fixture
def planned(monkeypatch):
    """The (lane, past, new) of every batch that hal is given."""
    seen = []
    plan = hal.Runtime.plan

    def spy(runtime, batch, **options):
        seen.append((options["lane"], list(batch.past), list(batch.new)))
        return plan(runtime, batch, **options)

    monkeypatch.setattr(hal.Runtime, "plan", spy)
    return seen


def run(folder, driver, prompts=PROMPTS, new=NEW, dtype=torch.float32, **options):
    engine = Engine(folder, driver=driver, dtype=dtype, **options)
    completions = engine.generate(prompts, max_new_tokens=new)
    assert [len(each.tokens) for each in completions] == [new] * len(prompts)
    return engine, completions


def test_every_family_has_a_tiny_model():
    only_planned = {"bailing_hybrid", "kimi_k25", "kimi_k3", "minimax_m1"}
    assert {name.split("-")[0] for name in CONFIGS} == {*FAMILIES, *WRAPPERS} - only_planned


@pytest.mark.parametrize("name", CONFIGS)
def test_prefill_mixed_with_decode(folder, fast_driver, planned):
    _, completions = run(folder, fast_driver, new=8, max_batch_tokens=64, max_sequences=4)
    assert_matches(folder, PROMPTS, completions)
    assert any(1 in new and max(new) > 1 and min(past) > 0 for _, past, new in planned)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_budget_below_the_convolution_width(folder, fast_driver, planned):
    _, completions = run(folder, fast_driver, PROMPTS[:3], new=6, max_batch_tokens=3)
    assert_matches(folder, PROMPTS[:3], completions)
    assert max(sum(new) for _, _, new in planned) == 3


@pytest.mark.parametrize("name", CONFIGS)
def test_drafts_in_two_micro_batches_under_memory_pressure(folder, fast_driver, planned, name):
    engine, completions = run(folder, fast_driver, **EVERYTHING)
    assert_matches(folder, PROMPTS, completions)
    assert 0 < engine.stats.accepted < engine.stats.drafted
    assert {lane for lane, _, _ in planned} == {0, 1}
    # In a hybrid, pages may take the memory of states that are not in use.
    assert engine.stats.preempted > 0 or "CausalConv" in engine.explain() or name == "minimax"


@pytest.mark.parametrize(
    "name", ["nemotron_h", "minimax", "deepseek_v3", "gpt_oss", "qwen3_next", "kimi_linear"]
)
def test_emulated_kernels(folder, driver, monkeypatch):
    """Short enough for the interpreter: cut rows, a window, and drafts kept and withdrawn."""
    prompts = [PROMPTS[3][:22], PROMPTS[0][:5]]
    _, plain = run(folder, hal.select("cpu"), prompts, new=6)
    script_drafts(monkeypatch, prompts, plain, right=1)
    options = {"max_batch_tokens": 23, "drafts": 3, "micro_batches": 2}
    engine, completions = run(folder, driver, prompts, new=6, **options)
    assert_matches(folder, prompts, completions)
    assert 0 < engine.stats.accepted < engine.stats.drafted


def check_half_precision(folder, driver, dtype, prompts):
    folder = choosing_all(folder)  # A choice that rounding flips is no measure of hal.
    engine, completions = run(folder, driver, prompts, dtype=dtype, **EVERYTHING)
    assert_matches_in_half_precision(folder, prompts, completions, dtype)
    assert engine.stats.drafted > 0


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_half_precision_on_an_accelerator(folder, driver, half):
    check_half_precision(folder, driver, half, PROMPTS)


@pytest.mark.parametrize(
    ("name", "half"),
    [
        ("mamba2", torch.bfloat16),
        ("falcon_h1", torch.bfloat16),
        ("minimax", torch.bfloat16),
        ("qwen3_5_text", torch.bfloat16),
        ("kimi_linear", torch.float16),
        ("deepseek_v3", torch.float16),
        ("gpt_oss", torch.float16),
        ("deepseek_v32", torch.float16),
        ("deepseek_v4", torch.bfloat16),
        ("deepseek_v4", torch.float16),
        ("qwen4_exp_text", torch.bfloat16),
    ],
    ids=str,
)
def test_half_precision_on_the_cpu(folder, half):
    check_half_precision(folder, hal.select("cpu"), half, PROMPTS[:3])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["nemotron_h", "minimax", "deepseek_v3", "qwen3_next", "deepseek_v4", "qwen4_exp_text"]
)
def test_an_accelerator_needs_no_fallback(folder, driver, dtype):
    engine, _ = run(folder, driver, dtype=dtype, **EVERYTHING)
    report = engine.explain()
    assert driver.name in report
    assert "fallback" not in report.lower()
