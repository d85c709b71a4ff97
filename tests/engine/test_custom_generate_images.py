"""Images in the prompts of `custom_generate`, against one uncached forward of each row alone."""

import pytest
import torch
from test_custom_generate import WITH_LOGITS, on_hal, padded
from tiny_models import CONFIGS, load, random_prompts, saved

import hal

IMAGE = 15
WIDE = {"use_bidirectional_attention": "vision", "sliding_window": 3}  # narrower than an image


def gemma3(count):
    return {"pixel_values": torch.randn(count, 3, 8, 8)}


def gemma4(count):
    grid = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(count, -1, -1)
    return {"pixel_values": torch.rand(count, 16, 12), "image_position_ids": grid}


def mistral3(count):
    return {
        "pixel_values": torch.randn(count, 3, 16, 16),
        "image_sizes": torch.full((count, 2), 16),
    }


def qwen3_5(count):
    grid = torch.tensor([[1, 4, 4]] * count)
    return {"pixel_values": torch.randn(count * 16, 96), "image_grid_thw": grid}


# Each: what makes images of four tokens, the name of the tokens' types, and the config's changes.
FAMILIES = {
    "gemma3": (gemma3, "token_type_ids", {"image_token_index": IMAGE}),
    "gemma4": (
        gemma4,
        "mm_token_type_ids",
        {"image_token_id": IMAGE, "text_config": CONFIGS["gemma4"]["text_config"] | WIDE},
    ),
    "mistral3": (mistral3, None, {"image_token_index": IMAGE}),
    "llama4": (gemma3, None, {"image_token_index": IMAGE}),
    "qwen3_5": (qwen3_5, "mm_token_type_ids", {"image_token_id": IMAGE}),
}


@pytest.fixture
def model(tmp_path_factory, monkeypatch, name):
    monkeypatch.setitem(CONFIGS, f"{name}-images", CONFIGS[name] | FAMILIES[name][2])
    return load(saved(tmp_path_factory, f"{name}-images"), attn_implementation="eager")


def with_types(name, inputs):
    key = FAMILIES[name][1]
    return inputs | ({key: (inputs["input_ids"] == IMAGE).long()} if key else {})


def images(name, count):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return FAMILIES[name][0](count)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", FAMILIES)
def test_images_match_one_forward(model, name, rows):
    """A batch is prefilled in chunks, and one prompt also has drafts."""
    a, b, c = ([token % IMAGE for token in each] for each in random_prompts(25, 3, 9))
    image = [IMAGE] * 4
    prompts = [a + image + b + image + c, c, b + image + b][:rows]
    counts = [each.count(IMAGE) // 4 for each in prompts]
    pixels = images(name, sum(counts))
    options = {"prefill_chunk_size": 7, "suppress_tokens": [IMAGE], "max_new_tokens": 12}
    options |= {"prompt_lookup_num_tokens": 3} if rows == 1 else {}
    output = on_hal(model, **with_types(name, padded(prompts)), **pixels, **WITH_LOGITS, **options)

    logprobs = torch.stack(output.logits, dim=1).log_softmax(-1)
    for row, prompt in enumerate(prompts):
        ids = torch.tensor([prompt + output.sequences[row, -12:-1].tolist()])
        first, last = sum(counts[:row]), sum(counts[: row + 1])
        own = {
            key: values.unflatten(0, (sum(counts), -1))[first:last].flatten(0, 1)
            for key, values in (pixels if counts[row] else {}).items()
        }
        inputs = with_types(name, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        model.base_model.rope_deltas = None  # Qwen keeps the last batch's
        with torch.no_grad():
            expected = model(**inputs, **own, use_cache=False).logits[0, -12:].log_softmax(-1)
        torch.testing.assert_close(logprobs[row], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_the_ranges_matter(model, name, monkeypatch):
    inputs = with_types(name, padded([[1, *[IMAGE] * 4, 2]])) | images(name, 1)
    both_ways = on_hal(model, **inputs, **WITH_LOGITS, max_new_tokens=1).logits[0]
    plan = hal.Pool.plan
    monkeypatch.setattr(hal.Pool, "plan", lambda pool, rows, bidirectional: plan(pool, rows))
    causal = on_hal(model, **inputs, **WITH_LOGITS, max_new_tokens=1).logits[0]
    assert (both_ways - causal).abs().max() > 1e-3
