"""torch.compile. hal's calls stay inside vLLM's custom operators, and so outside its graphs."""

import pytest
import torch
from engines import NGRAM, started
from tiny_models import random_prompts


@pytest.mark.parametrize(
    ("family", "backend"),
    [("nemotron_h", "inductor"), ("bailing", "eager"), ("qwen3_next", "eager")],
)
def test_a_compiled_hybrid(checkpoint, monkeypatch, family, backend):
    """Every mixer is traced. Inductor, which takes long, compiles one model."""
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1" if backend == "eager" else "0")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    torch.compiler.reset()
    options = {"enable_prefix_caching": True, "speculative_config": NGRAM}
    with started(checkpoint(family), enforce_eager=False, **options) as engine:
        engine.check(random_prompts(5, 130, 1, 33), 12)
        engine.assert_batches_were_mixed_and_chunked()
        engine.assert_drafts_were_accepted_and_rejected()
        assert engine.runner.compilation_config.backend == backend
        inner = engine.runner.get_model().model
        assert inner.compiled or inner.aot_compiled_fn
