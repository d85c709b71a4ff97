"""Gemma 3 with the ranges that vLLM gives for images. No vision tower runs: a range is of text."""

from unittest.mock import PropertyMock, patch

import checkpoints
import torch
from engines import TOLERANCE, started
from tiny_models import load, random_prompts
from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model
from vllm.config import ModelConfig

FIRST, LAST = 3, 11


def dense(folder, tokens, first, last):
    with checkpoints._transformers_own_configs():
        model = load(folder, attn_implementation="eager")
    ids, positions = torch.tensor([tokens]), torch.arange(len(tokens))[None]
    masks = create_masks_for_vision_model(
        model.config,
        model.get_input_embeddings()(ids),
        None,
        None,
        positions,
        block_sequence_ids=torch.where((positions >= first) & (positions <= last), 0, -1),
    )
    with torch.no_grad():
        return model(ids, attention_mask=masks, use_cache=False).logits[0].log_softmax(-1)


def test_the_tokens_of_an_image_see_each_other(checkpoint):
    folder, prompts = checkpoint("gemma3_text"), random_prompts(14, 60)
    with (
        patch.object(ModelConfig, "is_mm_prefix_lm", PropertyMock(return_value=True)),
        patch(
            "vllm.v1.worker.gpu.model_states.default.compute_mm_prefix_ranges",
            return_value={0: [(FIRST, LAST)]},
        ),
        started(folder) as engine,
    ):
        engine.runner.model_state.mm_prefix_ranges = {}  # as for a model that takes images
        outputs = engine.generate(prompts, 6)
        engine.assert_batches_were_mixed_and_chunked()
    for prompt, output in zip(prompts, outputs, strict=True):
        answer = output.outputs[0]
        text = [*prompt, *answer.token_ids][:-1]
        actual = torch.tensor(
            [[top[token].logprob for token in range(16)] for top in answer.logprobs]
        )
        torch.testing.assert_close(
            actual, dense(folder, text, FIRST, LAST)[-6:], rtol=0, atol=TOLERANCE
        )
        assert (actual - dense(folder, text, 0, 0)[-6:]).abs().max() > 10 * TOLERANCE
