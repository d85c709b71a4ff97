"""The peers' state kernels, each called as its engine calls it.

A function sets one peer up and returns the call to time. A prefill includes reading the states
from their slots and writing them back.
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
from hal.bench.workloads import Workload

Call = Callable[[], object]
MAMBA_OPS = "vllm.model_executor.layers.mamba.ops"


def vllm_chunk_scan(w: Workload, draw: Draw, chunk: int) -> Call:
    scan = import_module(f"{MAMBA_OPS}.ssd_combined").mamba_chunk_scan_combined_varlen
    m = Mamba2(w, draw)
    x, dt, B, C = m.tokens
    pool, slots = m.states(len(w.new) + 1), draw.shuffled(len(w.new)).long()
    out = torch.empty_like(x)
    pieces = [(row, min(chunk, n - i)) for row, n in enumerate(w.new) for i in range(0, n, chunk)]
    plan = (
        draw.starts(w.new),
        draw.starts(n for _, n in pieces),
        draw.ints(count - 1 for count in accumulate(-(-n // chunk) for n in w.new)),
        draw.ints(row for row, _ in pieces),
    )
    named = {"D": m.D, "dt_bias": m.bias, "dt_softplus": True, "state_dtype": torch.float32}

    def call() -> None:
        pool[slots] = scan(x, dt, m.A, B, C, chunk, *plan, out, initial_states=pool[slots], **named)

    return call


def _update_arguments(
    w: Workload, draw: Draw, slots_per_row: int = 1
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    m = Mamba2(w, draw)
    x, dt, B, C = m.tokens
    slots = len(w.new) * slots_per_row

    def per_head(tensor: Tensor) -> Tensor:
        return tensor[..., None].expand(*tensor.shape, w.shape["dim"])

    A = m.A[:, None, None].expand(m.state_shape)
    named = {
        "D": per_head(m.D),
        "dt_bias": per_head(m.bias),
        "dt_softplus": True,
        "out": torch.empty_like(x),
        "state_batch_indices": draw.shuffled(slots),
    }
    return (m.states(slots + 1), x, per_head(dt), A, B, C), named


def vllm_update(w: Workload, draw: Draw) -> Call:
    update = import_module(f"{MAMBA_OPS}.mamba_ssm").selective_state_update
    args, named = _update_arguments(w, draw)
    return lambda: update(*args, **named)


def vllm_replay(w: Workload, draw: Draw) -> Call:
    name = "selective_state_update_replayssm_output_only"
    update = getattr(import_module(f"{MAMBA_OPS}.{name}"), name)
    args, named = _update_arguments(w, draw)
    h, p, n, g = (w.shape[key] for key in ("heads", "dim", "state", "groups"))
    rows, period = len(w.new), 16
    position = draw.ints(row % period for row in range(rows))  # the steady mix of ring positions
    named |= {
        "x_cache": draw.normal(rows + 1, h, period, p),
        "B_cache": draw.normal(rows + 1, g, period, n),
        "dt_cache": draw.uniform(rows + 1, h, period) / 50,
        "bc_pre": draw.normal(rows, g, period, dtype=torch.float32),
        "write_pos": position,
        "is_flush": position == period - 1,
    }
    return lambda: update(*args, **named)


def flashinfer_update(w: Workload, draw: Draw) -> Call:
    update = import_module("flashinfer.mamba").selective_state_update
    args, named = _update_arguments(w, draw)
    for key in ("D", "dt_bias"):  # it wants them in dt's dtype
        named[key] = named[key][:, 0].to(torch.bfloat16)[:, None].expand_as(named[key])
    return lambda: update(*args, **named)


def vllm_verify(w: Workload, draw: Draw) -> Call:
    update = import_module(f"{MAMBA_OPS}.mamba_ssm").selective_state_update
    args, named = _update_arguments(w, draw, slots_per_row=w.new[0])
    table = named["state_batch_indices"].view(len(w.new), -1)
    named |= {
        "state_batch_indices": table,
        "dst_state_batch_indices": table,
        "num_accepted_tokens": draw.ints([2] * len(w.new)),
        "cu_seqlens": draw.starts(w.new),
    }
    return lambda: update(*args, **named)


def vllm_conv(w: Workload, draw: Draw) -> Call:
    ops = import_module(f"{MAMBA_OPS}.causal_conv1d")
    m, rows = Conv(w, draw), len(w.new)
    x, pool, slots = m.tokens[0], m.states(rows + 1).mT, draw.shuffled(rows)
    if w.phase == "decode":
        return lambda: ops.causal_conv1d_update(x, pool, m.weight, m.bias, "silu", slots)
    tiles = [(row, i) for row, n in enumerate(w.new) for i in range(-(-n // 8))]
    owner, offset = draw.ints(row for row, _ in tiles), draw.ints(i for _, i in tiles)
    pointers = {"batch_ptr": owner, "token_chunk_offset_ptr": offset}
    table = dict(tot=len(tiles), mlist=owner, mlist_len=len(tiles), offsetlist=offset, **pointers)
    plan = SimpleNamespace(nums_dict={8: table}, **pointers)
    rest = draw.starts(w.new), slots, torch.ones(rows, dtype=torch.bool, device=draw.device)
    return lambda: ops.causal_conv1d_fn(x.T, m.weight, m.bias, pool, *rest, metadata=plan)


def vllm_lightning(w: Workload, draw: Draw) -> Call:
    ops = import_module("vllm.model_executor.layers.lightning_attn")
    m = Lightning(w, draw)
    pool, slots = m.states(len(w.new) + 1), draw.shuffled(len(w.new)).long()
    if w.phase == "decode":
        rows = [x[:, :, None] for x in m.tokens]
        return lambda: ops.linear_decode_forward_triton(*rows, pool, m.slopes, slots)
    spans = list(zip(slots.tolist(), accumulate(w.new), w.new, strict=True))
    wide = [x.float() for x in m.tokens]  # this kernel takes float32, a sequence at a time

    def call() -> None:
        for slot, end, n in spans:
            row = [x[None, end - n : end].transpose(1, 2) for x in wide]
            _, states = ops.lightning_attention(*row, m.slopes, kv_history=pool[slot][None])
            pool[slot] = states[0, :, -1]

    return call


def fla_lightning(w: Workload, draw: Draw, function: str) -> Call:
    op = getattr(import_module("fla.ops.simple_gla"), function)
    m = Lightning(w, draw)
    q, k, v = (x[None] for x in m.tokens)
    pool, slots = m.states(len(w.new) + 1), draw.shuffled(len(w.new)).long()
    named = {
        "g_gamma": -m.slopes,
        "output_final_state": True,
        "cu_seqlens": draw.starts(w.new).long(),
    }

    def call() -> None:
        _, pool[slots] = op(q, k, v, initial_state=pool[slots], **named)

    return call
