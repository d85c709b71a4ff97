"""State layers under speculation, prefix caching, preemption and offloading."""

import checkpoints
import pytest
from engines import NGRAM, started
from scenarios import CACHING, cached, hit_prefixes, preempt, reload_offloaded_blocks
from tiny_models import random_prompts

HYBRIDS = ["nemotron_h", "bailing", "qwen3_5_text"]
DEFAULT_CACHING = {"enable_prefix_caching": True}


@pytest.mark.parametrize("family", HYBRIDS)
def test_speculation(checkpoint, family):
    with started(checkpoint(family), speculative_config=NGRAM) as engine:
        engine.check(random_prompts(5, 130, 1, 33, 70), [40, 10, 20, 15, 12])
        engine.check(random_prompts(9, 60), 20, temperature=0.3, seed=0)
        engine.assert_drafts_were_accepted_and_rejected()
        engine.assert_batches_were_mixed_and_chunked()


@pytest.mark.parametrize("family", [*HYBRIDS, "mamba2"])
def test_prefix_caching(checkpoint, family):
    with started(checkpoint(family), **DEFAULT_CACHING) as engine:
        hit_prefixes(engine)


def test_a_checkpoint_is_a_snapshot_and_does_not_cut_the_chunk(checkpoint):
    with started(checkpoint("nemotron_h"), **DEFAULT_CACHING, max_num_batched_tokens=256) as engine:
        block = engine.block_size
        stem, tail = random_prompts(2 * block + 7, 5)
        engine.check([stem], 1)
        assert engine.rows == [(0, len(stem), 0)]
        assert engine.snapshots == [2 * block] * 2  # one for each state group
        assert cached(engine.check([stem + tail], 4)) == [2 * block]


@pytest.mark.parametrize("family", [*HYBRIDS, "mamba2", "kimi_linear", "lfm2"])
def test_speculation_with_prefix_caching(checkpoint, family):
    with started(checkpoint(family), speculative_config=NGRAM, **DEFAULT_CACHING) as engine:
        hit_prefixes(engine)
        engine.assert_drafts_were_accepted_and_rejected()


@pytest.mark.parametrize(("family", "ahead"), [("nemotron_h", True), ("mamba2", False)])
def test_drafts_straddle_a_block_in_every_way(checkpoint, family, ahead):
    """A block ends after 1, 2 or 3 of a step's 4 tokens, and 0 to 3 drafts are accepted."""
    options = {"speculative_config": NGRAM, "async_scheduling": ahead, **CACHING}
    with started(checkpoint(family), **options) as engine:
        block = engine.block_size
        ways = [(inside, right) for inside in (1, 2, 3) for right in range(4)]
        prompts = random_prompts(*(2 * block - inside for inside, _ in ways))
        for prompt, (_, right) in zip(prompts, ways):
            text = checkpoints.greedy(engine.model, prompt, 9)
            engine.llm.reset_prefix_cache()
            engine.forget()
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


def test_large_blocks_are_hit_in_parts_by_default(checkpoint):
    with started(checkpoint("nemotron_h-wide"), **DEFAULT_CACHING) as engine:
        stem, *tails = random_prompts(140, 1, 130)
        engine.check([stem], 4)
        assert engine.block_size == 256
        assert cached(engine.check([stem + tail for tail in tails], 4)) == [128, 128]


def test_vllms_own_delta_kernel_does_not_restrict_snapshots(checkpoint, monkeypatch):
    """On Hopper it picks FlashInfer's, which saves a state only whole blocks into a chunk."""
    layer = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
    monkeypatch.setattr(f"{layer}._resolve_gdn_prefill_backend", lambda _: ("auto", "flashinfer"))
    options = {"max_num_batched_tokens": 256, **DEFAULT_CACHING}
    with started(checkpoint("qwen3_5_text-wide"), **options) as engine:
        stem, tail = random_prompts(140, 5)
        engine.check([stem], 1)
        assert engine.block_size == 256
        assert (engine.rows, set(engine.snapshots)) == ([(0, 140, 0)], {128})
        assert cached(engine.check([stem + tail], 4)) == [128]


def test_offloaded_blocks_come_back(checkpoint):
    options = {"kv_offloading_size": 0.01, "speculative_config": NGRAM, **DEFAULT_CACHING}
    with started(checkpoint("nemotron_h"), **options) as engine:
        reload_offloaded_blocks(engine)


@pytest.mark.parametrize("caching", [{}, DEFAULT_CACHING], ids=["plain", "caching"])
def test_preempted_requests_resume(checkpoint, caching):
    with started(checkpoint("granitemoehybrid"), speculative_config=NGRAM, **caching) as engine:
        preempt(engine)


@pytest.mark.parametrize("family", [*HYBRIDS, "mamba2"])
def test_a_one_token_prompt_inherits_no_state(checkpoint, family):
    """An engine that takes it for a decode reads what the block held before."""
    with started(checkpoint(family), num_gpu_blocks_override=16) as engine:
        for _ in range(3):  # until every block has been used
            engine.generate(random_prompts(9, 20, 4, 7), 2)
        engine.check([[3]], 5)
        engine.poison_caches()
        engine.check([[3], [5, 6], [7]], 5)
