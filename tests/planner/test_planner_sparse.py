"""The caches of the models that choose or compress their keys."""

import pytest
import torch
from planner_configs import SPARSE, config
from test_planner_budget import CPU, allocated

import hal

V32 = config(
    "deepseek_v32",
    num_hidden_layers=61,
    num_attention_heads=128,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    index_n_heads=64,
    index_head_dim=128,
    index_topk=2048,
)
V4 = config(
    "deepseek_v4",
    num_attention_heads=64,
    head_dim=512,
    qk_rope_head_dim=64,
    sliding_window=128,
    index_head_dim=128,
    max_position_embeddings=4096,
)


def report(source, **options):
    return hal.plan_cache(source, driver=CPU, **options).report


@pytest.mark.parametrize(
    ("cache_dtype", "latent", "index_key"),
    [(None, 576 * 2, 128 * 2), ("bfloat16", 576 * 2, 128 * 2), ("fp8", 656, 132)],
)
def test_deepseek_v32_has_the_layouts_that_it_is_served_with(cache_dtype, latent, index_key):
    found = report(V32, cache_dtype=cache_dtype)
    assert found["kv_bytes_per_token"] == 61 * latent
    assert found["indexer_bytes_per_token"] == 61 * index_key


@pytest.mark.parametrize(
    ("cache_dtype", "entry", "index_key"),
    [(None, 512 * 2, 128 * 2), ("fp8", 448 + 32 + 64 * 2, 132)],
)
def test_deepseek_v4_keeps_one_entry_for_a_group(cache_dtype, entry, index_key):
    """Its layers have the ratios 0, 4, 128 and 4."""
    found = report(V4, cache_dtype=cache_dtype)
    assert found["kv_sliding_bytes_per_token"] == 4 * entry
    assert 0 <= found["kv_full_bytes_per_token"] - (2 * entry / 4 + entry / 128) < 1
    assert found["indexer_bytes_per_token"] == 2 * index_key / 4
    assert found["compressor_bytes_per_token"] == (2 * 2 * (512 + 128) + 512) * 2 * 2
    assert {group["window"] for group in found["groups"].values()} == {None, 128, 8}


def test_qwen4_keeps_whole_keys_and_one_index_key_for_a_group():
    found = report(config("qwen4_text"))
    assert found["kv_bytes_per_token"] == 2 * 2 * 16 * 2
    assert found["indexer_bytes_per_token"] == 20 * 2 / 4
    assert found["compressor_bytes_per_token"] == 20 * 2


def test_ranks_share_the_heads_and_each_keeps_a_whole_indexer():
    one, shared = (hal.plan_cache(V32, driver=CPU, tensor_parallel=n).layers for n in (1, 8))
    assert (shared["0.attn"].heads, shared["0.indexer"]) == (16, one["0.indexer"])


@pytest.mark.parametrize("name", sorted(SPARSE))
@pytest.mark.parametrize(
    "options", [{"memory": 1_000_003}, {"sequences": 3, "page_size": 256, "drafts": 5}], ids=str
)
def test_allocated_bytes_are_the_planned_ones(name, options):
    if "qwen" not in name and "memory" in options:
        options = options | {"cache_dtype": torch.float8_e4m3fn}
    plan = hal.plan_cache(config(name), driver=CPU, **options)
    found = plan.report
    runtime = CPU.open(plan.layers, hal.Limits(1, 8, 64, found["drafts"]), **plan.options)
    assert allocated(runtime) == (found["total_bytes"], found["cache_bytes"])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("deepseek_v32", {"cache_dtype": "int8"}, "cache_dtype is torch.int8"),
        ("qwen4_text", {"cache_dtype": "fp8"}, "only in the activations' dtype"),
        ("deepseek_v4", {"page_size": 16}, "page_size"),
    ],
)
def test_a_cache_that_no_kernel_reads_is_refused(name, options, cause):
    with pytest.raises(hal.HalError, match=cause):
        report(config(name), **options)
