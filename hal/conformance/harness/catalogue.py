"""The layers and limits that the cases share. Each distinct spec costs a compilation."""

from dataclasses import replace

import torch

import hal

from .entry_layers import Compress, Select, Sparse
from .layers import Conv, Delta, Latent, Layer, Linear, Mamba, Paged, Ragged

LIMITS = hal.Limits(rows=9, tokens=448, context=448, drafts=3, lanes=3)

_ATTENTION = hal.Attention(heads=4, kv_heads=2, head_dim=32)
_LATENT = hal.LatentAttention(heads=2, latent_dim=32, nope_dim=16, rope_dim=16, value_dim=16)
_MAMBA = hal.Mamba2(heads=2, head_dim=16, state_size=32, groups=1)
_LINEAR = hal.LinearAttention(heads=2, key_dim=32, value_dim=16)
_DELTA = hal.GatedDelta(heads=2, key_heads=1, key_dim=16, value_dim=32)
_SHARED = hal.SparseAttention(heads=3, kv_heads=1, head_dim=48, value_dim=32, shared_kv=True)
_FP8 = torch.float8_e4m3fn

CATALOGUE: dict[str, Layer] = {
    "attention": Paged(_ATTENTION),
    "window": Paged(hal.Attention(heads=2, kv_heads=1, head_dim=16, window=7, sinks=True)),
    "attention-odd": Paged(hal.Attention(6, 2, head_dim=24, value_dim=40, scale=0.3, soft_cap=2.0)),
    "attention-fp8": Paged(replace(_ATTENTION, cache_dtype=_FP8), k_scale=0.75, v_scale=0.125),
    "ragged": Ragged(hal.RaggedAttention(heads=2, kv_heads=1, head_dim=32)),
    "ragged-odd": Ragged(hal.RaggedAttention(6, 2, 24, value_dim=20, scale=0.3, causal=False)),
    "mla": Latent(_LATENT),
    "mla-expand": Latent(_LATENT, expand=True),
    "mla-odd": Latent(hal.LatentAttention(3, 40, nope_dim=12, rope_dim=6, value_dim=20, scale=0.3)),
    "mla-fp8": Latent(replace(_LATENT, cache_dtype=_FP8), latent_scale=0.75),
    "conv": Conv(hal.CausalConv(channels=32, width=4)),
    "conv-plain": Conv(hal.CausalConv(channels=8, width=4, activation=None), bias=False),
    "conv-narrow": Conv(hal.CausalConv(channels=301, width=2)),
    "conv-wide": Conv(hal.CausalConv(channels=19, width=7)),
    "mamba2": Mamba(_MAMBA),
    "mamba2-plain": Mamba(_MAMBA, options=()),
    "mamba2-odd": Mamba(hal.Mamba2(6, 12, 20, groups=2, dt_limit=(0.2, 0.6)), ("D", "dt_bias")),
    "mamba2-bf16-state": Mamba(replace(_MAMBA, state_dtype=torch.bfloat16), ("z",)),
    "linear": Linear(_LINEAR),
    "linear-odd": Linear(hal.LinearAttention(heads=3, key_dim=20, value_dim=24, scale=0.3)),
    "delta": Delta(_DELTA),
    "delta-odd": Delta(hal.GatedDelta(4, 2, key_dim=20, value_dim=40, state_dtype=torch.float16)),
    "delta-channel": Delta(hal.GatedDelta(2, 2, key_dim=32, value_dim=16, per_channel=True)),
    "delta-channel-odd": Delta(hal.GatedDelta(3, 1, key_dim=20, value_dim=24, per_channel=True)),
    "indexer": Select(hal.Indexer(heads=2, head_dim=16, top_k=4, ratio=2)),
    "indexer-fp8": Select(hal.Indexer(heads=4, head_dim=32, top_k=8, cache_dtype=_FP8)),
    "indexer-odd": Select(hal.Indexer(heads=3, head_dim=24, top_k=5, ratio=3)),
    "sparse": Sparse(hal.SparseAttention(heads=4, kv_heads=2, head_dim=32, top_k=8, ratio=2)),
    "sparse-latent": Sparse(replace(_SHARED, top_k=8)),
    "sparse-fp8": Sparse(replace(_SHARED, top_k=8, cache_dtype=_FP8, scale_block=16, rope_dim=16)),
    "sparse-compressed": Sparse(replace(_SHARED, value_dim=48, ratio=4)),
    "sparse-window": Sparse(replace(_SHARED, value_dim=48, window=7, sinks=True)),
    "sparse-odd": Sparse(hal.SparseAttention(6, 2, 24, 40, 0.3, top_k=19, ratio=3, sinks=True)),
    "compressor": Compress(hal.Compressor(channels=16, ratio=4, overlap=True)),
    "compressor-mean": Compress(hal.Compressor(channels=24, ratio=3, gated=False)),
    "compressor-long": Compress(hal.Compressor(channels=21, ratio=18)),
}

# Vendors' operators serve only the head sizes of real models. These then stand in for the above.
_WIDE = hal.Attention(heads=4, kv_heads=2, head_dim=128)
_WIDE_LATENT = hal.LatentAttention(2, latent_dim=512, nope_dim=128, rope_dim=64, value_dim=128)
MODEL_SIZED: dict[str, Layer] = {
    "attention": Paged(_WIDE),
    "attention-odd": Paged(hal.Attention(6, 2, 192, value_dim=128, scale=0.1, sinks=True)),
    "ragged": Ragged(hal.RaggedAttention(heads=2, kv_heads=1, head_dim=128)),
    "ragged-odd": Ragged(hal.RaggedAttention(6, 2, 192, value_dim=128, scale=0.1, causal=False)),
    "mla": Latent(_WIDE_LATENT),
    "mla-expand": Latent(_WIDE_LATENT, expand=True),
    "mla-odd": Latent(replace(_WIDE_LATENT, heads=3, scale=0.1)),
}
_WIDE_MAMBA = hal.Mamba2(heads=2, head_dim=64, state_size=128, groups=1)
_WIDE_SPARSE = hal.SparseAttention(64, 1, head_dim=576, value_dim=512, top_k=128, shared_kv=True)
_WIDE_INDEXER = hal.Indexer(heads=64, head_dim=128, top_k=8, cache_dtype=_FP8)
STAND_INS: dict[str, Layer] = MODEL_SIZED | {
    "indexer": Select(_WIDE_INDEXER),
    "indexer-fp8": Select(_WIDE_INDEXER),
    "sparse": Sparse(replace(_WIDE_SPARSE, cache_dtype=_FP8, rope_dim=64)),
    "sparse-latent": Sparse(_WIDE_SPARSE),
    "sparse-fp8": Sparse(replace(_WIDE_SPARSE, cache_dtype=_FP8, rope_dim=64)),
    "window": Paged(hal.Attention(heads=2, kv_heads=1, head_dim=128, window=7)),
    "attention-fp8": Paged(replace(_WIDE, cache_dtype=_FP8), 0.75, 0.125),
    "mla-fp8": Latent(replace(_WIDE_LATENT, cache_dtype=_FP8), latent_scale=0.75),
    "conv": Conv(hal.CausalConv(channels=512, width=4)),
    "mamba2": Mamba(_WIDE_MAMBA),
    "mamba2-plain": Mamba(_WIDE_MAMBA, options=()),
    "linear": Linear(hal.LinearAttention(heads=2, key_dim=128, value_dim=128)),
    "delta": Delta(hal.GatedDelta(heads=2, key_heads=1, key_dim=128, value_dim=128)),
    "delta-channel": Delta(hal.GatedDelta(2, 2, key_dim=128, value_dim=128, per_channel=True)),
}

# One plain layer of each family, for the cases that the variants would only repeat.
PAGED = ("attention", "mla")
STATEFUL = ("conv", "mamba2", "linear", "delta")
ENTRIES = ("indexer", "sparse", "compressor")
CACHED = (*PAGED, *ENTRIES, *STATEFUL)
FAMILIES = (*CACHED, "ragged")
WITH_A_CACHE = tuple(name for name, layer in CATALOGUE.items() if layer.group)
