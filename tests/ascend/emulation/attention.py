"""The fused attention operator on a CPU, with the routes and checks of its source for A2 and A3.

The source is attention/fused_infer_attention_score in CANN's ops-transformer. Each check names the
function there that makes it. One that says "docstring" is stated only in the wheel's.
"""

import itertools
import math

import torch

from .operators import HALVES, LIBRARY, cpu_kernel, read_blocks

TRIANGLE = torch.ones(2048, 2048, dtype=torch.int8).triu(1).view(torch.int64)
WORKSPACE_BYTES = 64  # for each token
UNBOUNDED = 2**31 - 1
HIDDEN = -3e38  # what the mask adds to a score


def differences(ends):
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def takes_split_fuse(layout, sizes, rope, cache):
    """CheckSpecConditions. `cache` is None without a block table."""
    equal = sizes[0] == sizes[1] <= 256
    plain = cache is None or (cache.dim() == 3 and cache.shape[1] <= 512)
    return layout == "TND" and not rope and equal and plain


def check_general_route(query, sizes, kv_heads, queries, sparse_mode, rope):
    """CheckFeatureLayout, CheckFeatureHeadDim and CheckFeatureAxisInfo."""
    if rope:
        assert sizes == (512, 512) and rope == 64 and kv_heads == 1
        assert query.shape[-2] in (1, 2, 4, 8, 16, 32, 64, 128)  # docstring, as are the next two
        assert min(queries) >= 1 and max(queries) <= 16
        assert sparse_mode == (0 if max(queries) == 1 else 3)
    elif sizes[0] != sizes[1]:
        assert sizes == (192, 128), f"head sizes {sizes}"
    elif query.dim() == 3:
        assert sizes[0] in (64, 128, 192), f"head size {sizes[0]} in TND"
    else:
        assert sizes[0] <= 512 and (max(queries) == 1 or sizes[0] % 16 == 0)


def check_int8(query, key, value, scales, paged):
    """RouteToFia sends it to the incremental kernel: CheckKVAntiQuantParaShapeLegal."""
    assert query.dim() == 4, "TND takes no quantised cache in this layout"
    assert paged and query.shape[1] == 1, "a paged int8 cache serves one query a request"
    assert key.shape == value.shape and key.shape[1] % 32 == query.shape[-1] % 32 == 0
    assert all(scale.shape == (1,) and scale.dtype == query.dtype for scale in scales)


def check_table(table, cache, block_size, lengths):
    """CheckFeatureBlockSize. Block numbers are not checked, so a wrong one reads stray memory."""
    assert block_size == cache.shape[1] and block_size % 16 == 0 and block_size <= 1024
    assert cache.numel() < 2**31 and cache[0, 0].numel() <= 65535  # docstring
    assert table.dtype == torch.int32 and table.dim() == 2 and len(table) == len(lengths)
    assert table.min() >= 0 and table.max() < len(cache) and min(lengths) >= 1


def band(sparse_mode, pre_tokens, next_tokens):
    """GetPreNextToken: how many keys before and after its own a query sees."""
    return {0: (UNBOUNDED, UNBOUNDED), 3: (UNBOUNDED, 0), 4: (pre_tokens, next_tokens)}[sparse_mode]


def attend(q, k, v, scale, before, after):
    """A hidden key is loaded and multiplied like any other, so its NaN reaches the result.

    The split-fuse kernel starts at the tile of 512 keys that holds the band's start, and the
    general one may start at the first key. This always does the latter.
    """
    grouped = q.float().unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qngd,knd->qngk", grouped, k.float()) * scale
    if (before, after) != (UNBOUNDED, UNBOUNDED):
        assert len(q) <= len(k), "the mask is aligned to the last key only if each query has one"
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        scores += ((ahead > after) | (ahead < -before))[:, None, None] * HIDDEN
    out = torch.einsum("qngk,knd->qngd", scores.softmax(-1), v.float())
    return out.flatten(1, 2), scores.logsumexp(-1).flatten(1)


def without_keys(q, width, split_fuse):
    """The LSE is PLUS infinity. The general route's output is not known."""
    out = torch.full((*q.shape[:2], width), 0.0 if split_fuse else math.nan)
    return out, torch.full(q.shape[:2], math.inf)


def count_queries(query, layout, lengths, keys):
    """CheckFeatureActualSeqLensQData."""
    assert len(lengths) == len(keys) and query.dim() == {"TND": 3, "BSND": 4}[layout]
    if layout == "TND":
        assert lengths[-1] == len(query) and min(differences(lengths)) >= 0
        assert len(query) <= 2**20 and len(lengths) <= 4096  # docstring
        return differences(lengths)
    assert list(lengths) == [query.shape[1]] * len(query), "shorter requests are not emulated"
    assert query[0, 0].numel() < 65535 and len(query) <= 65536  # docstring, as is the next
    assert query.shape[1] > 1 or max(keys) <= 262144
    return lengths


@cpu_kernel()
def npu_fused_infer_attention_score_v2(
    query, key, value, *, actual_seq_qlen, actual_seq_kvlen, query_rope=None, key_rope=None,
    atten_mask=None, block_table=None, dequant_scale_key=None, dequant_scale_value=None,
    num_query_heads=1, num_key_value_heads=0, softmax_scale=1.0, pre_tokens=UNBOUNDED,
    next_tokens=UNBOUNDED, input_layout="BSH", sparse_mode=0, block_size=0,
    return_softmax_lse=False,
):  # fmt: skip
    queries = count_queries(query, input_layout, actual_seq_qlen, actual_seq_kvlen)
    heads, kv_heads = num_query_heads, num_key_value_heads or num_query_heads
    paged, batched = block_table is not None, input_layout == "BSND"
    assert query.dtype in HALVES and query.shape[-2] == heads and heads % kv_heads == 0
    assert heads <= 256 and (query_rope is not None or heads // kv_heads <= 64)  # docstring
    assert (atten_mask is None) == (sparse_mode == 0)  # CheckFAIMask
    assert atten_mask is None or torch.equal(atten_mask.view(torch.int64), TRIANGLE)

    parts = [x for x in (key, value, key_rope) if x is not None]
    if paged:  # [blocks, block, heads * D], or for packed queries [blocks, heads, block, D]
        assert not batched or (key.dim() == 3 and block_size in (128, 256, 384, 512))  # docstring
        parts = [
            x.unflatten(2, (kv_heads, -1)) if x.dim() == 3 else x.transpose(1, 2) for x in parts
        ]
        check_table(block_table, parts[0], block_size, actual_seq_kvlen)
        rows = list(zip(block_table, actual_seq_kvlen))
        split = [[read_blocks(part, *row) for row in rows] for part in parts]
    else:
        assert not batched and query_rope is None, "these are emulated only with a block table"
        split = [part.split(differences(actual_seq_kvlen)) for part in parts]
    assert {part.shape[:-1] for part in parts} == {(*parts[0].shape[:-2], kv_heads)}
    sizes, rope = (parts[0].shape[-1], parts[1].shape[-1]), 0
    assert query.shape[-1] == sizes[0]
    if query_rope is not None:
        rope = parts[2].shape[-1]
        assert query_rope.shape == (*query.shape[:-1], rope)
        assert query_rope.dtype == key_rope.dtype == query.dtype

    scales = dequant_scale_key, dequant_scale_value
    if key.dtype == value.dtype == torch.int8:
        check_int8(query, key, value, scales, paged)
        split = [[x * scale.float() for x in part] for part, scale in zip(split, scales)]
    else:
        assert query.dtype == key.dtype == value.dtype and scales == (None, None)
    split_fuse = takes_split_fuse(input_layout, sizes, rope, key if paged else None)
    if not split_fuse:
        check_general_route(query, sizes, kv_heads, queries, sparse_mode, rope)
    if batched and query.shape[1] == 1 and sizes[0] == sizes[1]:
        sparse_mode = 0  # GetLegacyIfaFlag: the mode is dropped without a word

    whole = (torch.cat([query, query_rope], -1) if rope else query).flatten(0, -3)
    seen = band(sparse_mode, pre_tokens, next_tokens)
    results = [
        attend(q, torch.cat([k, *k_rope], -1), v, softmax_scale, *seen)
        if len(k)
        else without_keys(q, sizes[1], split_fuse)
        for q, k, v, *k_rope in zip(whole.split(queries), *split)
    ]
    out, lse = map(torch.cat, zip(*results))
    if batched:
        out, lse = out.unflatten(0, query.shape[:2]), lse.unflatten(0, query.shape[:2]).mT
    lse = lse[..., None].contiguous() if return_softmax_lse else lse.new_empty(0)
    return out.to(query.dtype).contiguous(), lse


def attend_into(*args, workspace, out, **kwargs):
    assert workspace.nbytes >= len(args[0]) * WORKSPACE_BYTES
    result, lse = npu_fused_infer_attention_score_v2(*args, **kwargs)
    assert (out[0].shape, out[0].dtype) == (result.shape, result.dtype)
    out[0].copy_(result)
    if lse.numel():
        assert (out[1].shape, out[1].dtype) == (lse.shape, lse.dtype)
        out[1].copy_(lse)
    return tuple(out)


def most_workspace(query, key, value, **options):
    return torch.empty(len(query) * WORKSPACE_BYTES, dtype=torch.uint8)


LIBRARY.impl("npu_fused_infer_attention_score_v2.out", attend_into, "CPU")
LIBRARY.impl("_npu_fused_infer_attention_score_v2_get_max_workspace", most_workspace, "CPU")
