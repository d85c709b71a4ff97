"""The peers' state kernels, each called as its engine calls it.

A function sets one peer up to be timed and checked. A prefill includes reading the states from
their slots and writing them back.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hal.bench.draw import Draw
from hal.bench.mixers import Conv, Lightning, Mamba2
from hal.bench.peers.slots import ACCEPTED, Contender, Slots
from hal.bench.workloads import Workload

Call = Callable[[], object]
MAMBA_OPS = "vllm.model_executor.layers.mamba.ops"


def vllm_chunk_scan(w: Workload, draw: Draw, chunk: int) -> Contender:
    scan = import_module(f"{MAMBA_OPS}.ssd_combined").mamba_chunk_scan_combined_varlen
    m = Mamba2(w, draw)
    x, dt, B, C = m.tokens
    rows = Slots(w, m)
    pool, slots = rows.pool, rows.slots.long()
    out = torch.empty_like(x)
    pieces = [(row, min(chunk, n - i)) for row, n in enumerate(w.new) for i in range(0, n, chunk)]
    plan = (
        draw.starts(w.new),
        draw.starts(n for _, n in pieces),
        draw.ints(count - 1 for count in accumulate(-(-n // chunk) for n in w.new)),
        draw.ints(row for row, _ in pieces),
    )
    named = {"D": m.D, "dt_bias": m.bias, "dt_softplus": True, "state_dtype": torch.float32}

    def call() -> Tensor:
        pool[slots] = scan(x, dt, m.A, B, C, chunk, *plan, out, initial_states=pool[slots], **named)
        return out

    return rows.repeating(call)


def update_arguments(rows: Slots, m: Mamba2) -> dict[str, Any]:
    """Those that every `selective_state_update` takes."""
    x, dt, B, C = m.tokens

    def per_value(tensor: Tensor) -> Tensor:
        return tensor[..., None].expand(*tensor.shape, m.spec.head_dim)

    return {
        "state": rows.pool,
        "x": x,
        "dt": per_value(dt),
        "A": m.A[:, None, None].expand(m.state_shape),
        "B": B,
        "C": C,
        "D": per_value(m.D),
        "dt_bias": per_value(m.bias),
        "dt_softplus": True,
        "out": torch.empty_like(x),
        "state_batch_indices": rows.slots,
    }


def _updating(rows: Slots, update: Callable[..., object], named: dict[str, Any]) -> Contender:
    def call() -> Any:
        update(**named)
        return named["out"]

    return rows.repeating(call)


def vllm_update(w: Workload, draw: Draw) -> Contender:
    update = import_module(f"{MAMBA_OPS}.mamba_ssm").selective_state_update
    m = Mamba2(w, draw)
    rows = Slots(w, m, per_row=w.new[0])
    named = update_arguments(rows, m)
    if w.phase == "verify":
        table = rows.slots.view(len(w.new), -1)
        named |= {
            "state_batch_indices": table,
            "dst_state_batch_indices": table,
            "num_accepted_tokens": draw.ints([ACCEPTED] * len(w.new)),
            "cu_seqlens": draw.starts(w.new),
        }
    return _updating(rows, update, named)


def flashinfer_update(w: Workload, draw: Draw) -> Contender:
    update = import_module("flashinfer.mamba").selective_state_update
    m = Mamba2(w, draw)
    m.D, m.bias = m.D.bfloat16(), m.bias.bfloat16()  # it wants them in dt's dtype
    rows = Slots(w, m)
    return _updating(rows, update, update_arguments(rows, m))


def vllm_conv(w: Workload, draw: Draw) -> Contender:
    ops = import_module(f"{MAMBA_OPS}.causal_conv1d")
    m = Conv(w, draw)
    rows = Slots(w, m)
    x, pool, slots = m.tokens[0], rows.pool.mT, rows.slots
    if w.phase == "decode":
        return rows.repeating(
            lambda: ops.causal_conv1d_update(x, pool, m.weight, m.bias, "silu", slots)
        )
    tiles = [(row, i) for row, n in enumerate(w.new) for i in range(-(-n // 8))]
    owner, offset = draw.ints(row for row, _ in tiles), draw.ints(i for _, i in tiles)
    pointers = {"batch_ptr": owner, "token_chunk_offset_ptr": offset}
    table = dict(tot=len(tiles), mlist=owner, mlist_len=len(tiles), offsetlist=offset, **pointers)
    plan = SimpleNamespace(nums_dict={8: table}, **pointers)
    rest = draw.starts(w.new), slots, torch.ones_like(slots, dtype=torch.bool)
    return rows.repeating(
        lambda: ops.causal_conv1d_fn(x.T, m.weight, m.bias, pool, *rest, metadata=plan).T
    )


def vllm_lightning(w: Workload, draw: Draw) -> Contender:
    ops = import_module("vllm.model_executor.layers.lightning_attn")
    m = Lightning(w, draw)
    rows = Slots(w, m)
    pool, slots = rows.pool, rows.slots.long()
    if w.phase == "decode":
        single = [x[:, :, None] for x in m.tokens]
        return rows.repeating(
            lambda: ops.linear_decode_forward_triton(*single, pool, m.slopes, slots)
        )
    spans = list(zip(slots.tolist(), accumulate(w.new), w.new, strict=True))
    wide = [x.float() for x in m.tokens]  # this kernel takes float32, a sequence at a time

    def call() -> list[Tensor]:
        outs = []
        for slot, end, n in spans:
            row = [x[None, end - n : end].transpose(1, 2) for x in wide]
            out, states = ops.lightning_attention(*row, m.slopes, kv_history=pool[slot][None])
            pool[slot] = states[0, :, -1]
            outs.append(out[0].transpose(0, 1))
        return outs

    return rows.repeating(call)


def fla_lightning(w: Workload, draw: Draw, function: str) -> Contender:
    op = getattr(import_module("fla.ops.simple_gla"), function)
    m = Lightning(w, draw)
    q, k, v = (x[None] for x in m.tokens)
    rows = Slots(w, m)
    pool, slots = rows.pool, rows.slots.long()
    named = {
        "g_gamma": -m.slopes,
        "scale": m.spec.scan.scale,
        "output_final_state": True,
        "cu_seqlens": draw.starts(w.new).long(),
    }

    def call() -> Any:
        out, pool[slots] = op(q, k, v, initial_state=pool[slots], **named)
        return out

    return rows.repeating(call)
