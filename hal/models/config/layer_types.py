"""The type of each layer, in each of the ways that files state it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from hal.errors import HalError
from hal.models.config.fields import Fields, shown

MOST_LAYERS = 1024

LayerType: TypeAlias = Literal[
    "full", "sliding", "chunked", "compressed", "compressed_sparse", "state", "both", "none"
]
Rule: TypeAlias = Callable[[Fields], list[LayerType]]

# Only the family tells which recurrence "linear_attention" means.
_WORDS: dict[Any, LayerType] = {
    "full_attention": "full",
    "attention": "full",
    "indexed_attention": "full",
    "deepseek_sparse_attention": "full",
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
    "heavily_compressed_attention": "compressed",
    "compressed_sparse_attention": "compressed_sparse",
    "linear_attention": "state",
    "mamba": "state",
    "conv": "state",
    "hybrid": "both",
    "mlp": "none",
    "moe": "none",
}


def read_layer_types(fields: Fields, *, listed: Sequence[LayerType], rule: Rule) -> list[LayerType]:
    """The file's own list if it has one, as transformers saves it, and otherwise the rule's."""
    key = fields.given("layer_types", "layers_block_type")
    if key and listed:
        words = {word: meaning for word, meaning in _WORDS.items() if meaning in listed}
        return translate(fields, key, words)
    return rule(fields)


def translate(
    fields: Fields, key: str, words: Mapping[Any, LayerType], *, letters: bool = False
) -> list[LayerType]:
    """Read a list with an entry for each layer, or a string with a letter for each."""
    entries = fields.text(key) if letters else fields.entries(key)
    where = f"{fields.prefix}{key} has"
    if not 1 <= len(entries) <= MOST_LAYERS:
        raise HalError(f"{where} {len(entries)} layers, and must have 1 to {MOST_LAYERS}")
    if fields.given("num_hidden_layers") and _count(fields) != len(entries):
        raise HalError(f"{where} {len(entries)} layers, and num_hidden_layers is {_count(fields)}")
    for entry in entries:
        if type(entry) not in (str, int, float) or entry not in words:
            raise HalError(f"{where} {shown(entry)}, and this family has only {list(words)}")
    return [words[entry] for entry in entries]


def no_rule(fields: Fields) -> list[LayerType]:
    """For families whose files always list their layers."""
    raise HalError(f"the configuration lacks {fields.prefix}layer_types")


def all_full(fields: Fields) -> list[LayerType]:
    return _all(fields, "full")


def all_state(fields: Fields) -> list[LayerType]:
    return _all(fields, "state")


def all_both(fields: Fields) -> list[LayerType]:
    return _all(fields, "both")


def one_window(fields: Fields) -> list[LayerType]:
    return _all(fields, "sliding" if fields.given("sliding_window") else "full")


def mistral(fields: Fields) -> list[LayerType]:
    """Mistral's code has a window by default, so the file must state one or null."""
    return _all(fields, "sliding" if fields.nullable_size("sliding_window") else "full")


def gemma2(fields: Fields) -> list[LayerType]:
    return _every_nth_is_full(fields, 2, others="sliding")


def gemma3(fields: Fields) -> list[LayerType]:
    period = fields.size("sliding_window_pattern", "_sliding_window_pattern", "layer_types")
    return _every_nth_is_full(fields, period, others="sliding")


def qwen(fields: Fields) -> list[LayerType]:
    if not _uses_window(fields):
        return all_full(fields)
    first = fields.size("max_window_layers", least=0)
    return ["sliding" if index >= first else "full" for index in range(_count(fields))]


def qwen2_moe(fields: Fields) -> list[LayerType]:
    if not _uses_window(fields):
        return all_full(fields)
    windowed = range(0, fields.size("max_window_layers", least=0), 2)
    return ["sliding" if index in windowed else "full" for index in range(_count(fields))]


def qwen3_moe(fields: Fields) -> list[LayerType]:
    return _all(fields, "sliding" if _uses_window(fields) else "full")


def qwen_delta(fields: Fields) -> list[LayerType]:
    period = fields.size("full_attention_interval", "layer_types")
    return _every_nth_is_full(fields, period, others="state")


def smollm3(fields: Fields) -> list[LayerType]:
    return no_rule(fields) if _uses_window(fields) else all_full(fields)


def llama4(fields: Fields) -> list[LayerType]:
    """The layers with rotary embedding attend in chunks. By default every fourth has none."""
    if not fields.nullable_size("attention_chunk_size"):
        return all_full(fields)
    if fields.values.get("no_rope_layers"):  # which, despite its name, has 1 for rotary
        return translate(fields, "no_rope_layers", {0: "full", 1: "chunked"})
    key = fields.given("no_rope_layer_interval")
    return _every_nth_is_full(fields, fields.size(key) if key else 4, others="chunked")


def mimo(fields: Fields) -> list[LayerType]:
    key = fields.need("hybrid_layer_pattern", "layer_types")
    return translate(fields, key, {0: "full", 1: "sliding"})


def deepseek_v4(fields: Fields) -> list[LayerType]:
    """The list goes on into the layers of multi-token prediction."""
    key = fields.need("compress_ratios", "layer_types")
    own = fields.over({key: fields.entries(key)[: _count(fields)]})
    return translate(own, key, {0: "sliding", 4: "compressed_sparse", 128: "compressed"})


def ling(fields: Fields) -> list[LayerType]:
    period = fields.size("layer_group_size", "layer_types")
    return _every_nth_is_full(fields, period, others="state")


def nemotron(fields: Fields) -> list[LayerType]:
    key = fields.need("hybrid_override_pattern", "layers_block_type")
    words: dict[str, LayerType] = {"M": "state", "*": "full", "-": "none", "E": "none"}
    return translate(fields, key, words, letters=True)


def minimax(fields: Fields) -> list[LayerType]:
    return translate(fields, fields.need("attn_type_list", "layer_types"), {0: "state", 1: "full"})


def bamba(fields: Fields) -> list[LayerType]:
    key = "attn_layer_indices"
    if key in fields and not fields.given(key):
        return all_state(fields)
    return _full_at(fields, key)


def lfm2(fields: Fields) -> list[LayerType]:
    return _full_at(fields, fields.need("full_attn_idxs", "layer_types"))


def kimi(fields: Fields) -> list[LayerType]:
    inner = fields.inner("linear_attn_config", "layer_types")
    layers = range(1, _count(fields) + 1)
    full = _indices(inner, "full_attn_layers", layers)
    state = _indices(inner, "kda_layers", layers)
    for index in layers:
        if (index in full) == (index in state):
            raise HalError(
                f"layer {index} must be in exactly one of {inner.prefix}full_attn_layers and "
                "kda_layers, which count from 1"
            )
    return ["full" if index in full else "state" for index in layers]


def _count(fields: Fields) -> int:
    return fields.size("num_hidden_layers", most=MOST_LAYERS)


def _all(fields: Fields, layer_type: LayerType) -> list[LayerType]:
    return [layer_type] * _count(fields)


def _uses_window(fields: Fields) -> bool:
    return fields.flag("use_sliding_window") and bool(fields.nullable_size("sliding_window"))


def _every_nth_is_full(fields: Fields, period: int, *, others: LayerType) -> list[LayerType]:
    return [others if (index + 1) % period else "full" for index in range(_count(fields))]


def _full_at(fields: Fields, key: str) -> list[LayerType]:
    layers = range(_count(fields))
    full = _indices(fields, key, layers)
    return ["full" if index in full else "state" for index in layers]


def _indices(fields: Fields, key: str, layers: range) -> set[int]:
    entries = fields.entries(key)
    if len(entries) > MOST_LAYERS or any(isinstance(x, bool) or x not in layers for x in entries):
        fields.refuse(key, f"a list of layers from {layers[0]} to {layers[-1]}")
    return set(entries)
