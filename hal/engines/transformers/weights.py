"""Check that a checkpoint's tensors are the model's: none quantised, left over or absent.

The tensors decide, and not the files beside them, since each quantiser states its work elsewhere.
"""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from hal import HalError

FindFile = Callable[[str], str | None]

# In the order in which transformers looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PLAIN_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_MOST_NAMED = 4

# Neither these nor the layers of multi-token prediction have a say in a text's next token.
TOWERS = (
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "mm_projector",
    "multi_modal_projector",
    "vision_model",
    "vision_tower",
    "visual",
)
_LEFT_OUT = re.compile(rf"(^|\.)({'|'.join(TOWERS)}|mtp)\.")
# Tables that the model computes from its configuration, which some checkpoints store too.
_COMPUTED = re.compile(
    r"(^|\.)(rotary_emb\.inv_freq|position_ids|slope_rate|(query|key|diagonal)_decay"
    r"|(attn|attention)\.(bias|masked_bias|causal_mask))$"  # the masks of GPT-2 and its kin
)
# Integers that are no weights: DeepSeek-V4's expert for each token, and Qwen4's hashes of n-grams.
_INTEGER_TABLES = re.compile(r"\.(tid2eid|layer_multipliers|ngram_heads_(vocab_sizes|offsets))$")


def check_stored(name: str, config: Any, find: FindFile) -> None:
    """Refuse adapters and quantised tensors. It reads only the files' headers."""
    from transformers.modeling_utils import load_state_dict

    for file in _ADAPTER_FILES:
        if find(file):
            raise HalError(
                f"{name!r} holds an adapter, {file}, which the engine does not apply; "
                "merge it into the weights"
            )
    dtypes = {
        key: tensor.dtype
        for file in _weight_files(config, find)
        for key, tensor in load_state_dict(file, map_location="meta").items()
        if _matters(key, config) and not _INTEGER_TABLES.search(key)
    }
    quantised = [f"{key} ({dtype})" for key, dtype in dtypes.items() if dtype not in _PLAIN_DTYPES]
    if quantised:
        scales = [key for key in dtypes if "scale" in key]
        unapplied = f", and would not apply the scales {_some(scales)}" if scales else ""
        raise HalError(
            f"{name!r} has quantised tensors: {_some(quantised)}. The engine reads plain "
            f"weights{unapplied}; use a float32, bfloat16 or float16 checkpoint"
        )


def check_loaded(name: str, config: Any, report: dict[str, Any]) -> None:
    """Refuse what transformers only logs: tensors that it made up, and those that it dropped."""
    if missing := sorted(key for key in report["missing_keys"] if _matters(key, config)):
        raise HalError(
            f"{name!r} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    if unused := [key for key in report["unexpected_keys"] if _matters(key, config)]:
        raise HalError(
            f"{name!r} has tensors that the model in its config.json does not take: "
            f"{_some(unused)}. Without them it would be another model; correct config.json, "
            "or remove them if they have no effect"
        )


def _weight_files(config: Any, find: FindFile) -> list[str]:
    stated = getattr(config, "transformers_weights", None)
    for file in [stated] if stated else _WEIGHT_FILES:
        if path := find(file):
            if not file.endswith(".index.json"):
                return [path]
            shards = set(json.loads(Path(path).read_bytes())["weight_map"].values())
            paths = {shard: find(shard) for shard in shards}
            if absent := [shard for shard, found in paths.items() if found is None]:
                raise FileNotFoundError(f"{file} lists files that are absent: {_some(absent)}")
            return [found for found in paths.values() if found is not None]
    raise FileNotFoundError(f"there is no {stated or ' or '.join(_WEIGHT_FILES)}")


def _matters(key: str, config: Any) -> bool:
    """Whether the checkpoint's next token depends on this stored tensor."""
    if _LEFT_OUT.search(key) or _COMPUTED.search(key):
        return False
    # DeepSeek's and Kimi's prediction layers are numbered on from the model's own.
    text = config.get_text_config()
    predicting = getattr(text, "num_nextn_predict_layers", None) or 0
    layer = re.search(r"(?:^|\.)layers\.(\d+)\.", key)
    return not (layer and 0 <= int(layer[1]) - text.num_hidden_layers < predicting)


def _some(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:_MOST_NAMED])
    more = len(names) - _MOST_NAMED
    return f"{listed} and {more} more" if more > 0 else listed
