"""Which stand-ins each family of sparse models has, and the inputs that they cannot serve."""

from collections.abc import Mapping
from typing import Any

import torch

import hal
from hal.engines.transformers.deepseek_sparse import (
    CompressedAttention,
    GlmIndexedLatent,
    IndexedLatent,
)
from hal.engines.transformers.options import unsupported
from hal.engines.transformers.padded import Packed
from hal.engines.transformers.qwen4 import DilatedConv, GroupIndexedAttention, NgramEmbedding
from hal.engines.transformers.sparse_layer import SparseLayer

_QWEN4 = (GroupIndexedAttention, NgramEmbedding, DilatedConv)
_KINDS: dict[str, tuple[type[SparseLayer], ...]] = {
    "deepseek_v32": (IndexedLatent,),
    "deepseek_v4": (CompressedAttention,),
    "glm_moe_dsa": (GlmIndexedLatent,),
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "qwen4_text": _QWEN4,
}


def find_sparse_layers(model: Any, specs: Mapping[str, hal.Spec]) -> list[SparseLayer]:
    """Pair each layer of a sparse model with the modules that need a stand-in."""
    found = []
    for kind in _KINDS.get(model.config.get_text_config().model_type, ()):
        decoder = model.get_decoder()
        for index, block in enumerate(decoder.layers):
            own = _specs_of(index, specs)
            if kind.suffix not in own:
                continue
            modules = [m for m in block.modules() if all(hasattr(m, x) for x in kind.attributes)]
            if len(modules) != 1:
                raise unsupported(
                    model.config, f"layer {index} is built in a way that the engine does not know"
                )
            found.append(
                kind(module=modules[0], decoder=decoder, index=index, specs=own, dtype=model.dtype)
            )
    return found


def check_positions(specs: Mapping[str, hal.Spec], prompts: Packed) -> None:
    """The stand-ins learn from `position_ids` where a token lies in its group."""
    if not any(isinstance(spec, hal.Compressor) for spec in specs.values()):
        return
    counted = torch.cat([torch.arange(length) for length in prompts.lengths])
    if (prompts.positions.cpu() != counted).any():
        what = "images" if prompts.images or prompts.image_tokens else "these position_ids"
        raise hal.HalError(
            f"hal cannot generate from {what} with a model that pools its keys: it needs "
            "positions that count each prompt's tokens from 0"
        )


def _specs_of(index: int, specs: Mapping[str, hal.Spec]) -> dict[str, hal.Spec]:
    prefix = f"{index}."
    return {name.removeprefix(prefix): x for name, x in specs.items() if name.startswith(prefix)}
