"""The backend and the metadata that all of hal's layers show to vLLM."""

from typing import Any

from typing_extensions import override
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.linear_attn import LinearAttentionMetadata

import hal
from hal.engines.vllm.overrides import extends_vllm


class Planned(LinearAttentionMetadata):
    """A step, in the place of vLLM's metadata.

    vLLM's MLA and lightning layers read the counts to divide a batch into prefill and decode.
    These send all of it down one path, since hal makes that choice itself.
    """

    def __init__(self, step: hal.Step, tokens: int) -> None:
        super().__init__(
            num_prefills=0,
            num_prefill_tokens=tokens,
            num_decodes=0,
            num_decode_tokens=0,
            query_start_loc=None,
            seq_lens=None,
            state_indices_tensor=None,
        )
        self.step, self.num_actual_tokens = step, tokens


def current_step(layer: str) -> hal.Step | None:
    """None while vLLM profiles or compiles the model without caches."""
    metadata = get_forward_context().attn_metadata
    return None if metadata is None else metadata[layer].step


@extends_vllm
class Builder(AttentionMetadataBuilder):
    """vLLM asks a builder only for a draft model's own passes. The model state plans the rest."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._layer = self.vllm_config.compilation_config.static_forward_context[
            self.layer_names[0]
        ]

    @classmethod
    @override
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """The model state lowers this where a kernel cannot be captured."""
        return AttentionCGSupport.UNIFORM_BATCH

    @override
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Planned:
        planned: Planned = self._layer.impl.drafter.plan_pass(common_attn_metadata)
        return planned


class Backend(AttentionBackend):
    @staticmethod
    @override
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in an enum, and keeps this one for plugins

    @staticmethod
    @override
    def get_builder_cls() -> type[Builder]:
        return Builder
