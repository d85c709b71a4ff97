"""Plain torch for the C++ operators that vLLM's CPU platform calls, and for a slow Triton norm."""

import functools

import torch
from torch.nn import functional
from vllm.model_executor.layers import utils as linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.linear import bailing_linear_attn
from vllm.platforms import PlatformEnum
from vllm.third_party.flash_linear_attention.ops import layernorm_guard
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_on_cpu.experts import Experts


@functools.cache  # which also keeps the library, and so its operators, alive
def install():
    library = torch.library.Library("_C", "FRAGMENT")
    for name, schema, function in (
        ("init_cpu_memory_env", "(int[] nodes) -> ()", lambda nodes: None),  # NUMA binding
        ("cpu_topk_topp_exact", "(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()", _keep_top),
    ):
        library.define(name + schema)
        library.impl(name, function, "CompositeExplicitAutograd")
    linear.dispatch_cpu_unquantized_gemm = _use_torch_linear
    linear.check_cpu_sgl_kernel = lambda *sizes: False  # an embedding's, on a processor with AMX
    cpu_moe.CPUUnquantizedExperts = cpu_moe.X86CPUUnquantizedExperts = Experts
    cpu_moe.ArmCPUUnquantizedExperts = Experts
    layernorm_guard.rmsnorm_fn = bailing_linear_attn.layernorm_fn = _gated_rms_norm
    DeviceRuntimeFactory.register(PlatformEnum.CPU, "vllm_on_cpu.offloading", "Runtime")
    return library


def _keep_top(logits, k, p):
    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def _use_torch_linear(layer, *arguments, **options):
    """vLLM would repack the weight, and a convolution's too, for kernels that are not there."""
    layer.cpu_linear = functional.linear


def _gated_rms_norm(
    x, weight, bias, *, eps, z=None, group_size=None, norm_before_gate=True, is_rms_norm=True,
    activation="swish",
):  # fmt: skip
    assert bias is None and is_rms_norm
    gate = 1.0
    if z is not None:
        gate = z.float().sigmoid() if activation == "sigmoid" else functional.silu(z.float())
    y = x.float() if norm_before_gate else x.float() * gate
    size = group_size or y.shape[-1]
    y = functional.rms_norm(y.unflatten(-1, (-1, size)), (size,), eps=eps).flatten(-2) * weight
    return (y * gate if norm_before_gate else y).to(x.dtype)
