"""State layers under speculation and prefix caching, and two faults of vLLM's own kernels."""

import checkpoints
import pytest
import torch
from engines import NGRAM, started
from tiny_models import random_prompts

HYBRIDS = ["granitemoehybrid", "bailing", "qwen3_next"]
# vLLM keeps few states unless told, and none from decode.
CACHING = {"enable_prefix_caching": True, "prefix_cache_retention_interval": None}


def cached(outputs):
    return [each.num_cached_tokens for each in outputs]


def hit_prefixes(engine):
    """Fork at a block's end inside a prompt, and then at one that generation passed."""
    block = engine.block_size
    stem, *tails = random_prompts(2 * block - 9, 7, 60, 1)
    [first] = engine.check([stem], 24)
    forks = engine.check([stem[: block + 3] + tail for tail in tails], 12)
    assert cached([first, *forks]) == [0, block, block, block]
    answered = stem + list(first.outputs[0].token_ids)
    assert cached(engine.check([answered, answered[: 2 * block + 1]], 12)) == [2 * block] * 2
    assert engine.metric("prefix_cache_hits") == 7 * block


@pytest.mark.parametrize("family", HYBRIDS)
def test_speculation(checkpoint, family):
    with started(checkpoint(family), speculative_config=NGRAM) as engine:
        engine.check(random_prompts(5, 130, 1, 33, 70), [60, 20, 40, 30, 25])
        engine.check(random_prompts(9, 60), 20, temperature=0.3, seed=0)
        engine.assert_drafts_were_accepted_and_rejected()
        engine.assert_batches_were_mixed_and_chunked()


@pytest.mark.parametrize("family", [*HYBRIDS, "mamba2"])
def test_prefix_caching(checkpoint, family):
    with started(checkpoint(family), **CACHING) as engine:
        hit_prefixes(engine)


@pytest.mark.parametrize("family", [*HYBRIDS, "mamba2"])
def test_speculation_with_prefix_caching(checkpoint, family):
    with started(checkpoint(family), speculative_config=NGRAM, **CACHING) as engine:
        hit_prefixes(engine)
        engine.assert_drafts_were_accepted_and_rejected()


@pytest.mark.parametrize("family", ["granitemoehybrid", "mamba2"])
def test_drafts_straddle_a_block_in_every_way(checkpoint, family):
    """A block ends after 1, 2 or 3 of a step's 4 tokens, and 0 to 3 drafts are accepted."""
    with started(checkpoint(family), speculative_config=NGRAM, **CACHING) as engine:
        block = engine.block_size
        ways = [(inside, right) for inside in (1, 2, 3) for right in range(4)]
        prompts = random_prompts(*(2 * block - inside for inside, _ in ways))
        for prompt, (_, right) in zip(prompts, ways):
            text = checkpoints.greedy(engine.model, prompt, 9)
            engine.llm.reset_prefix_cache()
            engine.batches.clear()
            with engine.drafting(text, right):
                engine.check([prompt], 9)
            assert {(len(prompt), 4, 3)} < set(engine.rows)
            assert len(prompt) + 1 + right in [past for past, _, _ in engine.rows]
            assert cached(engine.check([text], 2)) == [2 * block]


def test_a_prefix_is_hit_inside_a_block(checkpoint):
    options = {"enable_prefix_caching": True, "prefix_match_unit": 8, "speculative_config": NGRAM}
    with started(checkpoint("granitemoehybrid"), **options) as engine:
        stem, *tails = random_prompts(engine.block_size + 11, 4, 30)
        engine.check([stem], 20)
        forks = engine.check([stem + tail for tail in tails], 20)
        assert cached(forks) == [engine.block_size + 8] * 2


@pytest.mark.parametrize("caching", [{}, CACHING], ids=["plain", "caching"])
def test_preempted_requests_resume(checkpoint, caching):
    options = {"speculative_config": NGRAM, "num_gpu_blocks_override": 12, "max_model_len": 200}
    with started(checkpoint("granitemoehybrid"), **options, **caching) as engine:
        engine.check(random_prompts(40, 45, 50, 35), 100)
        assert engine.metric("num_preemptions")


@pytest.mark.parametrize("family", [*HYBRIDS, "mamba2"])
def test_a_one_token_prompt_inherits_no_state(checkpoint, family):
    """vLLM's lightning attention takes it for a decode, and reads what the block held before."""
    with started(checkpoint(family), num_gpu_blocks_override=16) as engine:
        for _ in range(3):  # until every block has been used
            engine.generate(random_prompts(9, 20, 4, 7), 2)
        engine.check([[3]], 5)
        for storage in engine.storages():
            torch.empty(0, dtype=torch.uint8).set_(storage).fill_(255)  # NaN in every float type
        engine.check([[3], [5, 6], [7]], 5)


def test_a_pure_mamba2_takes_back_rejected_drafts(checkpoint):
    """vLLM counts accepted drafts only for hybrids, so its own kernels resume in a wrong state."""
    with started(checkpoint("mamba2"), speculative_config=NGRAM) as engine:
        engine.check(random_prompts(30, 5, 70), 60)
        engine.assert_drafts_were_accepted_and_rejected()
