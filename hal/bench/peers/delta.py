"""The peers' kernels for the gated delta rule. Most keep a state as [V, K], and hal as [K, V]."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from hal.bench.draw import Draw
from hal.bench.mixers import Delta, Kda
from hal.bench.peers.slots import ACCEPTED, Contender, Slots
from hal.bench.peers.state import MAMBA_OPS
from hal.bench.workloads import Workload

VLLM_OPS = "vllm.third_party.flash_linear_attention.ops"


def _raw_steps(m: Delta) -> Tensor:
    """β as a bfloat16 logit. The mixer, and so the reference, gets what that rounds to."""
    raw = m.tokens[4].logit(1e-3).bfloat16()
    m.tokens[4] = raw.float().sigmoid()
    return raw


def raw_gates(m: Delta) -> dict[str, Tensor]:
    """In the same way, the inputs of g = -exp(A_log)·softplus(a + dt_bias) and β = sigmoid(b)."""
    g = m.tokens[3]
    a = (-g).expm1().log().bfloat16()
    g.copy_(-torch.nn.functional.softplus(a.float()))
    zeros = torch.zeros_like(g[0])
    return {"a": a, "b": _raw_steps(m), "A_log": zeros, "dt_bias": zeros}


def _prefill(rows: Slots, scan: Callable[[Tensor], tuple[Tensor, Tensor]], bare: bool) -> Contender:
    """`scan` takes the rows' states and gives the output and the new states. vLLM's kernels move
    those from and to the slots, which is not timed if the peer is `bare`."""
    gather = import_module(f"{MAMBA_OPS}.gather_initial_states").gather_initial_states
    scatter = import_module(f"{MAMBA_OPS}.scatter_states").scatter_states
    resumed = torch.ones_like(rows.slots, dtype=torch.bool)
    initial = gather(rows.pool, rows.slots, resumed)
    if bare:
        return rows.repeating(
            lambda: scan(initial)[0], lambda: scatter(rows.pool, scan(initial)[1], rows.slots)
        )

    def call() -> Tensor:
        out, final = scan(gather(rows.pool, rows.slots, resumed))
        scatter(rows.pool, final, rows.slots)
        return out

    return rows.repeating(call)


def flashinfer_chunk(w: Workload, draw: Draw, bare: bool = False) -> Contender:
    """It takes normalised q and k, exp(g) and a float32 β. Bare, making those is not timed either:
    vLLM can fuse that into its convolution."""
    op = import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    normalised = import_module(f"{VLLM_OPS}.l2norm").l2norm_fwd
    m = Delta(w, draw)
    v, q, k, g, beta = m.tokens
    final = m.states(len(w.new))
    named = {"cu_seqlens": draw.starts(w.new).long(), "output_final_state": True}
    named |= {"output": torch.empty_like(v), "output_state": final}

    def prepared() -> dict[str, Tensor]:
        return {"q": normalised(q), "k": normalised(k), "g": g.exp(), "beta": beta.float()}

    ready = prepared()

    def scan(initial: Tensor) -> Any:
        return op(v=v, initial_state=initial, **(ready if bare else prepared()), **named)

    return _prefill(Slots(w, m, transposed=True), scan, bare)


def fla_chunk(w: Workload, draw: Draw) -> Contender:
    op = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    m = Delta(w, draw)
    v, q, k, g, beta = (x[None] for x in m.tokens)
    rows = Slots(w, m)
    pool, slots = rows.pool, rows.slots.long()
    named = {
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": draw.starts(w.new).long(),
    }

    def call() -> Any:
        out, pool[slots] = op(q, k, v, g, beta, initial_state=pool[slots], **named)
        return out

    return rows.repeating(call)


def _bounded_inputs(m: Kda) -> tuple[list[Tensor], Tensor, Tensor]:
    """q, k, v and bfloat16 logits of g = lowest_gate·sigmoid and of β; A_log; and dt_bias."""
    v, q, k, g, _ = m.tokens
    raw = (g / m.lowest_gate).logit(1e-3).bfloat16()
    g.copy_(raw.float().sigmoid() * m.lowest_gate)
    inputs = [x[None] for x in (q, k, v, raw, _raw_steps(m))]
    return inputs, g.new_zeros(g.shape[1]), g.new_zeros(g.shape[1:])


def flashkda(w: Workload, draw: Draw, bare: bool = False) -> Contender:
    import_module("vllm._flashkda_C")
    ops, m = torch.ops._flashkda_C, Kda(w, draw)
    inputs, A_log, bias = _bounded_inputs(m)
    out, final, starts = torch.empty_like(m.tokens[0]), m.states(len(w.new)), draw.starts(w.new)
    workspace = out.new_empty(ops.get_workspace_size(*out.shape[:2], len(w.new)), dtype=torch.uint8)
    scale, gates = m.spec.key_dim**-0.5, (A_log, bias, m.lowest_gate)

    def scan(initial: Tensor) -> tuple[Tensor, Tensor]:
        ops.fwd(*inputs, scale, out[None], workspace, *gates, starts, initial, final)
        return out, final

    return _prefill(Slots(w, m, transposed=True), scan, bare)


def fla_kda(w: Workload, draw: Draw) -> Contender:
    op, m = import_module("fla.ops.kda").chunk_kda, Kda(w, draw)
    inputs, A_log, bias = _bounded_inputs(m)
    named = {
        "cu_seqlens": draw.starts(w.new).long(),
        "A_log": A_log,
        "dt_bias": bias.flatten(),
        "safe_gate": True,
        "lower_bound": m.lowest_gate,
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "state_v_first": True,
        "output_final_state": True,
    }

    @torch.no_grad()
    def scan(initial: Tensor) -> Any:
        return op(*inputs, initial_state=initial, **named)

    return _prefill(Slots(w, m, transposed=True), scan, bare=False)


def _in_place(w: Workload, m: Delta) -> tuple[Slots, dict[str, Any]]:
    """A row has a slot for each of its tokens, and starts from that of the last one accepted."""
    rows = Slots(w, m, transposed=True, per_row=w.new[0])
    named = {"initial_state": rows.pool, "use_qk_l2norm_in_kernel": True}
    if w.phase == "decode":
        return rows, named | {"ssm_state_indices": rows.slots}
    table, accepted = rows.slots.view(len(w.new), -1), m.draw.ints([ACCEPTED] * len(w.new))
    return rows, named | {"ssm_state_indices": table, "num_accepted_tokens": accepted}


def vllm_recurrent(w: Workload, draw: Draw) -> Contender:
    """The one that takes g and β, as hal does."""
    op = import_module(f"{VLLM_OPS}.fused_recurrent").fused_recurrent_gated_delta_rule
    m = Delta(w, draw)
    v, q, k, g, beta = (x[None] for x in m.tokens)
    rows, named = _in_place(w, m)
    named["cu_seqlens"] = draw.starts(w.new)
    return rows.repeating(lambda: op(q, k, v, g, beta, **named)[0])


def vllm_gating(w: Workload, draw: Draw) -> Contender:
    """What vLLM's Qwen3-Next verifies with, and decodes with in a mixed batch."""
    op = import_module(f"{VLLM_OPS}.fused_sigmoid_gating").fused_sigmoid_gating_delta_rule_update
    m = Delta(w, draw)
    v, q, k = (x[None] for x in m.tokens[:3])
    rows, named = _in_place(w, m)
    named |= raw_gates(m) | {"cu_seqlens": draw.starts(w.new)}
    return rows.repeating(lambda: op(q=q, k=k, v=v, **named)[0])


def vllm_packed(w: Workload, draw: Draw) -> Contender:
    """What it decodes with otherwise."""
    op = import_module(f"{VLLM_OPS}.fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode
    m = Delta(w, draw)
    v, q, k = m.tokens[:3]
    mixed, out = torch.cat([q, k, v], 1).flatten(1), torch.empty_like(v[:, None])
    rows, named = _in_place(w, m)
    named |= raw_gates(m)

    def call() -> Tensor:
        op(mixed, scale=m.spec.key_dim**-0.5, out=out, **named)
        return out

    return rows.repeating(call)
