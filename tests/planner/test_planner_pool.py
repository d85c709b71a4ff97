"""The plan's figures for a pool, against a real one that is filled."""

import itertools

import pytest
import torch
from planner_configs import config

import hal

CONTEXT = 70


def filled(plan, memory):
    """How many sequences a pool takes, each brought to the full context a token at a time."""
    limits = hal.Limits(rows=1, tokens=1, context=CONTEXT)
    options = {name: plan.options[name] for name in ("dtype", "shared", "page_size")}
    pool = hal.Pool(hal.select("cpu").open(plan.layers, limits, **options), memory)
    for count in itertools.count():
        try:
            sequence = pool.admit([0], cache=False)
            for _ in range(CONTEXT):
                pool.plan([(sequence, [0])]).mark_run()
        except hal.OutOfCache:
            return count


@pytest.mark.parametrize("name", ["llama", "nemotron_h", "qwen3_next"])
def test_a_pool_holds_as_many_sequences_as_the_plan_says(name):
    plan = hal.plan_cache(config(name), driver="cpu", memory="256KiB", context=CONTEXT)
    assert filled(plan, "256KiB") == plan.report["pool"]["sequences"] > 2


@pytest.mark.parametrize("name", ["nemotron_h", "gemma4_text", "llama4_text"])
def test_the_memory_that_the_plan_asks_for_is_enough(name):
    plan = hal.plan_cache(config(name), driver="cpu", sequences=3, context=CONTEXT)
    assert filled(plan, plan.report["pool"]["memory"]) >= 3


def test_a_pool_frees_the_pages_of_a_finished_chunk():
    layers = {"attn": hal.Attention(heads=1, kv_heads=1, head_dim=8, chunk=64)}
    limits = hal.Limits(rows=1, tokens=64, context=256)
    pool = hal.Pool(hal.select("cpu").open(layers, limits, dtype=torch.float32), "1MiB")
    sequence, page = pool.admit([0], cache=False), 16 * 2 * 8 * 4
    for new, pages in (63, 4), (2, 1), (63, 0):
        pool.plan([(sequence, [0] * new)]).mark_run()
        assert pool.stats.pages == pages * page
