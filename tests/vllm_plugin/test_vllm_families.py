"""Each family, in batches that mix decode with prefill and cut prompts into chunks."""

from types import SimpleNamespace

import checkpoints
import pytest
import torch
from engines import NGRAM, TOLERANCE, error, started
from tiny_models import assert_matches_in_half_precision, random_prompts
from transformers.models.llama import modeling_llama

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The calls that one forward pass makes on hal.
FAMILIES = {
    "gemma2": {"attention": 2},
    "gemma4_text": {"attention": 4},
    "gpt_oss": {"attention": 2},
    "llama4_text": {"attention": 2},
    "deepseek_v3": {"latent_attention": 2},
    "mamba2": {"causal_conv": 2, "mamba2": 2},
    "granitemoehybrid": {"causal_conv": 1, "mamba2": 1, "attention": 1},
    "nemotron_h": {"causal_conv": 2, "mamba2": 2, "attention": 1},
    "falcon_h1": {"causal_conv": 2, "mamba2": 2, "attention": 2},
    "bailing": {"linear_attention": 2, "latent_attention": 1},
    "qwen3_next": {"causal_conv": 1, "gated_delta": 1, "attention": 1},
    "qwen3_5_text": {"causal_conv": 1, "gated_delta": 1, "attention": 1},
    "kimi_linear": {"causal_conv": 1, "gated_delta": 1, "latent_attention": 1},
    "lfm2": {"causal_conv": 1, "attention": 1},
}


def assert_hal_ran(engine, calls):
    assert engine.calls == {name: count * len(engine.batches) for name, count in calls.items()}
    engine.assert_batches_were_mixed_and_chunked()
    engine.assert_caches_are_vllms()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_dense_forward(checkpoint, family):
    with started(checkpoint(family)) as engine:
        prompts = random_prompts(5, 130, 1, 33, 2, 70, 17)
        engine.check(prompts, [40, 9, 21, 3, 12, 6, 25], prompt_logprobs=16)
        assert_hal_ran(engine, FAMILIES[family])


@pytest.mark.hub
def test_smollm2_matches_transformers():
    options = {"skip_tokenizer_init": False, "kv_cache_memory_bytes": 1 << 26, "block_size": 16}
    with started(SMOL, enable_prefix_caching=True, **options) as engine:
        tokenizer = engine.llm.get_tokenizer()
        questions = "What is the capital of France?", "Name a cheese. " * 12, "Hi"
        chats = [[{"role": "user", "content": question}] for question in questions]
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        outputs = engine.check(prompts, [10, 4, 6])
        assert "Paris" in tokenizer.decode(outputs[0].outputs[0].token_ids)
        assert outputs[2].num_cached_tokens  # the system prompt
        assert_hal_ran(engine, {"attention": 30})


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {}), ("gemma2", {"disable_hybrid_kv_cache_manager": True}), ("deepseek_v3", {})],
    ids=["windows-apart", "windows-together", "mla"],
)
def test_attention_with_drafts_and_shared_pages(checkpoint, family, options):
    options = {"enable_prefix_caching": True, "speculative_config": NGRAM, **options}
    with started(checkpoint(family), **options) as engine:
        stem, *tails = random_prompts(70, 1, 9, 50)
        outputs = engine.check([stem + tail for tail in tails], 30)
        assert [each.num_cached_tokens for each in outputs] == [0, 64, 64]
        engine.assert_drafts_were_accepted_and_rejected()


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_every_stride_order_of_a_cache(checkpoint, monkeypatch, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    with started(checkpoint("llama")) as engine:
        engine.check(random_prompts(5, 70), 8)
        engine.assert_caches_are_vllms()
        [first, second] = (parts["k"] for parts in engine.runtime.caches.values())
        steps = dict(zip("BNHC", first.stride()), L=second.storage_offset())
        assert "".join(sorted(steps, key=steps.get, reverse=True)) == layout


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoehybrid", "qwen3_next"])
def test_bfloat16(checkpoint, family):
    with started(checkpoint(family), dtype="bfloat16", speculative_config=NGRAM) as engine:
        prompts = random_prompts(5, 70, 1)
        answers = [each.outputs[0] for each in engine.generate(prompts, 12)]
        completions = [
            SimpleNamespace(
                tokens=list(each.token_ids),
                logprobs=[top[token].logprob for token, top in zip(each.token_ids, each.logprobs)],
            )
            for each in answers
        ]
        assert_matches_in_half_precision(engine.model, prompts, completions, torch.bfloat16)


def test_an_fp8_cache_uses_the_layers_scales(checkpoint, monkeypatch):
    """The dense forward rounds its keys and values in the same way, and is far off without."""
    model, scales = checkpoints.one_layer(checkpoint("llama")), (0.25, 4.0)
    with started(model, kv_cache_dtype="fp8") as engine:
        [layer] = engine.runner.model_state.layers.values()
        layer._k_scale.fill_(scales[0]), layer._v_scale.fill_(scales[1])
        [output] = engine.generate(random_prompts(60), 12)
        assert error(model, output) > 100 * TOLERANCE

        def rounded(
            module, q, k, v, *others, attend=modeling_llama.eager_attention_forward, **named
        ):
            k, v = ((x / s).to(torch.float8_e4m3fn).float() * s for x, s in zip((k, v), scales))
            return attend(module, q, k, v, *others, **named)

        monkeypatch.setattr(modeling_llama, "eager_attention_forward", rounded)
        assert error(model, output) <= TOLERANCE
