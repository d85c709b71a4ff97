"""FlashAttention-3's forward operator, under the schema of each of its two builds."""

import contextlib
import itertools

import torch

from .device import assert_ints, assert_vectors, attend, tokens_of

_LENGTHS = "cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k"
_TABLES = "page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary"
_SCALES = "q_descale k_descale v_descale"


def _optional(names, kind="Tensor", default=""):
    return ", ".join(f"{kind}? {name}{default}" for name in names.split())


SCHEMAS = {
    "_vllm_fa3_C": (  # of vLLM 0.33.0
        f"fwd(Tensor! q, Tensor k, Tensor v, {_optional('k_new v_new q_v')}, Tensor!? out, "
        f"{_optional(_LENGTHS)}, {_optional('max_seqlen_q max_seqlen_k', 'int')}, "
        f"{_optional(f'{_TABLES} {_SCALES}')}, float softmax_scale, bool is_causal, "
        "int window_size_left, int window_size_right, float softcap, bool is_rotary_interleaved, "
        "Tensor? scheduler_metadata, int num_splits, bool? pack_gqa, int sm_margin, Tensor? s_aux, "
        "int cp_world_size, int cp_rank, Tensor? cp_tot_seqused_k) -> Tensor[]"
    ),
    "flash_attn_3": (
        "fwd(Tensor q, Tensor k, Tensor v, Tensor(k_new!)? k_new=None, Tensor(v_new!)? v_new=None, "
        f"Tensor? q_v=None, Tensor(out!)? out=None, {_optional(_LENGTHS, default='=None')}, "
        f"{_optional('max_seqlen_q max_seqlen_k', 'int', '=None')}, "
        f"{_optional(f'{_TABLES} {_SCALES}', default='=None')}, float? softmax_scale=None, "
        "bool is_causal=False, int window_size_left=-1, int window_size_right=-1, "
        "int attention_chunk=0, float softcap=0.0, bool is_rotary_interleaved=False, "
        "Tensor? scheduler_metadata=None, int num_splits=0, bool? pack_gqa=None, int sm_margin=0) "
        "-> (Tensor(out!), Tensor, Tensor, Tensor)"
    ),
}
UNUSED = {"attention_chunk": 0, "sm_margin": 0, "cp_world_size": 1, "cp_rank": 0}
TILE = 64  # keys


def forward(
    q, k, v, q_v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, max_seqlen_q, max_seqlen_k,
    page_table, leftpad_k, softmax_scale, is_causal, window_size_left, window_size_right, softcap,
    num_splits, is_rotary_interleaved, **others,
):  # fmt: skip
    assert all(value is None or UNUSED[name] == value for name, value in others.items())
    assert q.dtype in (torch.bfloat16, torch.float16) and q.dtype == k.dtype == v.dtype == out.dtype
    key, value, rows = q.shape[2], v.shape[-1], len(cu_seqlens_q) - 1
    assert key % 8 == value % 8 == 0 and key <= 256 and 0 <= num_splits <= 256
    assert key == value or (128 < key <= 192 and 96 < value <= 128) or (key <= 64 and value <= 512)
    assert out.shape == (*q.shape[:2], value) and cu_seqlens_q[-1] <= len(q)
    assert q_v is None or (key <= 64 and value >= 256 and q_v.shape == out.shape)
    assert_vectors(q, k, v, out, *[q_v] * (q_v is not None))
    assert_ints(cu_seqlens_q, *(x for x in (cu_seqlens_k, seqused_k, leftpad_k) if x is not None))
    if page_table is not None:
        assert cu_seqlens_k is None and page_table.dtype == torch.int32
        assert len(page_table) == len(seqused_k) == rows and page_table.stride(1) == 1
        assert max_seqlen_k == page_table.shape[1] * k.shape[1], "each build reads one of the two"
    if window_size_left >= max_seqlen_k - 1:
        window_size_left = -1
    assert window_size_right == -1 or is_causal

    lse = torch.full((q.shape[1], len(q)), torch.nan)
    for row, (low, high) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        if low == high:
            continue
        if page_table is None:
            first, last = cu_seqlens_k[row : row + 2].tolist()
            keys, values = k[first:last], v[first:last]
            beyond = v[last : last + (first - last) % TILE]
        else:
            first, last = 0 if leftpad_k is None else int(leftpad_k[row]), int(seqused_k[row])
            keys, values = (tokens_of(x, page_table[row], first, last) for x in (k, v))
            whole_tiles = leftpad_k is None and k.shape[1] % TILE == 0
            beyond = tokens_of(v, page_table[row], last, last + -last % TILE * whole_tiles)
        assert high - low <= max_seqlen_q and len(keys) <= max_seqlen_k
        queries = q[low:high]
        if q_v is not None:
            queries, keys = torch.cat([queries, q_v[low:high]], -1), torch.cat([keys, values], -1)
        options = softmax_scale, is_causal, window_size_left, softcap, beyond
        out[low:high], lse.T[low:high] = attend(queries, keys, values, *options)
    return out, lse, torch.empty(0), torch.empty(0)


@contextlib.contextmanager
def installed(namespace, schema=None, implementation=forward):
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define(schema or SCHEMAS[namespace])
        arguments = getattr(torch.ops, namespace).fwd.default._schema.arguments

        def by_name(*args):  # the dispatcher drops trailing defaults
            named = {a.name: a.default_value for a in arguments}
            return implementation(**named | dict(zip(named, args)))

        library.impl("fwd", by_name, "CPU")
        yield
