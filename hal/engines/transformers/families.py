"""The model families that the engine attaches to, and the options that it refuses.

An attention function sees only its keywords. A family that keeps part of its rule in the mask
(chunked attention, some windows) would run and be wrong, so families are listed one by one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from hal import HalError


@dataclass(frozen=True)
class Family:
    """Which of transformers' classes mix tokens, by name, and how they are configured."""

    layer_types: tuple[str, ...] = ("full_attention",)
    attention: str | None = None
    latent: str | None = None
    mamba: str | None = None
    lightning: str | None = None
    delta: str | None = None
    # What carries `sliding_window`. Families with neither ignore it in transformers too.
    window_on: Literal["module", "config"] | None = None
    # Gemma 3's modules hold a cap as Gemma 2's do, but never apply it.
    soft_cap: bool = False
    conv_activation: str = "hidden_act"


_WINDOWED = ("full_attention", "sliding_attention")
_HYBRID = ("full_attention", "linear_attention")
_GEMMA3 = Family(_WINDOWED, attention="Gemma3Attention", window_on="module")
_QWEN3_5 = Family(_HYBRID, attention="Qwen3_5Attention", delta="Qwen3_5GatedDeltaNet")
_QWEN3_5_MOE = Family(_HYBRID, attention="Qwen3_5MoeAttention", delta="Qwen3_5MoeGatedDeltaNet")

FAMILIES = {
    "bamba": Family(_HYBRID, attention="BambaAttention", mamba="BambaMixer"),
    "deepseek_v3": Family(latent="DeepseekV3Attention"),
    "falcon_h1": Family(("hybrid",), attention="FalconH1Attention", mamba="FalconH1Mixer"),
    "gemma2": Family(_WINDOWED, attention="Gemma2Attention", window_on="module", soft_cap=True),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt_oss": Family(_WINDOWED, attention="GptOssAttention", window_on="module"),
    "granitemoehybrid": Family(
        _HYBRID, attention="GraniteMoeHybridAttention", mamba="GraniteMoeHybridMambaLayer"
    ),
    "kimi_linear": Family(_HYBRID, latent="KimiLinearAttention", delta="KimiLinearDeltaAttention"),
    "llama": Family(attention="LlamaAttention"),
    "mamba2": Family(("linear_attention",), mamba="Mamba2Mixer"),
    "minimax": Family(
        _HYBRID,
        attention="MiniMaxAttention",
        lightning="MiniMaxLightningAttention",
        window_on="config",
    ),
    "mistral": Family(attention="MistralAttention", window_on="config"),
    "nemotron_h": Family(
        (*_HYBRID, "mlp", "moe"),
        attention="NemotronHAttention",
        mamba="NemotronHMamba2Mixer",
        conv_activation="mamba_hidden_act",
    ),
    "qwen3": Family(_WINDOWED, attention="Qwen3Attention", window_on="module"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": Family(_HYBRID, attention="Qwen3NextAttention", delta="Qwen3NextGatedDeltaNet"),
}

# The other kinds choose their frequencies by the longest position in the call.
_FIXED_ROTARY = ("default", "linear", "llama3", "proportional", "yarn")


def find_family(model_type: object) -> Family:
    """Return the family of a `model_type`, or refuse it."""
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise HalError(
            f"model_type {model_type!r} is not supported; the engine runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]


def check_options(family: Family, config: Any) -> None:
    """Refuse a text configuration that would be computed wrongly, naming every cause."""
    if reasons := list(_objections(family, config)):
        raise HalError(f"this {config.model_type} model is not supported: {'; '.join(reasons)}")


def _objections(family: Family, config: Any) -> Iterator[str]:
    if getattr(config, "use_bidirectional_attention", False):
        yield "use_bidirectional_attention is set, and cached attention is causal"
    if not getattr(config, "is_causal", True):
        yield "is_causal is false, and cached attention is causal"

    rotary = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rotary.values() if isinstance(value, dict)]
    for kind in sorted({each.get("rope_type", "default") for each in [rotary, *by_layer_type]}):
        if kind not in _FIXED_ROTARY:
            yield (
                f"rope_type is {kind!r}, and only {', '.join(_FIXED_ROTARY)} rotate a token "
                "the same way in every batch"
            )

    layer_types = set(getattr(config, "layer_types", None) or ())
    for kind in sorted(layer_types - set(family.layer_types)):
        yield f"layer_types has {kind!r}, and this family runs {', '.join(family.layer_types)}"
    if "sliding_attention" in layer_types and not getattr(config, "sliding_window", None):
        yield "layer_types has 'sliding_attention', and no sliding_window is in effect"

    if (getattr(config, "linear_attn_config", None) or {}).get("gate_lower_bound") is not None:
        yield "gate_lower_bound is set, and transformers' kimi_linear does not apply it"
    if family.mamba or family.delta:
        activation = getattr(config, family.conv_activation)
        if activation not in ("silu", "swish"):
            yield f"{family.conv_activation} is {activation!r}, and the convolution uses silu"
