"""Plain torch for the C++ and Triton operators that vLLM's CPU platform calls."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers import utils as linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.linear import bailing_linear_attn
from vllm.third_party.flash_linear_attention.ops import layernorm_guard
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops import topk_topp_sampler

from hal.engines.vllm.cpu import drafting, rejection
from hal.engines.vllm.cpu.experts import Experts


@functools.cache  # which also keeps the library, and so its operators, alive
def install() -> torch.library.Library:
    library = torch.library.Library("_C", "FRAGMENT")
    for name, schema, function in (
        ("init_cpu_memory_env", "(int[] nodes) -> ()", lambda nodes: None),  # NUMA binding
        ("greedy_argmax", "(Tensor logits) -> Tensor", lambda logits: logits.argmax(-1)),
        ("fused_gumbel_argmax", "(Tensor logits, Tensor seeds) -> Tensor", _sample),
    ):
        if not hasattr(torch.ops._C, name):
            library.define(name + schema)
            library.impl(name, function, "CompositeExplicitAutograd")
    slots = "vllm.v1.worker.block_table.ComputeSlotMappingKernel.kernel"
    register_kernels({slots: _locate_tokens, **rejection.KERNELS, **drafting.KERNELS})
    linear.dispatch_cpu_unquantized_gemm = _use_torch_linear
    cpu_moe.CPUUnquantizedExperts = cpu_moe.X86CPUUnquantizedExperts = Experts
    cpu_moe.ArmCPUUnquantizedExperts = Experts
    layernorm_guard.rmsnorm_fn = bailing_linear_attn.layernorm_fn = _gated_rms_norm
    # A step without drafts has no rows here, on which vLLM's version for a CPU fails.
    keep = topk_topp_sampler.apply_top_k_only
    topk_topp_sampler.apply_top_k_only = lambda logits, k: keep(logits, k) if len(k) else logits
    return library


def _sample(logits: Tensor, seeds: Tensor) -> Tensor:
    draws = [
        torch.multinomial(row.softmax(0), 1, generator=torch.Generator().manual_seed(seed))
        for row, seed in zip(logits, seeds.tolist())
    ]
    return torch.cat(draws)


def _locate_tokens(
    tokens: int,
    most: int,
    starts: Tensor,
    positions: Tensor,
    table: Tensor,
    stride: int,
    locations: Tensor,
    block_size: int,
    *context_parallel: int,  # refused
) -> None:
    rows = torch.repeat_interleave(starts.diff())
    locations[:tokens] = table[rows, positions // block_size] * block_size + positions % block_size
    locations[tokens:most] = -1


def _use_torch_linear(layer: Any, remove_weight: bool) -> None:
    """vLLM would repack the weight, and a convolution's too, for kernels that are not there."""
    layer.cpu_linear = functional.linear


def _gated_rms_norm(
    x: Tensor,
    weight: Tensor,
    bias: None,
    *,
    eps: float,
    z: Tensor | None = None,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = True,
    activation: str = "swish",
) -> Tensor:
    if bias is not None or not is_rms_norm:
        raise NotImplementedError("only an RMS norm without bias runs on a CPU")
    gate: Any = 1.0
    if z is not None:
        gate = z.float().sigmoid() if activation == "sigmoid" else functional.silu(z.float())
    y = x.float() if norm_before_gate else x.float() * gate
    size = group_size or y.shape[-1]
    y = functional.rms_norm(y.unflatten(-1, (-1, size)), (size,), eps=eps).flatten(-2) * weight
    return (y * gate if norm_before_gate else y).to(x.dtype)
