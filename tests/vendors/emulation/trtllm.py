"""TRT-LLM's launchers, after `trtllm_fmha_kernel_launcher.cu` and `fmhaKernels.cuh`.

The kernels themselves are binaries. They are known to mask by multiplying. Here they load whole
tiles of both keys and values, through whatever the page table holds past a row's end.
"""

import torch
from hal_drivers.machine import EMULATED_PROCESSORS

from hal.conformance.harness import poison

from .device import assert_ints, assert_vectors, attend, launch, tokens_of
from .flashinfer_modules import LN2, slices, store

KEY_TILE = 128


def _statistics(scratch, size, heads, count, most_queries):
    """The bytes that an LSE takes of the workspace."""
    used = 8 * heads * count * -(-most_queries // 256) * 256 + 2**20
    assert used <= size == scratch.nbytes and scratch.data_ptr() % 16 == 0
    poison(scratch[:used])
    return used


def _paged(out, q, k, v, table, lengths, by_query, most_queries, most_keys, scale, lse, base):
    """k and v are [pages, heads, page_size, dim]."""
    assert_ints(lengths, by_query)
    assert_vectors(q, k, v, out)
    assert table.dtype == torch.int32 and table.is_contiguous() and out.is_contiguous()
    assert q.dtype == k.dtype == v.dtype == out.dtype and isinstance(scale, float)
    assert k.shape == v.shape and k.stride() == v.stride(), "it is given only those of k"
    assert max(*k.stride(), *q.stride()) < 2**31 and k.shape[2] in (16, 32, 64)
    assert len(table) == len(lengths) == len(by_query) - 1 <= 65535
    assert by_query[0] == 0 and by_query[-1] <= len(q) and by_query.diff().max() <= most_queries
    assert lengths.max() <= most_keys <= table.shape[1] * k.shape[2]
    out = poison(out).view(*q.shape[:2], -1)
    for tokens, pages, length in zip(slices(by_query), table, lengths.tolist()):
        assert 0 <= pages[0] < len(k), "even a request without keys may load a page"
        if not length or tokens.start == tokens.stop:
            continue
        assert length >= tokens.stop - tokens.start, "this is undefined"
        loaded = min(length + -length % KEY_TILE, len(pages) * k.shape[2])
        keys, values = (tokens_of(x.transpose(1, 2), pages, 0, loaded) for x in (k, v))
        values = values[..., : out.shape[-1]]
        beyond = values[length:] + (0 * keys[length:]).sum(-1, keepdim=True)
        result = attend(q[tokens], keys[:length], values[:length], scale, True, beyond=beyond)
        store(out, lse, tokens, result, base)


class Trtllm:
    @launch
    def trtllm_ragged_attention(
        self, out, q, k, v, scratch, lengths, most_queries, most_keys, scale, out_scale, fp4_scale,
        count, window_left, by_query, by_key, processors, pdl, causal, size, sinks, skip, lse,
        *more,
    ):  # fmt: skip
        assert_ints(lengths, by_query, by_key)
        assert_vectors(q, k, v, out)
        assert q.is_contiguous() and out.is_contiguous(), "it is not given their strides"
        assert max(*k.stride(), *v.stride()) < 2**31
        assert (by_query[0], by_key[0], by_query[-1], by_key[-1]) == (0, 0, len(q), len(k))
        assert torch.equal(lengths, by_key.diff()) and len(lengths) == count == len(by_query) - 1
        new = by_query.diff()
        assert new.min() > 0 and (lengths >= (new if causal else 1)).all(), "this is undefined"
        assert new.max() <= most_queries and lengths.max() <= most_keys
        assert (out_scale, window_left, sinks, skip) == (1, -1, None, None) and not any(more)
        if lse is not None:
            _statistics(scratch, size, q.shape[1], count, most_queries)
        for tokens, keys in zip(slices(by_query), slices(by_key)):
            beyond = v[keys.stop :][: (keys.start - keys.stop) % 128]
            result = attend(q[tokens], k[keys], v[keys], scale, causal, beyond=beyond)
            store(out, lse, tokens, result, LN2)

    @launch
    def trtllm_paged_attention_context(
        self, out, fp4_out, q, k, v, scratch, counters, table, lengths, most_queries, most_keys,
        scale, out_scale, fp4_scale, fp4_vector, fp4_start, count, window_left, window_right,
        by_query, by_key, window_starts, window_ends, processors, pdl, size, sinks, k_scales,
        v_scales, skip, one_table, half_softmax, compress, causal, lse, lse_scale, *lse_strides,
    ):  # fmt: skip
        assert (out_scale, window_left, window_right, pdl) == (1, -1, -1, False)
        assert causal and one_table and sinks is None and q.shape[2] in (64, 128, 256)
        assert count == len(lengths) and by_query[-1] == len(q) and by_query.diff().min() > 0
        assert_ints(by_key)
        assert by_key[0] == 0 and torch.equal(by_key.diff(), lengths)
        if lse is not None:
            assert lse_strides == lse.stride()
            _statistics(scratch, size, q.shape[1], count, most_queries)
        sizes = most_queries, most_keys
        _paged(out, q, k, v, table, lengths, by_query, *sizes, scale, lse, LN2 / lse_scale)

    @launch
    def trtllm_paged_attention_decode(
        self, out, fp4_out, q, k, v, scratch, counters, table, lengths, most_queries, most_keys,
        scale, out_scale, fp4_scale, fp4_vector, fp4_start, count, window_left, top_k, processors,
        pdl, size, sinks, by_query, k_scales, v_scales, skip, one_table, lse, lse_scale,
        lse_by_token, lse_by_head, *more,
    ):  # fmt: skip
        assert (out_scale, window_left, top_k, pdl) == (1, -1, 0, False) and not any(more)
        assert one_table and sinks is None and count == len(lengths)
        heads, sizes = q.shape[1], (q.shape[2], out.shape[-1])
        if sizes == (576, 512):
            assert q.dtype == torch.bfloat16 and k.shape[2] in (32, 64) and not 64 < heads < 128
        else:
            assert sizes in [(64, 64), (128, 128), (256, 256)]
        needed = max(count * heads, EMULATED_PROCESSORS)
        assert counters.nbytes >= 4 * (needed + -needed % 8) and counters.data_ptr() % 16 == 0
        assert not counters.any(), "the counters must start at zero"
        used = 0
        if lse is not None:
            assert (lse_by_token, lse_by_head) == lse.stride()
            used = _statistics(scratch, size, heads, count, most_queries)
        partial = EMULATED_PROCESSORS * 128 * (8 + 2 * sizes[1])
        assert used + partial <= size == scratch.nbytes, "the results of splits do not fit"
        poison(scratch[used : used + partial])
        if by_query is None:
            assert len(q) == count * most_queries
            by_query = torch.arange(count + 1, dtype=torch.int32) * most_queries
        most = most_queries, most_keys
        _paged(out, q, k, v, table, lengths, by_query, *most, scale, lse, LN2 / lse_scale)
