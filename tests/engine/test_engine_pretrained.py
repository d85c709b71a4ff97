"""SmolLM2 with its trained weights. HAL_TEST_MODEL names a local copy, to run without the Hub."""

import os

import pytest
import torch
from tiny_models import assert_matches, assert_matches_in_half_precision, load, transformers

import hal
from hal.engines import Engine

MODEL = os.environ.get("HAL_TEST_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [] if os.path.isdir(MODEL) else [pytest.mark.hub]

TEXTS = [
    "Berlin is the capital of Germany. The capital of France is",
    "red, green, blue, red, green, blue, red, green,",
    "The cat sat on the mat. The dog sat on the log. The cat saw the dog, and the dog saw the "
    "cat. Then the",
]


def open_engine(driver, dtype):
    if driver.emulated:
        pytest.skip("30 layers are too slow for the Triton interpreter")
    options = {"max_batch_tokens": 24, "drafts": 3, "micro_batches": 2, "cache_tokens": 48}
    return Engine(MODEL, driver=driver, dtype=dtype, **options)


def continue_texts(driver, dtype):
    engine = open_engine(driver, dtype)
    completions = engine.generate(TEXTS, max_new_tokens=16, ignore_eos=True)
    assert completions[0].text.startswith(" Paris")
    assert 0 < engine.stats.accepted < engine.stats.drafted
    assert engine.stats.preempted > 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return [tokenizer.encode(text) for text in TEXTS], completions


def test_smollm2_matches_one_forward(driver):
    assert_matches(MODEL, *continue_texts(driver, torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_smollm2_in_half_precision(driver, half):
    assert_matches_in_half_precision(MODEL, *continue_texts(driver, half), half)


def test_smollm2_answers_a_chat_and_stops(driver):
    engine = open_engine(driver, torch.float32)
    [answer] = engine.generate(["What is the capital of France?"], chat=True, max_new_tokens=11)
    assert answer.text == "The capital of France is Paris."
    assert answer.finish == "eos"


def test_smollm2_gives_the_tokens_of_plain_generate(driver):
    if driver.emulated:
        pytest.skip("30 layers are too slow for the Triton interpreter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = load(MODEL, dtype=torch.float32).to(driver.device)
    options = dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(driver.device))
    options |= {"max_new_tokens": 12, "repetition_penalty": 1.3}
    options |= {"stop_strings": [".", " dog"], "tokenizer": tokenizer}
    expected = model.generate(**options)
    assert tokenizer.pad_token_id in expected[:, -1], "some row must stop early"
    actual = model.generate(**options, custom_generate=hal.engines.generate, driver=driver)
    assert actual.tolist() == expected.tolist()
