"""The peers' kernels for the gated delta rule. vLLM's update their slots in place."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from hal.bench.draw import Draw
from hal.bench.mixers import Delta
from hal.bench.peers.state import Call
from hal.bench.workloads import Workload

VLLM_OPS = "vllm.third_party.flash_linear_attention.ops"


def fla_chunk(w: Workload, draw: Draw) -> Call:
    op = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    m = Delta(w, draw)
    v, q, k, g, beta = (x[None] for x in m.tokens)
    pool, slots = m.states(len(w.new) + 1), draw.shuffled(len(w.new)).long()
    named = {
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": draw.starts(w.new).long(),
    }

    def call() -> None:
        _, pool[slots] = op(q, k, v, g, beta, initial_state=pool[slots], **named)

    return call


def _in_place(w: Workload, m: Delta) -> dict[str, Any]:
    """A row has a slot for each of its tokens, and starts from that of the last one accepted."""
    rows, slots = len(w.new), m.draw.shuffled(sum(w.new))
    named = {"initial_state": m.states(len(slots) + 1), "use_qk_l2norm_in_kernel": True}
    if w.phase == "decode":
        return named | {"ssm_state_indices": slots}
    accepted = m.draw.ints([2] * rows)
    return named | {"ssm_state_indices": slots.view(rows, -1), "num_accepted_tokens": accepted}


def _raw_gates(m: Delta) -> dict[str, Tensor]:
    """The same g and β, as the inputs of -exp(A_log)·softplus(a + dt_bias) and sigmoid(b)."""
    *_, g, beta = m.tokens
    a, b = (-g).expm1().log().to(beta.dtype), beta.logit()
    return {"a": a, "b": b, "A_log": torch.zeros_like(g[0]), "dt_bias": torch.zeros_like(g[0])}


def vllm_recurrent(w: Workload, draw: Draw) -> Call:
    """The one that takes g and β, as hal does."""
    op = import_module(f"{VLLM_OPS}.fused_recurrent").fused_recurrent_gated_delta_rule
    m = Delta(w, draw)
    v, q, k, g, beta = (x[None] for x in m.tokens)
    named = _in_place(w, m) | {"cu_seqlens": draw.starts(w.new)}
    return lambda: op(q, k, v, g, beta, **named)


def vllm_gating(w: Workload, draw: Draw) -> Call:
    """What vLLM's Qwen3-Next verifies with, and decodes with in a mixed batch."""
    op = import_module(f"{VLLM_OPS}.fused_sigmoid_gating").fused_sigmoid_gating_delta_rule_update
    m = Delta(w, draw)
    v, q, k = (x[None] for x in m.tokens[:3])
    named = _in_place(w, m) | _raw_gates(m) | {"cu_seqlens": draw.starts(w.new)}
    return lambda: op(q=q, k=k, v=v, **named)


def vllm_packed(w: Workload, draw: Draw) -> Call:
    """What it decodes with otherwise."""
    op = import_module(f"{VLLM_OPS}.fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode
    m = Delta(w, draw)
    v, q, k = m.tokens[:3]
    mixed, out = torch.cat([q, k, v], 1).flatten(1), torch.empty_like(v[:, None])
    named = _in_place(w, m) | _raw_gates(m)
    return lambda: op(mixed, scale=m.spec.key_dim**-0.5, out=out, **named)
