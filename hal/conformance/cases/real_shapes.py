"""The layers of real models, at lengths that fill the device, with references computed on it."""

import math
from dataclasses import replace
from typing import Any

import torch

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import PAD, Rig, Row
from hal.conformance.harness.entry_layers import Compress, Select, Sparse
from hal.conformance.harness.layers import Conv, Delta, Latent, Linear, Mamba, Paged, Ragged
from hal.conformance.trial import Trial

LIMITS = hal.Limits(rows=32, tokens=4608, context=8192, drafts=3)
MLA = hal.LatentAttention(heads=16, latent_dim=512, nope_dim=128, rope_dim=64, value_dim=128)
FP8 = torch.float8_e4m3fn
DSA = hal.SparseAttention(128, 1, head_dim=576, value_dim=512, top_k=2048, shared_kv=True)
V4 = hal.SparseAttention(64, 1, head_dim=512, shared_kv=True)
REAL = {
    "gqa": Paged(hal.Attention(heads=32, kv_heads=8, head_dim=128)),
    "mqa-window": Paged(hal.Attention(heads=32, kv_heads=2, head_dim=64, window=128, sinks=True)),
    "capped-256": Paged(hal.Attention(heads=8, kv_heads=4, head_dim=256, soft_cap=50.0)),
    "ragged-192": Ragged(hal.RaggedAttention(heads=16, kv_heads=16, head_dim=192, value_dim=128)),
    "mla": Latent(MLA, expand=True),
    "conv": Conv(hal.CausalConv(channels=10240, width=4)),
    "mamba2": Mamba(hal.Mamba2(heads=128, head_dim=64, state_size=128, groups=8)),
    "mamba2-shard": Mamba(
        hal.Mamba2(heads=16, head_dim=64, state_size=128, groups=1), ("D", "dt_bias")
    ),
    "lightning": Linear(hal.LinearAttention(heads=64, key_dim=128, value_dim=128)),
    "delta": Delta(hal.GatedDelta(heads=32, key_heads=16, key_dim=128, value_dim=128)),
    "delta-channel": Delta(hal.GatedDelta(32, 32, key_dim=128, value_dim=128, per_channel=True)),
    "indexer": Select(hal.Indexer(heads=64, head_dim=128, top_k=2048, cache_dtype=FP8)),
    "indexer-groups": Select(hal.Indexer(heads=4, head_dim=128, top_k=512, ratio=4)),
    "sparse-latent": Sparse(DSA),
    "sparse-fp8": Sparse(replace(DSA, cache_dtype=FP8, rope_dim=64)),
    "sparse-gqa": Sparse(hal.SparseAttention(heads=32, kv_heads=2, head_dim=256, top_k=2051)),
    "sparse-window": Sparse(replace(V4, window=128, sinks=True)),
    "sparse-compressed": Sparse(
        replace(V4, ratio=128, cache_dtype=FP8, scale_block=64, rope_dim=64)
    ),
    "compressor": Compress(hal.Compressor(channels=512, ratio=4, overlap=True)),
    "compressor-128": Compress(hal.Compressor(channels=512, ratio=128)),
}


def open_real(trial: Trial, name: str, **sizes: Any) -> Rig:
    home = trial.driver.device
    return trial.open(
        layers={name: REAL[name]}, limits=LIMITS, home=home, context_chunk=1024, **sizes
    )


@case(on_device=True)
@each("name", REAL)
def a_model_sized_layer_serves_a_crowd(trial: Trial, name: str) -> None:
    """Thousands of programs run at once here, so a race between them has room to show."""
    rig = open_real(trial, name, num_pages=512, num_slots=24)
    long, saved = rig.sequence(), rig.sequence()
    crowd = [rig.sequence() for _ in range(12)]
    rig.run(*(Row(sequence, 1 + 5 * index) for index, sequence in enumerate(crowd)))
    for turn in range(8):
        rig.run(*(Row(sequence, 4, drafts=3) for sequence in crowd))
        for index, sequence in enumerate(crowd):
            sequence.withdraw((index + turn) % 3)
    with trial.whole_device():
        rig.run(Row(long, 1300 if rig.layers[name].has_lse else 3001, 3, {1029: saved}))
        rig.run(Row(crowd[0], 1), Row(saved, 300), PAD, Row(long.withdraw(2), 4), Row(crowd[1], 70))


@case(on_device=True)
@each("state_dtype", ["float32", "bfloat16", "float16"])
@each("name", ["delta", "delta-channel"])
def a_model_sized_state_passes_through_many_prefills(
    trial: Trial, name: str, state_dtype: str
) -> None:
    """With more heads than processors, a program may take several and overlap their states."""
    layer = Delta(replace(REAL[name].spec, state_dtype=getattr(torch, state_dtype)))
    rig = trial.open(layers={name: layer}, limits=LIMITS, home=trial.driver.device, num_slots=48)
    crowd = [rig.sequence() for _ in range(24)]
    with trial.whole_device():
        rig.run(*(Row(sequence, 5 + 6 * index) for index, sequence in enumerate(crowd)))
        rig.run(*(Row(sequence, 1) for sequence in crowd[::2]))
        crowd = [*map(rig.fork, crowd[:4]), *crowd[4:], rig.sequence(), rig.sequence()]
        rig.run(PAD, *(Row(sequence, 130 - 4 * index) for index, sequence in enumerate(crowd)))
        rig.run(*(Row(sequence, 1) for sequence in crowd))


@case(on_device=True)
@each("name", ["gqa", "mla", "conv", "mamba2", "lightning", "delta"])
def an_allocated_cache_past_2_to_the_31(trial: Trial, name: str) -> None:
    [(_, parts)] = open_real(trial, name, num_pages=2, num_slots=2).layouts().values()
    count = 2**31 // max(math.prod(part.shape) for part in parts.values()) + 9

    def run() -> None:
        rig = open_real(trial, name, num_pages=count, num_slots=count)
        [pool] = rig.pools.values()
        pool.free = list(range(count))
        sequence = rig.sequence(40, drafts=2)
        rig.run(Row(rig.fork(sequence, back=1), 1), Row(rig.sequence(), 2))
        rig.run(Row(rig.receive(rig.export(sequence), sequence), 7))

    with trial.whole_device():
        run()
