"""The language model of a configuration: its family, and the specs of its layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hal.errors import HalError
from hal.models.config.fields import Fields, shown
from hal.models.config.layer_types import LayerType, read_layer_types
from hal.models.config.specs import LayerConfig
from hal.models.families import FAMILIES, WRAPPERS, Family
from hal.ops.base import Spec

# Ling 3.0 has another recurrence under the same model_type.
_LING = "BailingMoeV2_5ForCausalLM"
_PREDICTION_KEYS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_layers",
    "num_mtp_modules",
)


def is_listed(config: Mapping[str, Any]) -> bool:
    """Whether the configuration names a family of the table, directly or in a known wrapper."""
    name = config.get("model_type")
    if isinstance(name, str) and name in WRAPPERS:
        inner = config.get("text_config")
        name = (inner.get("model_type") if isinstance(inner, Mapping) else None) or WRAPPERS[name]
    return isinstance(name, str) and name in FAMILIES


@dataclass(frozen=True)
class Description:
    """A configuration, read by its family's rules."""

    model_type: str
    family: Family
    fields: Fields  # of the language model
    outer: Fields  # of the whole file

    @staticmethod
    def read(config: Mapping[str, Any]) -> "Description":
        outer = fields = Fields(config)
        name = outer.text("model_type")
        if name in WRAPPERS:
            fields = outer.inner("text_config")
            name = fields.text("model_type") if fields.given("model_type") else WRAPPERS[name]
        if name not in FAMILIES:
            known = ", ".join(sorted(FAMILIES if fields.prefix else FAMILIES | WRAPPERS))
            raise HalError(f"{fields.prefix}model_type {shown(name)} is unknown; hal plans {known}")
        if fields.values.get("use_bidirectional_attention") in (True, "all"):
            fields.refuse("use_bidirectional_attention", "off: only causal attention has a cache")
        if name == "bailing_hybrid" and _LING not in fields.entries("architectures"):
            fields.refuse("architectures", f"[{_LING!r}]: hal plans no other Ling")
        return Description(model_type=name, family=FAMILIES[name], fields=fields, outer=outer)

    @property
    def dtype(self) -> torch.dtype | None:
        keys = "dtype", "torch_dtype"
        return self.fields.dtype(*keys) or self.outer.dtype(*keys)

    @property
    def context(self) -> int | None:
        key = self.fields.given("max_position_embeddings", "model_max_length")
        return self.fields.size(key) if key else None

    @property
    def prediction_layers(self) -> int:
        """The layers of multi-token prediction, which are extra to the model's own."""
        key = self.fields.given(*_PREDICTION_KEYS)
        return self.fields.size(key, least=0) if key else 0

    @property
    def layer_types(self) -> list[LayerType]:
        return read_layer_types(self.fields, listed=self.family.listed, rule=self.family.layers)

    def specs(
        self, *, ranks: int = 1, cache_dtype: torch.dtype | None = None, images: bool = False
    ) -> dict[str, Spec]:
        """One rank's specs, in the order of a forward pass, under names such as "3.attn".

        With `images`, the layers in which an image's tokens see each other are bidirectional.
        """
        types = self.layer_types
        own_fields = self._per_layer_fields(len(types))
        specs: dict[str, Spec] = {}
        for index, layer_type in enumerate(types):
            layer = LayerConfig(
                fields=own_fields.get(index, self.fields),
                index=index,
                type=layer_type,
                ranks=ranks,
                cache_dtype=cache_dtype,
                images=images,
            )
            found: dict[str, Spec] = {}
            if self.family.state and layer_type in ("state", "both"):
                found |= self.family.state(layer)
            if layer_type not in ("state", "none"):
                found |= self.family.attention(layer)
            specs |= {f"{index}.{suffix}": spec for suffix, spec in found.items()}
        if not specs:
            raise HalError("no layer of this model has a cache")
        return specs

    def shared(self) -> dict[str, str]:
        """From each of the last layers to the latest layer of its type that has a cache."""
        key = "num_kv_shared_layers"
        if not (self.family.shares_caches and self.fields.given(key)):
            return {}
        types = self.layer_types
        first = len(types) - self.fields.size(key, least=0, most=len(types) - 1)
        owners = {layer_type: index for index, layer_type in enumerate(types[:first])}
        if set(types) != set(owners):
            self.fields.refuse(key, "small enough to leave a cache of each kind")
        return {f"{i}.attn": f"{owners[types[i]]}.attn" for i in range(first, len(types))}

    def _per_layer_fields(self, layers: int) -> dict[int, Fields]:
        """transformers saves what differs between layers under their numbers."""
        if not self.fields.given("per_layer_config"):
            return {}
        table, found = self.fields.inner("per_layer_config"), {}
        for key in table.values:
            text = str(key)
            if not (text.isdecimal() and len(text) < 9 and int(text) < layers):
                raise HalError(f"per_layer_config names layer {shown(key)}, and there are {layers}")
            found[int(text)] = self.fields.over(table.inner(key).values)
        return found
