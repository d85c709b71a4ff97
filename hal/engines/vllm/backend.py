"""The backend and the metadata that all of hal's layers show to vLLM."""

from typing import Any

from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.linear_attn import LinearAttentionMetadata

import hal


class Planned(LinearAttentionMetadata):
    """A step, in the place of vLLM's metadata.

    vLLM's MLA and lightning layers read the counts to divide a batch into prefill and decode.
    These send all of it down one path, since hal makes that choice itself.
    """

    def __init__(self, step: hal.Step, tokens: int) -> None:
        super().__init__(0, tokens, 0, 0, None, None, None)
        self.step, self.num_actual_tokens = step, tokens


def current_step(layer: str) -> hal.Step | None:
    """None while vLLM profiles or compiles the model without caches."""
    metadata = get_forward_context().attn_metadata
    return None if metadata is None else metadata[layer].step


class Builder(AttentionMetadataBuilder):
    """Passes vLLM's description of a batch on: the runner plans one step for all cache groups."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Short rows come first, so that no kernel has to gather its rows.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        return common_attn_metadata


class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in an enum, and keeps this one for plugins

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


class Capturable(Backend):
    """What the runner reports in place of the layers' backends, if its kernels can be captured."""

    class Builder(Builder):
        _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    @staticmethod
    def get_builder_cls() -> "type[Capturable.Builder]":
        return Capturable.Builder
