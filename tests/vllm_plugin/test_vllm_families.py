"""Each family, in batches that mix decode with prefill and cut prompts into chunks."""

import pytest
from engines import started
from tiny_models import random_prompts

# The calls that one forward pass makes on hal.
FAMILIES = {
    "gemma2": {"attention": 2},
    "gpt_oss": {"attention": 2},
    "deepseek_v3": {"latent_attention": 2},
    "mamba2": {"causal_conv": 2, "mamba2": 2},
    "granitemoehybrid": {"causal_conv": 1, "mamba2": 1, "attention": 1},
    "nemotron_h": {"causal_conv": 1, "mamba2": 1, "attention": 1},
    "falcon_h1": {"causal_conv": 2, "mamba2": 2, "attention": 2},
    "qwen3_next": {"causal_conv": 1, "gated_delta": 1, "attention": 1},
    "bailing": {"linear_attention": 2, "latent_attention": 1},
}


def assert_hal_ran_mixed_and_chunked_batches(engine, calls):
    assert engine.calls == {name: count * len(engine.batches) for name, count in calls.items()}
    assert any(past and new > 1 for past, new, _ in engine.rows)
    assert any({new == 1 for _, new, _ in batch} == {True, False} for batch in engine.batches)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_dense_forward(checkpoint, family):
    with started(checkpoint(family)) as engine:
        prompts = random_prompts(5, 130, 1, 33, 2, 70, 17)
        engine.check(prompts, [40, 9, 21, 3, 12, 6, 25], prompt_logprobs=16)
        assert_hal_ran_mixed_and_chunked_batches(engine, FAMILIES[family])
