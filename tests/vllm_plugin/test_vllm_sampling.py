"""The samplers that stand in for vLLM's C++ and Triton ones on a CPU."""

import checkpoints
import pytest
import torch
from engines import NGRAM, started
from tiny_models import random_prompts

DRAWS = 1500


@pytest.mark.parametrize("drafter", [None, "ngram", "draft_model"])
def test_sampling_follows_the_models_distribution(checkpoint, drafter):
    """Over the first two tokens. With a drafter, the second is a draft or its replacement."""
    model, prompt = checkpoint("llama"), list(range(16))
    other = {"model": str(checkpoints.one_layer(model)), "draft_sample_method": "probabilistic"}
    drafting = drafter and (NGRAM if drafter == "ngram" else other | {"method": drafter})
    drafting = drafting and drafting | {"num_speculative_tokens": 1}
    sizes = {"max_num_seqs": 64, "max_num_batched_tokens": 1024}
    with started(model, speculative_config=drafting, **sizes) as engine:
        outputs = engine.generate([prompt] * DRAWS, 3, temperature=1.0, logprobs=None)
        if drafter:
            engine.assert_drafts_were_accepted_and_rejected()
    drawn = torch.tensor([each.outputs[0].token_ids[:2] for each in outputs])
    first = checkpoints.dense(model, prompt)[-1].exp()
    second = first @ torch.stack([checkpoints.dense(model, [*prompt, t])[-1].exp() for t in prompt])
    for tokens, chances in zip(drawn.T, (first, second)):
        counts, expected = tokens.bincount(minlength=16), chances * DRAWS
        assert ((counts - expected).abs() < 4.5 * expected.sqrt() + 1).all()


@pytest.mark.parametrize("drafting", [None, NGRAM], ids=["plain", "ngram"])
def test_every_sampling_option_runs(checkpoint, drafting):
    with started(checkpoint("llama"), speculative_config=drafting) as engine:
        penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2}
        engine.check(random_prompts(9, 70), 20, temperature=0.9, top_p=0.8, **penalties)
        [output] = engine.check(random_prompts(30), 20, temperature=2.0, top_k=2)
        answer = output.outputs[0]
        assert {top[token].rank for token, top in zip(answer.token_ids, answer.logprobs)} == {1, 2}


def test_a_seed_gives_one_answer_however_its_prompt_is_cut(checkpoint):
    answers = []
    for chunk in 24, 128:
        with started(checkpoint("llama"), max_num_batched_tokens=chunk) as engine:
            [output] = engine.generate(random_prompts(70), 12, temperature=2.0, seed=7)
            answers.append(output.outputs[0].token_ids)
    assert answers[0] == answers[1]
