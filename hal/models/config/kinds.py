"""Which kind each layer is, in each of the ways that files say so."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from hal.errors import HalError
from hal.models.config.fields import Fields

MOST_LAYERS = 1024

Kind: TypeAlias = Literal["full", "sliding", "state", "both", "none"]
Rule: TypeAlias = Callable[[Fields], list[Kind]]

# Only the family tells which recurrence "linear_attention" means.
_WORDS: dict[Any, Kind] = {
    "full_attention": "full",
    "attention": "full",
    "indexed_attention": "full",
    "deepseek_sparse_attention": "full",
    "sliding_attention": "sliding",
    "linear_attention": "state",
    "mamba": "state",
    "hybrid": "both",
    "mlp": "none",
    "moe": "none",
}
_LETTERS: dict[Any, Kind] = {"M": "state", "*": "full", "-": "none", "E": "none"}
_DIGITS: dict[Any, Kind] = {0: "state", 1: "full"}


def read_kinds(fields: Fields, allowed: tuple[Kind, ...], rule: Rule) -> list[Kind]:
    """A list of the layers' types if there is one, as transformers saves it, else the rule's."""
    if key := fields.given("layer_types", "layers_block_type"):
        return spelt_out(fields, key, {w: kind for w, kind in _WORDS.items() if kind in allowed})
    return rule(fields)


def count(fields: Fields) -> int:
    return fields.size("num_hidden_layers", most=MOST_LAYERS)


def spelt_out(fields: Fields, key: str, words: Mapping[Any, Kind]) -> list[Kind]:
    entries = fields.text(key) if words is _LETTERS else fields.entries(key)
    where = f"{fields.prefix}{key} has"
    if not 1 <= len(entries) <= MOST_LAYERS:
        raise HalError(f"{where} {len(entries)} layers, and must have 1 to {MOST_LAYERS}")
    if fields.given("num_hidden_layers") and count(fields) != len(entries):
        raise HalError(f"{where} {len(entries)} layers, and num_hidden_layers is {count(fields)}")
    for entry in entries:
        if type(entry) not in (str, int, float) or entry not in words:
            raise HalError(f"{where} {entry!r:.80}, and this family has only {list(words)}")
    return [words[entry] for entry in entries]


def listed(fields: Fields) -> list[Kind]:
    """For families whose files have no other way."""
    raise HalError(f"the configuration lacks {fields.prefix}layer_types")


def all_of(kind: Kind) -> Rule:
    return lambda fields: [kind] * count(fields)


def every_nth(other: Kind, *keys: str) -> Rule:
    return lambda fields: _periodic(fields, other, fields.size(fields.need(*keys, "layer_types")))


def alternating(fields: Fields) -> list[Kind]:
    return _periodic(fields, "sliding", 2)


def mistral(fields: Fields) -> list[Kind]:
    return all_of("sliding" if fields.nullable_size("sliding_window") else "full")(fields)


def qwen3(fields: Fields) -> list[Kind]:
    full = count(fields)
    if fields.flag("use_sliding_window") and fields.nullable_size("sliding_window"):
        full = fields.size("max_window_layers", least=0)
    return ["full" if index < full else "sliding" for index in range(count(fields))]


def nemotron(fields: Fields) -> list[Kind]:
    return spelt_out(fields, fields.need("hybrid_override_pattern", "layers_block_type"), _LETTERS)


def minimax(fields: Fields) -> list[Kind]:
    return spelt_out(fields, fields.need("attn_type_list", "layer_types"), _DIGITS)


def bamba(fields: Fields) -> list[Kind]:
    key, layers = "attn_layer_indices", range(count(fields))
    full = set() if key in fields and not fields.given(key) else _indices(fields, key, layers)
    return ["full" if index in full else "state" for index in layers]


def kimi(fields: Fields) -> list[Kind]:
    inner = fields.inner("linear_attn_config", "layer_types")
    layers = range(1, count(fields) + 1)
    full, state = (_indices(inner, key, layers) for key in ("full_attn_layers", "kda_layers"))
    for index in layers:
        if (index in full) == (index in state):
            raise HalError(
                f"layer {index} must be in exactly one of {inner.prefix}full_attn_layers and "
                "kda_layers, which count from 1"
            )
    return ["full" if index in full else "state" for index in layers]


def _periodic(fields: Fields, other: Kind, period: int) -> list[Kind]:
    return [other if (index + 1) % period else "full" for index in range(count(fields))]


def _indices(fields: Fields, key: str, layers: range) -> set[int]:
    entries = fields.entries(key)
    if len(entries) > MOST_LAYERS or any(isinstance(x, bool) or x not in layers for x in entries):
        fields.refuse(key, f"a list of layers from {layers[0]} to {layers[-1]}")
    return set(entries)
