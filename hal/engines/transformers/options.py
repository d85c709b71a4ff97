"""What a transformers configuration alone tells: its family, and the options that are refused."""

from collections.abc import Iterator
from typing import Any

import hal
from hal.models.description import Description, is_listed

_FIXED_ROTARY = ("default", "linear", "llama3", "proportional", "yarn")
# Beyond some length, these choose their frequencies by the longest position in the call.
_GROWING_ROTARY = ("dynamic", "longrope")
_ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
# Keys of published files that transformers does not read, and what its code amounts to.
_UNREAD = {
    "deepseek_v32": {"rope_interleave": True, "indexer_rope_interleave": False},
    "glm_moe_dsa": {"rope_interleave": True, "indexer_rope_interleave": True},
}


def describe(config: Any) -> Description | None:
    """The configuration as its family reads it, or None if the family is not listed.

    Raises:
        hal.HalError: If the model would be computed wrongly. It names every cause.
    """
    values = config.to_dict()
    # A checkpoint's own code may build anything under a known model_type.
    own_code = not type(config).__module__.startswith("transformers.")
    description = None
    reasons = list(_against_any(config.get_text_config()))
    if getattr(config, "is_encoder_decoder", False):
        reasons.append("it has an encoder, and hal serves no cross-attention")
    if own_code or not is_listed(values):
        reasons += _against_unlisted(config.get_text_config())
    elif not reasons:
        description = Description.read(values)
        reasons += _against_listed(description)
    if reasons:
        raise unsupported(config, "; ".join(reasons))
    return description


def unsupported(config: Any, why: str) -> hal.HalError:
    return hal.HalError(f"this {config.model_type} model is not supported: {why}")


def rotary_limit(config: Any) -> int | None:
    """The length up to which a token is rotated the same way in every batch, if there is one."""
    text, limits = config.get_text_config(), []
    for rotary in _rotary_settings(text):
        if rotary.get("rope_type") == "dynamic":
            limits.append(text.max_position_embeddings)
        elif rotary.get("rope_type") == "longrope":
            limits.append(rotary["original_max_position_embeddings"])
    return min(limits, default=None)


def _rotary_settings(text: Any) -> list[dict[str, Any]]:
    rotary = getattr(text, "rope_parameters", None) or {}
    return [rotary, *(value for value in rotary.values() if isinstance(value, dict))]


def _against_any(text: Any) -> Iterator[str]:
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        yield "use_bidirectional_attention is set, and cached attention is causal"
    if not getattr(text, "is_causal", True):
        yield "is_causal is false, and cached attention is causal"
    known = _FIXED_ROTARY + _GROWING_ROTARY
    for kind in sorted({each.get("rope_type", "default") for each in _rotary_settings(text)}):
        if kind not in known:
            yield f"rope_type is {kind!r}, and the engine knows only {', '.join(known)}"


def _against_unlisted(text: Any) -> Iterator[str]:
    for kind in sorted(set(getattr(text, "layer_types", None) or ()) - set(_ATTENTION_TYPES)):
        yield f"layer_types has {kind!r}, which hal serves only in the families that it lists"


def _against_listed(description: Description) -> Iterator[str]:
    fields, specs = description.fields, description.specs().values()
    for key, applied in _UNREAD.get(description.model_type, {}).items():
        if fields.given(key) and fields.flag(key) != applied:
            yield f"{key} is {str(not applied).lower()}, and transformers does not apply it"
    if (fields.values.get("linear_attn_config") or {}).get("gate_lower_bound") is not None:
        yield "gate_lower_bound is set, and transformers' kimi_linear does not apply it"
    if any(isinstance(spec, hal.CausalConv) and spec.activation for spec in specs):
        key = fields.need("mamba_hidden_act", "hidden_act")
        if fields.text(key) not in ("silu", "swish"):
            yield f"{key} is {fields.text(key)!r}, and the convolution uses silu"
