"""With its shortcut, the scheduler decides exactly what vLLM's own does. No model runs here."""

import random
from collections import deque
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from engines import NGRAM, started
from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from hal.engines.vllm.blocks import whole_pages
from hal.engines.vllm.scheduler import ShortcutManager, make_scheduler

STEPS = 1500


def new_scheduler(core, blocks):
    own = core.scheduler
    return make_scheduler(
        vllm_config=core.vllm_config,
        kv_cache_config=replace(own.kv_cache_config, num_blocks=blocks),
        structured_output_manager=core.structured_output_manager,
        block_size=own.block_size,
        hash_block_size=own.kv_cache_manager.block_pool.hash_block_size,
    )


def sampled(scheduler, step, draw):
    """For each of the step's requests: nothing inside a prompt, else some drafts and a token."""
    tokens = []
    for name in step.num_scheduled_tokens:
        drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
        count = 0 if scheduler.requests[name].is_prefill_chunk else 1 + draw.randint(0, drafts)
        tokens.append(draw.choices(range(16), k=count))
    return ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=tokens)


def blocks_of(scheduler):
    """Every block's owners and hash, and the order in which they would be evicted."""
    pool = scheduler.kv_cache_manager.block_pool
    free = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
    return free, [(block.ref_cnt, block.block_hash) for block in pool.blocks]


def decisions(core, scheduler, seed):
    """Requests come, continue earlier texts, and are cancelled. Steps end one step late."""
    draw, requests, in_flight = random.Random(seed), [], deque()
    for number in range(STEPS):
        if draw.random() < 0.04 and len(scheduler.waiting) < 2:
            earlier = list(draw.choice(requests).all_token_ids) if requests else []
            prompt = earlier[: draw.randint(0, 280)] + draw.choices(
                range(16), k=draw.randint(1, 20)
            )
            sampling = SamplingParams(
                max_tokens=draw.randint(1, 315 - len(prompt)), ignore_eos=True
            )
            hasher = core.request_block_hasher
            requests.append(Request(str(number), prompt, sampling, None, block_hasher=hasher))
            scheduler.add_request(requests[-1])
        if draw.random() < 0.005 and scheduler.running:
            cancelled = draw.choice(scheduler.running)
            scheduler.finish_requests(cancelled.request_id, type(cancelled.status).FINISHED_ABORTED)
        step = scheduler.schedule()
        in_flight.append((step, sampled(scheduler, step, draw)))
        if len(in_flight) > core.vllm_config.scheduler_config.async_scheduling:
            scheduler.update_from_output(*in_flight.popleft())
        yield (
            step.num_scheduled_tokens,
            [(each.num_computed_tokens, each.block_ids) for each in step.scheduled_new_reqs],
            step.scheduled_cached_reqs.new_block_ids,
            step.kv_cache_block_copies,
            step.preempted_req_ids,
            blocks_of(scheduler),
        )


@pytest.mark.parametrize(
    ("family", "blocks", "options"),
    [
        ("nemotron_h-wide", 17, {"speculative_config": NGRAM}),
        ("nemotron_h", 22, {"prefix_cache_retention_interval": None, "async_scheduling": False}),
        ("nemotron_h", 14, {"enable_prefix_caching": False}),
        ("llama", 24, {"block_size": 16}),
    ],
    ids=["hits-inside-blocks", "dense-states", "uncached", "attention"],
)
def test_the_shortcut_changes_no_decision(checkpoint, family, blocks, options):
    options = {"enable_prefix_caching": True, "async_scheduling": True, **options}
    with started(checkpoint(family), **options) as engine:
        core = engine.llm.llm_engine.engine_core.engine_core
        assert type(core.scheduler.kv_cache_manager) is ShortcutManager
        preemptions = 0
        for seed in range(4):
            asked, made = [], []
            for kind in KVCacheManager, ShortcutManager:
                scheduler = new_scheduler(core, blocks)
                scheduler.kv_cache_manager.__class__ = kind
                groups = scheduler.kv_cache_manager.coordinator
                with patch.object(
                    groups, "allocate_new_blocks", wraps=groups.allocate_new_blocks
                ) as allocate:
                    made.append(list(decisions(core, scheduler, seed)))
                asked.append(allocate.call_count)
            for number, (theirs, ours) in enumerate(zip(*made)):
                assert ours == theirs, f"step {number} of seed {seed}"
            assert asked[1] < 0.6 * asked[0]
            preemptions += sum(len(step[4] or ()) for step in made[0])
        assert preemptions


def test_a_sliding_window_takes_no_shortcut(checkpoint):
    with started(checkpoint("gemma2")) as engine:
        core = engine.llm.llm_engine.engine_core.engine_core
        assert type(core.scheduler.kv_cache_manager) is KVCacheManager


def test_a_block_is_copied_once_and_in_one_run():
    memory = torch.zeros(2, 5, 8, 3, 4)  # layers, blocks, tokens, heads, columns
    pages = [layer.transpose(1, 2) for layer in memory]
    slots = [layer.view(torch.int8).flatten(1)[:, None, None, :100] for layer in memory]
    views = whole_pages([slots[0], *pages, slots[1]])
    assert [view.data_ptr() for view in views] == [layer.data_ptr() for layer in memory]
    assert all(view.is_contiguous() and view.nbytes == memory[0].nbytes for view in views)
