"""CPU kernels for torch_npu's operators. They share no code or constant with the driver.

An argument that a kernel here does not name is a TypeError, so nothing is passed and ignored.
"""

import itertools
import math
from collections import Counter

import torch
import torch_npu  # noqa: F401 (it registers the schemas)
from torch.utils._pytree import tree_leaves, tree_map_only

LIBRARY = torch.library.Library("npu", "IMPL")
CALLS = Counter()
TRIANGLE = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
HALVES = (torch.float16, torch.bfloat16)
WORKSPACE_BYTES = 64  # for each token


def tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def cpu_kernel(meta=True):
    """Registers a kernel, and holds its results to those of the vendor's Meta kernel."""

    def register(function):
        name = function.__name__

        def checked(*args, **kwargs):
            CALLS[name] += 1
            for tensor in tensors(args, kwargs):
                assert tensor.is_contiguous(), f"{name} takes only contiguous tensors"
                assert tensor.numel(), f"{name} takes no empty tensor"
            with torch.autocast("cpu", enabled=False):
                result = function(*args, **kwargs)
            if meta:
                args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
                declared = getattr(torch.ops.npu, name).default(*args, **kwargs)
                forms = [[(t.shape, t.dtype) for t in tensors(x)] for x in (result, declared)]
                assert forms[0] == forms[1], f"{name} gives {forms[0]}, and declares {forms[1]}"
            return result

        LIBRARY.impl(name, checked, "CPU")
        return checked

    return register


def check_copy(key, value, key_cache, value_cache, *indices):
    assert key.dtype == value.dtype == key_cache.dtype == value_cache.dtype
    assert key.dtype in (*HALVES, torch.int8)
    assert key_cache.dim() == 4 and key_cache.shape[:3] == value_cache.shape[:3]
    assert key.shape[1:] == key_cache.shape[2:] and value.shape[1:] == value_cache.shape[2:]
    assert len(key) == len(value)
    assert key[0].nbytes % 32 == value[0].nbytes % 32 == 0
    assert all(index.dtype == torch.int32 for index in indices)


@cpu_kernel()
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, *, cache_mode="PA_NZ"):
    check_copy(key, value, key_cache, value_cache, slots)
    assert cache_mode == "Norm", "the default is the NZ layout"
    assert slots.min() >= 0, "a slot is out of range"
    assert len(slots.unique()) == len(slots) == len(key), "slots must be unique"
    key_cache.flatten(0, 1)[slots], value_cache.flatten(0, 1)[slots] = key, value


def read_blocks(cache, table, length):
    """The first `length` tokens of a cache [blocks, block size, ...]."""
    count = math.ceil(length / cache.shape[1])
    assert count <= len(table), "the block table is too narrow"
    return cache[table[:count]].flatten(0, 1)[:length]


@cpu_kernel(meta=False)  # the wheel has no Meta kernel for it
def npu_gather_pa_kv_cache(key_cache, value_cache, tables, lengths, key, value):
    check_copy(key, value, key_cache, value_cache, tables, lengths)
    assert tables.dim() == 2 and lengths.shape == tables.shape[:1] and lengths.sum() == len(key)
    assert tables.min() >= 0
    for cache, target in (key_cache, key), (value_cache, value):
        torch.cat([read_blocks(cache, *row) for row in zip(tables, lengths.tolist())], out=target)


@cpu_kernel()
def npu_attention_update(lses, outs, update_type):
    lse, out = torch.stack(lses), torch.stack(outs)
    assert update_type == 1, "otherwise the LSE is not valid"
    assert len(lse) <= 16 and lse.dim() == 2 and lse.dtype == torch.float32
    assert out.shape[:-1] == lse.shape and out.shape[-1] % 8 == 0 and out.shape[-1] <= 512
    assert not lse.isinf().all(0).any(), "no document says what only empty parts give"
    lse = lse.masked_fill(lse.isposinf(), -math.inf)
    return (lse.softmax(0)[..., None] * out).sum(0).to(out.dtype), lse.logsumexp(0)


def differences(ends):
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def check_heads(query, key, value, paged, queries, sparse_mode, query_rope, key_rope):
    """key and value are [..., heads, D] by now."""
    heads, kv_heads, sizes = query.shape[1], key.shape[-2], (key.shape[-1], value.shape[-1])
    assert query.dtype == key.dtype == value.dtype and query.shape[-1] == key.shape[-1]
    assert heads <= 256 and heads % kv_heads == 0 and key.shape[:-1] == value.shape[:-1]
    if query.shape[-1] == 512:
        assert paged and query.dtype in HALVES and sizes == (512, 512) and kv_heads == 1
        assert heads in (1, 2, 4, 8, 16, 32, 64, 128)
        assert min(queries) >= 1 and max(queries) <= 16
        assert sparse_mode == (0 if max(queries) == 1 else 3)
        assert query_rope.shape == (*query.shape[:-1], 64)
        assert key_rope.shape == (*key.shape[:-1], 64)
        assert query_rope.dtype == key_rope.dtype == query.dtype
    else:
        assert query.dtype == torch.bfloat16, "TND is documented for bfloat16 only"
        assert query_rope is None and key_rope is None and heads // kv_heads <= 64
        square = [(192, 192)] if not paged and heads == kv_heads else []
        assert sizes in [(128, 128), (192, 128), *square], f"head sizes {sizes}"


def attend(q, k, v, scale, causal):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q.float(), k) * scale
    if causal:
        assert len(q) <= len(k), "sparse mode 3 needs a key for every query"
        hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores.masked_fill_(hidden[:, None], -math.inf)
    if not len(k):  # PLUS infinity, and an output that is not relied on
        nothing = scores.new_full((*q.shape[:2], v.shape[-1]), math.nan)
        return nothing, scores.new_full((*q.shape[:2], 1), math.inf)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1, keepdim=True)


@cpu_kernel()
def npu_fused_infer_attention_score_v2(
    query, key, value, *, actual_seq_qlen, actual_seq_kvlen, query_rope=None, key_rope=None,
    atten_mask=None, block_table=None, num_query_heads=1, num_key_value_heads=0, softmax_scale=1.0,
    input_layout="BSH", sparse_mode=0, block_size=0, return_softmax_lse=False,
):  # fmt: skip
    queries, paged = differences(actual_seq_qlen), block_table is not None
    kv_heads = num_key_value_heads or num_query_heads
    assert input_layout == "TND" and query.shape[1] == num_query_heads
    assert actual_seq_qlen[-1] == len(query) <= 2**20 and min(queries) >= 0
    assert len(queries) == len(actual_seq_kvlen) <= 4096
    assert sparse_mode == (0 if atten_mask is None else 3)
    assert atten_mask is None or torch.equal(
        atten_mask.view(torch.int64), TRIANGLE.view(torch.int64)
    )
    parts = [x for x in (key, value, key_rope) if x is not None]
    if paged:  # [blocks, block, heads * D] or [blocks, heads, block, D]
        parts = [
            x.unflatten(2, (kv_heads, -1)) if x.dim() == 3 else x.transpose(1, 2) for x in parts
        ]
        assert block_size == parts[0].shape[1] == 128 and key.numel() < 2**31
        assert parts[0][0, 0].numel() <= 65535
        assert block_table.dtype == torch.int32 and block_table.dim() == 2
        assert len(block_table) == len(queries) and min(actual_seq_kvlen) >= 1
        assert block_table.min() >= 0 and block_table.max() < len(key)
        rows = list(zip(block_table, actual_seq_kvlen))
        split = [[read_blocks(part, *row) for row in rows] for part in parts]
    else:
        split = [part.split(differences(actual_seq_kvlen)) for part in parts]
    assert parts[0].shape[-2] == kv_heads
    rope = parts[2] if key_rope is not None else None
    check_heads(query, *parts[:2], paged, queries, sparse_mode, query_rope, rope)
    whole = query if query_rope is None else torch.cat([query, query_rope], -1)
    results = [
        attend(q, torch.cat([k, *k_rope], -1), v, softmax_scale, sparse_mode == 3)
        for q, k, v, *k_rope in zip(whole.split(queries), *split)
    ]
    out, lse = map(torch.cat, zip(*results))
    return out.to(query.dtype), lse if return_softmax_lse else lse.new_empty(0)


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
