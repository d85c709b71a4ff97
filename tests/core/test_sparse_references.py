"""The references for long contexts, pinned by literal values and by torch's own operators."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import hal
from hal.ops.records import BLOCK_SCALED, Record, quantise, rounded

FP8 = torch.float8_e4m3fn
LIMITS = hal.Limits(rows=1, tokens=8, context=512)
V32 = hal.SparseAttention(128, 1, 576, 512, top_k=8, shared_kv=True, cache_dtype=FP8, rope_dim=64)


@pytest.fixture
def normal():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


def test_the_indexer_by_hand():
    """The scores of the last token are 2·relu(k) - relu(-k): 2, -3, 6, 0, 2."""
    k = torch.tensor([1.0, -3, 3, 0, 1])[:, None]
    q, weights = torch.tensor([[1.0], [-1]]).expand(5, 2, 1), torch.tensor([2.0, -1]).expand(5, 2)
    spec = hal.Indexer(heads=2, head_dim=1, top_k=2)
    assert spec.scores(q, k, weights)[-1].tolist() == [2, -3, 6, 0, 2]
    assert spec.reference(q, k, weights).tolist() == [[0, -1], [0, 1], [0, 2], [0, 2], [0, 2]]
    in_pairs = replace(spec, top_k=1, ratio=2)  # whose keys are -3 and 0
    assert in_pairs.reference(q, k, weights).flatten().tolist() == [-1, 0, 0, 1, 1]


@pytest.mark.parametrize("ratio", [1, 3])
def test_chosen_entries_are_a_mask_on_sdpa(normal, ratio):
    q, k, v = normal(4, 6, 8), normal(20, 2, 8), normal(20, 2, 5)
    indices = torch.tensor([[4, 0, -1], [-1, 2, -5], [1, 5, 3], [5, 4, 0]], dtype=torch.int32)
    mask = (indices[:, :, None] == torch.arange(20 // ratio)).any(1)
    heads_first = (x.transpose(0, 1) for x in (q, k[ratio - 1 :: ratio], v[ratio - 1 :: ratio]))
    want = F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)
    spec = hal.SparseAttention(6, 2, 8, value_dim=5, top_k=3, ratio=ratio)
    assert_close(spec.reference(q, k, v, indices=indices)[0], want)


@pytest.mark.parametrize("window", [None, 4])
def test_without_a_selection_it_is_dense_attention(normal, window):
    q, k, sinks = normal(9, 3, 8), normal(9, 1, 8), normal(3)
    options = {"value_dim": 6, "window": window, "sinks": True}
    want = hal.Attention(3, 1, 8, **options).reference(q, k, k[..., :6], sinks=sinks)
    got = hal.SparseAttention(3, 1, 8, shared_kv=True, **options).reference(q, k, sinks=sinks)
    assert_close(got, want)


def test_the_compressor_by_hand():
    x = torch.tensor([[1.0, 10], [3, 30], [5, 50], [7, 70], [9, 90]])
    mean = hal.Compressor(channels=2, ratio=2, gated=False).reference(x)
    assert mean.tolist() == [[0, 0], [2, 20], [0, 0], [6, 60], [0, 0]]
    bias = torch.tensor([[0, 0], [math.log(3), math.log(3)]])  # weights of 1 and 3
    pooled = hal.Compressor(channels=1, ratio=2, overlap=True).reference(x, x * 0, bias)
    want = [0, (10 + 3 * 30) / 4, 0, (1 + 3 * 3 + 50 + 3 * 70) / 8, 0]
    assert pooled.flatten().tolist() == pytest.approx(want)


def test_a_reference_refuses_the_arguments_that_a_call_would():
    x, indices = torch.ones(2, 1, 4), torch.zeros(2, 1, dtype=torch.int32)
    grouped, pool = hal.SparseAttention(1, 1, 4), hal.Compressor(channels=4, ratio=2)
    for spec, inputs, named, cause in [
        (replace(grouped, top_k=1), (x, x, x), {}, "top_k is 1"),
        (grouped, (x, x, x), {"indices": indices}, "top_k is None"),
        (grouped, (x, x), {}, "shared_kv, which is False"),
        (replace(grouped, shared_kv=True), (x, x, x), {}, "shared_kv, which is True"),
        (pool, (x[:, 0],), {}, "gated=True"),
        (replace(pool, gated=False), (x[:, 0], x[:, 0]), {}, "gated=False"),
    ]:
        with pytest.raises(hal.HalError, match=cause):
            spec.reference(*inputs, **named)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=4, max_size=4),
    st.sampled_from(BLOCK_SCALED),
)
def test_scales_from_bits_are_those_from_logarithms(block, dtype):
    values, scales = quantise(torch.tensor([block]), dtype)
    assert torch.equal(values.double() * scales.double(), rounded(torch.tensor([block]), dtype, 4))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(value):
    record, vector = Record(8, 4, 2, FP8, torch.bfloat16), torch.ones(10)
    vector[5] = value
    back = record.unpack(record.pack(vector))
    assert back.isnan().tolist() == [False] * 4 + [True] * 4 + [False] * 2


def test_the_largest_float16_stays_finite_in_an_8_bit_cache():
    spec = hal.SparseAttention(1, 1, 16, shared_kv=True, cache_dtype=FP8, scale_block=16)
    runtime = hal.select("cpu").open({"a": spec}, LIMITS, dtype=torch.float16, num_pages=1)
    k = torch.tensor([65504, -65504], dtype=torch.float16).repeat(1, 1, 8)
    step = runtime.plan(hal.Batch(past=[0], new=[1], pages=[[0]]))
    assert torch.equal(step.sparse_attention("a", torch.zeros_like(k), k), k)


def test_the_8_bit_caches_have_the_sizes_that_deepseek_serves():
    def token_bytes(spec):
        parts = hal.select("cpu").layout(spec, LIMITS, torch.bfloat16, 64)
        return sum(part.bytes for part in parts.values()) / 64

    assert token_bytes(V32) == 656
    assert token_bytes(hal.Indexer(64, 128, top_k=2048, cache_dtype=FP8)) == 132


@pytest.mark.parametrize(
    "owner, reader, cause",
    [
        (V32, replace(V32, scale_block=256), "blocks of 128.* blocks of 256"),
        (V32, replace(V32, cache_dtype=torch.float8_e4m3fnuz), "e4m3fnuz"),
        (hal.Indexer(2, 16, 4, ratio=2), hal.Indexer(2, 16, 4, ratio=4), "cannot share"),
        (hal.Compressor(8, 4), hal.Compressor(8, 4), "its own inputs"),
    ],
)
def test_a_cache_is_not_shared_with_a_layer_that_would_misread_it(owner, reader, cause):
    with pytest.raises(hal.HalError, match=cause):
        hal.select("cpu").open(
            {"a": owner, "b": reader}, LIMITS, dtype=torch.bfloat16, shared={"b": "a"}
        )
