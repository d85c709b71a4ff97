"""Finding a model's layers that keep a cache, all of which hal must serve."""

from typing import Any

from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from hal.engines.vllm.attention import LatentBackend, LatentLayer, PagedBackend
from hal.engines.vllm.overrides import replace_attribute
from hal.engines.vllm.refusals import refusal
from hal.engines.vllm.state import StateLayer

# A subclass of a layer or of a backend changes the mask or the cache, so types must be exact.
BACKENDS = {
    Attention: PagedBackend,
    ChunkedLocalAttention: PagedBackend,
    MLAAttention: LatentBackend,
}
KIMI_LATENT = "vllm.models.kimi_k3.nvidia.mla.MultiHeadLatentAttention"


def cached_layers(config: Any) -> dict[str, Any]:
    registered = config.compilation_config.static_forward_context
    return {name: x for name, x in registered.items() if isinstance(x, AttentionLayerBase)}


def adopt_layers(config: Any) -> None:
    """Give hal's subclass to the layers that vLLM does not let a plugin replace."""
    for layer in cached_layers(config).values():
        if type(layer) is ChunkedLocalAttention and issubclass(layer.attn_backend, PagedBackend):
            # vLLM's subclass cuts each row into one for every chunk, and rules out whole graphs.
            replace_attribute(layer, "attn_backend", PagedBackend)
        if f"{type(layer).__module__}.{type(layer).__name__}" == KIMI_LATENT:
            from hal.engines.vllm.kimi import KimiLatent  # which loads all of that model's code

            layer.__class__ = KimiLatent


def served_layers(config: Any) -> dict[str, Any]:
    """This rank's layers that keep a cache. Refuses the model unless hal runs them all."""
    layers = cached_layers(config)
    for name, layer in layers.items():
        if isinstance(layer, StateLayer):
            if layer.is_draft_layer:
                raise refusal(
                    f"layer {name!r}: vLLM never takes back a draft model's recurrent state"
                )
            continue
        expected = LatentBackend if isinstance(layer, LatentLayer) else BACKENDS.get(type(layer))
        if expected is None:
            raise refusal(f"layer {name!r}, which is a {type(layer).__name__}")
        if (backend := layer.get_attn_backend()) is not expected:
            raise refusal(f"layer {name!r}, which needs {backend.__name__}")
    if not layers:
        raise refusal("a model without attention or state layers")
    return layers
