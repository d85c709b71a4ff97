"""The model families, each described once, for the planner and the engines alike.

The same key means different things in different families, so each is listed by name.
"""

from dataclasses import dataclass

from hal.models.config import layer_types, sparse, specs
from hal.models.config.layer_types import LayerType, Rule
from hal.models.config.specs import Reader


@dataclass(frozen=True)
class Family:
    """How to read the layers of one `model_type` from its configuration.

    Attributes:
        layers: Gives the layers' types, where the file does not list them.
        listed: The types that a file's list may hold. With none, the family ignores such a list.
        attention: Gives the specs of an attention layer.
        state: Gives the specs of a recurrent layer.
        shares_caches: Whether the family heeds `num_kv_shared_layers`.
    """

    layers: Rule = layer_types.all_full
    listed: tuple[LayerType, ...] = ("full",)
    attention: Reader = specs.even_attention
    state: Reader | None = None
    shares_caches: bool = False


_WINDOWED: tuple[LayerType, ...] = ("full", "sliding")
_HYBRID: tuple[LayerType, ...] = ("full", "state")
_COMPRESSED: tuple[LayerType, ...] = ("sliding", "compressed", "compressed_sparse")

_MLA = Family(attention=specs.latent)
_MISTRAL = Family(layer_types.mistral, _WINDOWED)
_ONE_WINDOW = Family(layer_types.one_window, listed=())
_MINIMAX = Family(layer_types.minimax, _HYBRID, specs.minimax, specs.minimax_lightning)
_QWEN_DELTA = Family(layer_types.qwen_delta, _HYBRID, specs.attention, specs.qwen_delta)
_QWEN4_MOE = Family(layer_types.qwen_delta, _HYBRID, sparse.qwen4, sparse.qwen4_delta)

FAMILIES = {
    "bailing_hybrid": Family(layer_types.ling, _HYBRID, specs.latent, specs.ling_lightning),
    "bamba": Family(layer_types.bamba, _HYBRID, state=specs.bamba_mamba),
    "cohere2": Family(layer_types.gemma3, _WINDOWED),
    "deepseek_v2": _MLA,
    "deepseek_v3": _MLA,
    "deepseek_v32": Family(attention=sparse.indexed_latent),
    "deepseek_v4": Family(layer_types.deepseek_v4, _COMPRESSED, sparse.deepseek_v4),
    "falcon_h1": Family(layer_types.all_both, ("both",), state=specs.bamba_mamba),
    "gemma2": Family(layer_types.gemma2, _WINDOWED, specs.gemma2),
    "gemma3_text": Family(layer_types.gemma3, _WINDOWED, specs.gemma3),
    "gemma4_text": Family(layer_types.no_rule, _WINDOWED, specs.gemma4, shares_caches=True),
    "glm4": Family(attention=specs.attention),
    "glm4_moe": Family(),
    "glm_moe_dsa": Family(attention=sparse.glm_indexed_latent),
    "gpt_oss": Family(layer_types.no_rule, _WINDOWED, specs.gpt_oss),
    "granite": Family(attention=specs.granite),
    "granitemoehybrid": Family(layer_types.no_rule, _HYBRID, specs.granite, specs.bamba_mamba),
    "kimi_k2": _MLA,
    "kimi_linear": Family(layer_types.kimi, _HYBRID, specs.latent, specs.kimi_delta),
    "lfm2": Family(layer_types.lfm2, _HYBRID, state=specs.short_conv),
    "llama": Family(attention=specs.llama),
    "llama4_text": Family(layer_types.llama4, ("full", "chunked"), specs.attention),
    "mamba2": Family(layer_types.all_state, ("state",), state=specs.mamba2),
    "mimo_v2_flash": Family(layer_types.mimo, _WINDOWED, specs.mimo),
    "minimax": _MINIMAX,
    "minimax_m1": _MINIMAX,
    "minimax_m2": Family(attention=specs.attention),
    "ministral": _MISTRAL,
    "ministral3": Family(layer_types.one_window, listed=(), attention=specs.attention),
    "mistral": _MISTRAL,
    "mixtral": _ONE_WINDOW,
    "nemotron_h": Family(
        layer_types.nemotron, (*_HYBRID, "none"), specs.attention, specs.nemotron_mamba
    ),
    "olmo3": Family(layer_types.no_rule, _WINDOWED),
    "olmo_hybrid": Family(layer_types.no_rule, _HYBRID, state=specs.qwen_delta),
    "phi3": _ONE_WINDOW,
    "qwen2": Family(layer_types.qwen, _WINDOWED),
    "qwen2_moe": Family(layer_types.qwen2_moe, _WINDOWED),
    "qwen3": Family(layer_types.qwen, _WINDOWED, specs.attention),
    "qwen3_5_moe_text": _QWEN_DELTA,
    "qwen3_5_text": _QWEN_DELTA,
    "qwen3_moe": Family(layer_types.qwen3_moe, listed=()),
    "qwen3_next": _QWEN_DELTA,
    "qwen4_exp_text": _QWEN4_MOE,
    "qwen4_moe_text": _QWEN4_MOE,
    "qwen4_text": Family(layer_types.qwen_delta, _HYBRID, sparse.qwen4, specs.qwen_delta),
    "smollm3": Family(layer_types.smollm3, _WINDOWED),
}

# Models that keep their language model in text_config, and its type where that states none.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "kimi_k2",
    "kimi_k3": "kimi_linear",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_exp": "qwen4_exp_text",
    "qwen4_moe": "qwen4_moe_text",
}
