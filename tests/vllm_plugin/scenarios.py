"""What an engine is put through, on a CPU and on a GPU alike."""

from tiny_models import random_prompts

# vLLM keeps few states unless told, and none from decode.
CACHING = {"enable_prefix_caching": True, "prefix_cache_retention_interval": None}


def cached(outputs):
    return [each.num_cached_tokens for each in outputs]


def hit_prefixes(engine, keeps_generated=True):
    """Fork at a block's end inside a prompt, and then at one that generation passed."""
    block = engine.block_size
    stem, *tails = random_prompts(2 * block - 9, 7, 60, 1)
    [first] = engine.check([stem], 24)
    forks = engine.check([stem[: block + 3] + tail for tail in tails], 12)
    assert cached([first, *forks]) == [0, block, block, block]
    answered = stem + list(first.outputs[0].token_ids)
    hits = cached(engine.check([answered, answered[: 2 * block + 1]], 12))
    assert hits == [2 * block if keeps_generated else block, 2 * block], hits


def preempt(engine):
    """Requests fill all of the blocks, and then each needs another."""
    with engine.with_blocks(2):
        engine.check(random_prompts(*[engine.block_size - 12] * 2), 22)
    assert engine.metric("num_preemptions")


def reload_offloaded_blocks(engine):
    """The device forgets a prompt, whose pages and state then come back from host memory."""
    stem, tail = random_prompts(2 * engine.block_size + 5, 9)
    engine.check([stem], 6)
    engine.check([tail], 6)  # during which the copies end
    assert engine.llm.reset_prefix_cache()
    engine.poison_caches()
    assert cached(engine.check([stem + tail], 12)) == [2 * engine.block_size]
    assert engine.metric("external_prefix_cache_hits") == 2 * engine.block_size
