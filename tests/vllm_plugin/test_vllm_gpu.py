"""vLLM's defaults on a GPU: compiled, captured, scheduled ahead, and with prefix caching."""

import checkpoints
import pytest
import torch
from engines import NGRAM, TOP, started
from scenarios import cached, hit_prefixes, preempt, reload_offloaded_blocks
from tiny_models import random_prompts

pytestmark = pytest.mark.gpu

# vLLM's own kernels for experts multiply in TF32.
TOLERANCES = {"gpt_oss": 1e-2, "deepseek_v3": 1e-2, "kimi_linear": 1e-2}
FAMILIES = ["llama", "gpt_oss", "deepseek_v3", "nemotron_h", "bailing", "qwen3_5_text"]
DEFAULTS = {"enforce_eager": False, "enable_prefix_caching": None, "gpu_memory_utilization": 0.02}


@pytest.fixture(autouse=True)
def unchecked_and_without_fallbacks(monkeypatch):
    monkeypatch.delenv("HAL_CHECK")
    monkeypatch.setenv("HAL_FALLBACKS", "0")


@pytest.fixture(autouse=True)
def qwen3_5_in_float32(request, monkeypatch):
    """On CUDA, vLLM's norm between this model's layers takes only 16 bits."""

    def forward(norm, x, residual=None):
        total = x if residual is None else residual.add_(x)
        y = torch.rms_norm(total, total.shape[-1:], 1 + norm.weight, norm.variance_epsilon)
        return y if residual is None else (y, residual)

    if "qwen3_5" in request.node.name:
        monkeypatch.setattr("vllm.models.qwen3_5.nvidia.model.Qwen3_5RMSNorm.forward", forward)


def assert_defaults(engine):
    config = engine.runner.vllm_config
    assert config.compilation_config.cudagraph_mode.name == "FULL_AND_PIECEWISE"
    assert config.scheduler_config.async_scheduling and config.cache_config.enable_prefix_caching


def serve(engine):
    engine.check(random_prompts(5, 130, 1, 33), 40)
    engine.assert_batches_were_mixed_and_chunked()
    assert_defaults(engine)
    assert engine.llm.reset_prefix_cache()


@pytest.mark.parametrize("drafting", [None, NGRAM], ids=["plain", "drafts"])
@pytest.mark.parametrize("family", FAMILIES)
def test_prefix_hits_and_preemption(checkpoint, family, drafting):
    options = {"speculative_config": drafting, "tolerance": TOLERANCES.get(family)}
    with started(checkpoint(family), **DEFAULTS, **options) as engine:
        serve(engine)
        hit_prefixes(engine, keeps_generated=family != "gpt_oss")  # vLLM keeps few of its windows
        preempt(engine)
        if drafting:
            engine.assert_drafts_were_accepted_and_rejected()


@pytest.mark.parametrize("family", ["kimi_linear", "lfm2"])
def test_more_hybrids(checkpoint, family):
    options = {"speculative_config": NGRAM, "tolerance": TOLERANCES.get(family)}
    with started(checkpoint(family), **DEFAULTS, **options) as engine:
        serve(engine)
        hit_prefixes(engine)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "nemotron_h"])
def test_a_drafter_with_attention(checkpoint, family):
    model, drafting = checkpoint(family), {"method": "mtp", "num_speculative_tokens": 3}
    if family == "nemotron_h":
        drafting |= {"method": "draft_model", "model": str(checkpoint("llama"))}
    else:
        model = checkpoints.with_prediction_layer(model)
    tolerance = None if family == "nemotron_h" else 1e-2
    with started(model, **DEFAULTS, speculative_config=drafting, tolerance=tolerance) as engine:
        serve(engine)
        engine.assert_drafts_were_accepted_and_rejected()


def test_offloading(checkpoint):
    with started(checkpoint("nemotron_h"), **DEFAULTS, kv_offloading_size=0.01) as engine:
        reload_offloaded_blocks(engine)


@pytest.mark.parametrize("extensible", [True, False], ids=["extensible", "fixed"])
def test_a_cache_that_vllm_sizes_itself(checkpoint, extensible):
    """By default it commits memory only after capture, and warms up with every row in the null
    block. Otherwise it captures twice, first on a small cache."""
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.4}
    options |= {"speculative_config": NGRAM, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    options |= {"max_logprobs": TOP}  # vLLM warms up with 20, which is more than the vocabulary
    options |= {} if extensible else {"enable_extensible_kv_cache": False}
    with started(checkpoint("nemotron_h-wide"), **DEFAULTS | options) as engine:
        assert (engine.runner.extensible_kv_cache is not None) == extensible
        stem, *tails = random_prompts(140, 1, 30)
        engine.check([stem], 130)
        assert cached(engine.check([stem + tail for tail in tails], 20)) == [128, 128]
