"""The GPU path, as far as a CPU can take it: the cuda driver's Triton kernels, interpreted."""

import checkpoints
import pytest
from engines import NGRAM, started
from graphs import emulated_graphs
from tiny_models import random_prompts


@pytest.fixture(autouse=True)
def triton_only(monkeypatch):
    monkeypatch.setenv("HAL_DRIVER", "cuda")
    monkeypatch.setenv("HAL_FALLBACKS", "0")
    monkeypatch.delenv("HAL_CHECK")  # with which hal would read the lengths back


@pytest.mark.parametrize("family", ["nemotron_h", "bailing", "qwen3_5_text"])
def test_triton_kernels_on_strided_and_aliased_caches(checkpoint, family):
    options = {"enable_prefix_caching": True, "speculative_config": NGRAM}
    with started(checkpoint(family), max_num_batched_tokens=160, **options) as engine:
        assert engine.runtime.driver.emulated and "triton-" in engine.runtime.explain()
        caches = engine.runtime.caches.values()
        assert not any(part.is_contiguous() for cache in caches for part in cache.values())
        starts = [min(part.data_ptr() for part in cache.values()) for cache in caches]
        assert len(set(starts)) < len(starts)  # a page of one layer is a slot of another
        engine.assert_caches_are_vllms()

        short, long = random_prompts(3, engine.block_size + 5)
        engine.check([short, long], [4, 2])
        assert engine.snapshots
        fork = [*long[:-2], 1]
        with engine.drafting(checkpoints.greedy(engine.model, fork, 9), right=2):
            assert engine.check([fork], 7)[0].num_cached_tokens == engine.block_size
        engine.assert_drafts_were_accepted_and_rejected()


def replayed(manager):
    """The counts of tokens whose graphs were replayed."""
    assert all(graph.launches for graph in manager.graphs.values())
    return {batch.num_tokens for batch, graph in manager.graphs.items() if graph.replays}


@pytest.mark.parametrize("family", ["nemotron_h", "bailing"])
def test_graphs_serve_padded_batches(checkpoint, family):
    with (
        emulated_graphs([2, 4]) as options,
        started(checkpoint(family), enable_prefix_caching=True, **options) as engine,
    ):
        engine.runner.capture_model()
        engine.forget()
        engine.check(random_prompts(1, engine.block_size - 2, 7), [3, 7, 5])
        decodes = [len(batch) for batch in engine.batches if all(row[1] == 1 for row in batch)]
        assert set(decodes) == {1, 2, 3}
        assert replayed(engine.runner.cudagraph_manager) == {2, 4}


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_graphs_draft_and_verify_across_a_blocks_end(checkpoint, method):
    """A fault in the drafter's graphs would only cost drafts, so they are compared with eager's."""
    drafting = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        model = checkpoints.with_prediction_layer(checkpoint("qwen3_next"))
    else:
        model = checkpoint("nemotron_h")
        drafting["model"] = str(checkpoints.one_layer(checkpoint("llama")))
    options = {"speculative_config": drafting, "enable_prefix_caching": True, "max_num_seqs": 2}

    def drafts(engine):
        with engine.recording_drafts() as proposed:
            engine.check(random_prompts(engine.block_size - 3, 7), [7, 3])
        return proposed

    with started(model, **options) as engine:
        expected = drafts(engine)
    with emulated_graphs([6, 8]) as graphs, started(model, **options, **graphs) as engine:
        engine.runner.capture_model()
        assert drafts(engine) == expected
        drafter = engine.runner.speculator
        assert replayed(engine.runner.cudagraph_manager)
        assert replayed(drafter.prefill_cudagraph_manager)
        assert replayed(drafter.decode_cudagraph_manager)


def test_no_whole_graph_is_captured_while_hal_checks_slots(checkpoint, monkeypatch):
    monkeypatch.setenv("HAL_CHECK", "1")
    with emulated_graphs([2]) as options, started(checkpoint("llama"), **options) as engine:
        assert not engine.runner.cudagraph_manager.needs_capture()
