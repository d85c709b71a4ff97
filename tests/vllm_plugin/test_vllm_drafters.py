"""Drafts from a model, whose own attention runs on hal with its lengths on the device."""

import gc
import weakref
from unittest.mock import patch

import checkpoints
import pytest
from engines import started
from tiny_models import random_prompts
from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu import cudagraph_utils

PROMPTS = random_prompts(5, 90, 1, 33)


@pytest.mark.parametrize(
    ("family", "ahead"), [("llama", False), ("gemma2", True), ("deepseek_v2", True)]
)
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, family, ahead):
    """Any fault in the drafter's cache would cost drafts, and show in no log-probability."""
    model = checkpoint(family)
    drafting = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 3}
    with started(model, speculative_config=drafting, async_scheduling=ahead) as engine:
        engine.check(PROMPTS, 21)
        drafted = engine.metric("spec_decode_num_draft_tokens")
        assert engine.metric("spec_decode_num_accepted_tokens") == drafted >= 60


def test_a_drafter_stays_right_after_its_drafts_are_rejected(checkpoint):
    """Sampling rejects drafts. The first draft of each step is still the model's best token."""
    model = checkpoint("llama")
    drafting = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 3}
    with started(model, speculative_config=drafting) as engine:
        with engine.recording_drafts() as drafts:
            [output] = engine.check(PROMPTS[:1], 40, temperature=0.7, seed=0)
        engine.assert_drafts_were_accepted_and_rejected()
        text = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        best = checkpoints.dense(model, text).argmax(1)
        verified = [past for past, _, count in engine.rows if count and past < len(text)]
        assert len(verified) > 10
        assert [step[0][0] for step in drafts[: len(verified)]] == [*best[verified]]


@pytest.mark.parametrize(
    ("family", "caching"), [("qwen3_next", False), ("qwen3_next", True), ("deepseek_v3", True)]
)
def test_a_models_own_prediction_layer(checkpoint, family, caching):
    """Scheduled ahead, the host does not know how many drafts the last step accepted."""
    model = checkpoints.with_prediction_layer(checkpoint(family))
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    with started(model, enable_prefix_caching=caching, **options) as engine:
        assert engine.runner.scheduler_config.async_scheduling
        engine.check(random_prompts(5, 90, 1, 2 * engine.block_size - 12), 24)
        engine.assert_drafts_were_accepted_and_rejected()


def test_a_hybrid_with_a_drafter_whose_pages_are_larger(checkpoint):
    """The drafter then has a cache group of its own."""
    drafting = {"method": "draft_model", "model": str(checkpoints.one_layer(checkpoint("llama")))}
    options = {"speculative_config": drafting | {"num_speculative_tokens": 3}}
    with started(checkpoint("granitemoehybrid"), enable_prefix_caching=True, **options) as engine:
        [prompt] = random_prompts(290)
        engine.check([*PROMPTS, prompt], 30)  # which fills the context
        assert engine.check([prompt], 9)[0].num_cached_tokens
        engine.assert_drafts_were_accepted_and_rejected()


def test_eagle(checkpoint):
    model = checkpoint("llama")
    drafting = {"method": "eagle", "model": str(checkpoints.eagle(model))}
    options = {"speculative_config": drafting | {"num_speculative_tokens": 3}}
    with started(model, enable_prefix_caching=True, **options) as engine:
        engine.check(PROMPTS, 24)
        assert engine.check(PROMPTS[1:2], 9)[0].num_cached_tokens
        engine.assert_drafts_were_accepted_and_rejected()


def drafted_by_llama(checkpoint):
    return {"method": "draft_model", "model": str(checkpoint("llama")), "num_speculative_tokens": 2}


def test_a_profiling_run_that_names_only_the_drafter(checkpoint):
    with started(checkpoint("mamba2"), speculative_config=drafted_by_llama(checkpoint)) as engine:
        engine.runner._dummy_run(8, is_profile=True, skip_eplb=True)
        assert engine.calls["mamba2"]


def test_the_cache_that_graphs_are_measured_on_is_freed_before_the_real_one_is_made(checkpoint):
    from vllm.v1.worker.cpu_worker import CPUWorker

    collect, storages = gc.collect, []

    def measure(worker, original=CPUWorker.determine_available_memory):
        runner = worker.model_runner
        runner.compilation_config.max_cudagraph_capture_size = 4
        with set_current_vllm_config(worker.vllm_config):
            cudagraph_utils._init_minimal_kv_cache_for_profiling(runner)
        storages.append(weakref.ref(runner.kv_caches[0].untyped_storage()))
        cudagraph_utils._teardown_profiling_state(runner)
        return original(worker)

    def allocate(worker, config, original=CPUWorker.initialize_from_config):
        collect()  # which `started` turns off
        assert [storage() for storage in storages] == [None]
        original(worker, config)

    hooks = {"determine_available_memory": measure, "initialize_from_config": allocate}
    options = {"speculative_config": drafted_by_llama(checkpoint), "enable_prefix_caching": True}
    with patch.multiple(CPUWorker, **hooks), started(checkpoint("nemotron_h"), **options) as engine:
        engine.check(random_prompts(5), 4)
