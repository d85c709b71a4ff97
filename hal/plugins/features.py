"""Which of a spec's fields a kernel knows. It is never given a spec that sets another."""

from dataclasses import fields
from typing import Any

from hal.ops.attention import Attention
from hal.ops.base import Role, Spec
from hal.ops.compressor import Compressor
from hal.ops.conv import CausalConv
from hal.ops.delta import GatedDelta
from hal.ops.indexer import Indexer
from hal.ops.latent import LatentAttention
from hal.ops.linear import LinearAttention
from hal.ops.mamba2 import Mamba2
from hal.ops.ragged import RaggedAttention
from hal.ops.sparse import SparseAttention
from hal.plugins.kernel import Kernel

# The fields of interface 1, which every kernel serves or declines by itself. Never extend an entry:
# a new field is a feature, which kernels opt in to.
BASELINE: dict[type[Spec], str] = {
    Attention: "heads kv_heads head_dim value_dim scale window soft_cap sinks cache_dtype",
    RaggedAttention: "heads kv_heads head_dim value_dim scale causal",
    LatentAttention: "heads latent_dim nope_dim rope_dim value_dim scale cache_dtype",
    CausalConv: "channels width activation",
    Mamba2: "heads head_dim state_size groups dt_limit state_dtype",
    LinearAttention: "heads key_dim value_dim scale state_dtype",
    GatedDelta: "heads key_heads key_dim value_dim per_channel state_dtype",
    Indexer: "heads head_dim top_k ratio cache_dtype",
    SparseAttention: (
        "heads kv_heads head_dim value_dim scale top_k window ratio sinks shared_kv cache_dtype "
        "scale_block rope_dim"
    ),
    Compressor: "channels ratio gated overlap",
}


def unknown_feature(kernel: type[Kernel[Any]], spec: Spec, role: Role) -> str | None:
    """Why the kernel cannot serve the spec, if that sets a field that it does not know."""
    known = set(kernel.features)
    if role in ("write", "gather"):
        known.update(spec.unstored_fields)
    for kind in type(spec).__mro__:
        if kind in BASELINE:
            known.update(BASELINE[kind].split())
        elif kind in kernel.specs:  # an outside mixer, whose kernels come with it
            known.update(field.name for field in fields(kind))
    for field in fields(spec):
        value = getattr(spec, field.name)
        if field.name not in known and value != field.default:
            return f"its features do not include {field.name}, which is {value!r:.80}"
    return None
