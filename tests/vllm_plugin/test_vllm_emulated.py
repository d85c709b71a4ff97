"""The GPU path, as far as a CPU can take it: the cuda driver's Triton kernels, interpreted."""

import checkpoints
import pytest
from engines import NGRAM, started
from graphs import Graphs
from tiny_models import random_prompts
from vllm.config import set_current_vllm_config


@pytest.fixture(autouse=True)
def triton_only(monkeypatch):
    monkeypatch.setenv("HAL_DRIVER", "cuda")
    monkeypatch.setenv("HAL_FALLBACKS", "0")


@pytest.mark.parametrize("family", ["granitemoehybrid", "bailing", "qwen3_next"])
def test_triton_kernels_on_strided_and_aliased_caches(checkpoint, family):
    options = {"enable_prefix_caching": True, "speculative_config": NGRAM}
    with started(checkpoint(family), max_num_batched_tokens=24, **options) as engine:
        assert engine.runtime.driver.emulated and "triton-" in engine.runtime.explain()
        caches = engine.runtime.caches.values()
        assert not any(part.is_contiguous() for cache in caches for part in cache.values())
        starts = [min(part.data_ptr() for part in cache.values()) for cache in caches]
        assert len(set(starts)) < len(starts)  # a page of one layer is a slot of another
        engine.assert_caches_are_vllms()

        short, long = random_prompts(3, engine.block_size + 5)
        engine.check([short, long], [4, 2])
        fork = [*long[:-2], 1]
        with engine.drafting(checkpoints.greedy(engine.model, fork, 9), right=2):
            assert engine.check([fork], 7)[0].num_cached_tokens == engine.block_size
        engine.assert_batches_were_mixed_and_chunked()
        engine.assert_drafts_were_accepted_and_rejected()


def measure_memory(runner):
    """As on a GPU: a run without caches, one on throwaway caches, and then the real ones."""
    real = runner.kv_cache_config
    runner.compilation_config.max_cudagraph_capture_size = 4
    with set_current_vllm_config(runner.vllm_config):
        runner._cleanup_profiling_kv_cache()
        runner.profile_run()
        runner._init_minimal_kv_cache_for_profiling()
        runner.check_layers()
        runner._cleanup_profiling_kv_cache()
        runner.initialize_kv_cache(real)


@pytest.mark.parametrize("family", ["nemotron_h", "bailing"])
def test_graphs_serve_padded_batches(checkpoint, monkeypatch, family):
    monkeypatch.delenv("HAL_CHECK")
    with started(checkpoint(family), enable_prefix_caching=True) as engine:
        measure_memory(engine.runner)
        graphs = Graphs(engine.runner, [2, 4, 48])
        assert all(graph.launches for graph in graphs.graphs.values())
        engine.batches.clear()
        engine.check(random_prompts(1, engine.block_size - 2, 7), [3, 7, 5])
        decodes = [len(batch) for batch in engine.batches if all(row[1] == 1 for row in batch)]
        assert set(decodes) == {1, 2, 3}
        assert graphs.replays == [2 if rows <= 2 else 4 for rows in decodes]
        tokens = sum(new for _, new, _ in engine.rows)
        assert sum(graphs.eager) > tokens - sum(decodes)  # prefill was padded too


def test_graphs_verify_drafts_with_lengths_on_the_device(checkpoint, monkeypatch):
    monkeypatch.delenv("HAL_CHECK")
    model = checkpoint("nemotron_h")
    drafter = checkpoints.one_layer(checkpoint("llama"))
    drafting = {"method": "draft_model", "model": str(drafter), "num_speculative_tokens": 1}
    drafting["draft_sample_method"] = "probabilistic"  # so that a hot sampler accepts many
    with started(model, speculative_config=drafting, ahead=True) as engine:
        graphs = Graphs(engine.runner, [4, 8])
        engine.check(random_prompts(1, 20, 7), [6, 14, 10], temperature=2.0)
        assert engine.on_device and set(graphs.replays) == {4, 8}
        engine.assert_drafts_were_accepted_and_rejected()


def test_no_whole_graph_is_captured_while_hal_checks_slots(checkpoint):
    with started(checkpoint("llama")) as engine:
        assert Graphs(engine.runner, [2]).graphs == {}
