"""CPU kernels for torch_npu's operators. They share no code or constant with the driver.

An argument that a kernel here does not name is a TypeError, so nothing is passed and ignored.
"""

import math
from collections import Counter

import torch
import torch_npu  # noqa: F401 (it registers the schemas)
from torch.utils._pytree import tree_leaves, tree_map_only

LIBRARY = torch.library.Library("npu", "IMPL")
CALLS = Counter()
HALVES = (torch.float16, torch.bfloat16)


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
    assert len(slots) == len(key)
    kept = slots >= 0  # ScatterPaKvCacheNormal skips these, and checks nothing else
    slots = slots[kept]
    assert (slots < key_cache.shape[:2].numel()).all(), "it would write past the cache"
    assert len(slots.unique()) == len(slots), "cores would race for a slot"
    key_cache.flatten(0, 1)[slots], value_cache.flatten(0, 1)[slots] = key[kept], value[kept]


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
