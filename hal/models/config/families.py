"""The families that can be planned. Like keys mean unlike things, so each is listed by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hal.errors import HalError
from hal.models.config import kinds, mixers
from hal.models.config.fields import Fields
from hal.models.config.kinds import Kind, Rule
from hal.models.config.mixers import Mixer, Site
from hal.ops.base import Spec


class Family(NamedTuple):
    kinds: tuple[Kind, ...]
    rule: Rule  # for files that do not list their layers' types
    attention: Mixer | None = None
    state: Mixer | None = None
    shares: bool = False  # whether it heeds num_kv_shared_layers


_WINDOWED: tuple[Kind, ...] = ("full", "sliding")
_HYBRID: tuple[Kind, ...] = ("full", "state")
_MLA = Family(("full",), kinds.all_of("full"), mixers.latent)
_MINIMAX = Family(_HYBRID, kinds.minimax, mixers.minimax, mixers.minimax_lightning)
_QWEN_DELTA = Family(
    _HYBRID,
    kinds.every_nth("state", "full_attention_interval"),
    mixers.attention,
    mixers.qwen_delta,
)
_GEMMA_RULE = kinds.every_nth("sliding", "sliding_window_pattern", "_sliding_window_pattern")
_LING_RULE = kinds.every_nth("state", "layer_group_size")

FAMILIES = {
    "bailing_hybrid": Family(_HYBRID, _LING_RULE, mixers.latent, mixers.ling_lightning),
    "bamba": Family(_HYBRID, kinds.bamba, mixers.even_attention, mixers.bamba_mamba),
    "deepseek_v3": _MLA,
    "falcon_h1": Family(("both",), kinds.all_of("both"), mixers.even_attention, mixers.bamba_mamba),
    "gemma2": Family(_WINDOWED, kinds.alternating, mixers.gemma2),
    "gemma3_text": Family(_WINDOWED, _GEMMA_RULE, mixers.gemma3),
    "gemma4_text": Family(_WINDOWED, kinds.listed, mixers.gemma4, shares=True),
    "glm_moe_dsa": _MLA._replace(attention=mixers.indexed_latent),
    "gpt_oss": Family(_WINDOWED, kinds.listed, mixers.gpt_oss),
    "granitemoehybrid": Family(_HYBRID, kinds.listed, mixers.granite, mixers.bamba_mamba),
    "kimi_k2": _MLA,
    "kimi_linear": Family(_HYBRID, kinds.kimi, mixers.latent, mixers.kimi_delta),
    "llama": Family(("full",), kinds.all_of("full"), mixers.llama),
    "mamba2": Family(("state",), kinds.all_of("state"), state=mixers.mamba2),
    "minimax": _MINIMAX,
    "minimax_m1": _MINIMAX,
    "mistral": Family(_WINDOWED, kinds.mistral, mixers.even_attention),
    "nemotron_h": Family(
        (*_HYBRID, "none"), kinds.nemotron, mixers.attention, mixers.nemotron_mamba
    ),
    "qwen3": Family(_WINDOWED, kinds.qwen3, mixers.attention),
    "qwen3_5_moe_text": _QWEN_DELTA,
    "qwen3_5_text": _QWEN_DELTA,
    "qwen3_next": _QWEN_DELTA,
}
# Models that keep their language model in text_config, and its type where that states none.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "kimi_k2",
    "kimi_k3": "kimi_linear",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# Ling 3.0 has another recurrence under the same model_type.
_LING = "BailingMoeV2_5ForCausalLM"


@dataclass(frozen=True)
class Model:
    """The language model of a configuration."""

    model_type: str
    family: Family
    fields: Fields
    outer: Fields

    @staticmethod
    def read(config: Mapping[str, Any]) -> "Model":
        outer = fields = Fields(config)
        name = outer.text("model_type")
        if name in WRAPPERS:
            fields = outer.inner("text_config")
            name = fields.text("model_type") if fields.given("model_type") else WRAPPERS[name]
        if name not in FAMILIES:
            known = ", ".join(sorted(FAMILIES if fields.prefix else FAMILIES | WRAPPERS))
            raise HalError(f"{fields.prefix}model_type {name!r:.80} is unknown; hal plans {known}")
        if fields.values.get("use_bidirectional_attention") in (True, "all"):
            fields.refuse("use_bidirectional_attention", "off: only causal attention has a cache")
        if name == "bailing_hybrid" and _LING not in fields.entries("architectures"):
            fields.refuse("architectures", f"[{_LING!r}]: hal plans no other Ling")
        return Model(name, FAMILIES[name], fields, outer)

    @property
    def dtype(self) -> torch.dtype | None:
        keys = "dtype", "torch_dtype"
        return self.fields.dtype(*keys) or self.outer.dtype(*keys)

    @property
    def context(self) -> int | None:
        key = self.fields.given("max_position_embeddings", "model_max_length")
        return self.fields.size(key) if key else None

    def layers(
        self, ranks: int, cache_dtype: torch.dtype | None
    ) -> tuple[dict[str, Spec], dict[str, str]]:
        """One rank's specs, and which layers read another's cache."""
        family = self.family
        specs: dict[str, Spec] = {}
        found = kinds.read_kinds(self.fields, family.kinds, family.rule)
        own = self._overrides(len(found))
        for index, kind in enumerate(found):
            site = Site(own.get(index, self.fields), index, kind == "sliding", ranks, cache_dtype)
            for mixer, serves in (family.state, ("state",)), (family.attention, _WINDOWED):
                if mixer and kind in (*serves, "both"):
                    specs |= {f"{index}.{suffix}": spec for suffix, spec in mixer(site).items()}
        if not specs:
            raise HalError("no layer of this model has a cache")
        return specs, self._shared(found)

    def _overrides(self, layers: int) -> dict[int, Fields]:
        """transformers saves what differs between layers under their numbers."""
        if not self.fields.given("per_layer_config"):
            return {}
        table, found = self.fields.inner("per_layer_config"), {}
        for key in table.values:
            text = str(key)
            if not (text.isdecimal() and len(text) < 9 and int(text) < layers):
                raise HalError(f"per_layer_config names layer {key!r:.80}, and there are {layers}")
            found[int(text)] = self.fields.over(table.inner(key).values)
        return found

    def _shared(self, found: list[Kind]) -> dict[str, str]:
        """Each of the last layers reads the latest layer of its kind that has a cache."""
        key = "num_kv_shared_layers"
        if not (self.family.shares and self.fields.given(key)):
            return {}
        first = len(found) - self.fields.size(key, least=0, most=len(found) - 1)
        owners = {kind: index for index, kind in enumerate(found[:first])}
        if set(found) != set(owners):
            self.fields.refuse(key, "small enough to leave a cache of each kind")
        return {f"{i}.attn": f"{owners[found[i]]}.attn" for i in range(first, len(found))}
