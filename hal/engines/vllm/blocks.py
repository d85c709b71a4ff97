"""The size of a hybrid's blocks, and prefix hits inside them.

All of a model's layers take blocks from one pool, so a page of keys must be as large as a slot:
many hundreds of tokens. By default vLLM cuts a prefix hit down to whole blocks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.distributed import get_pp_group
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.kv_cache_interface import MambaSpec

from hal.engines.vllm.layers import served_layers
from hal.engines.vllm.overrides import extends_vllm, replace_attribute
from hal.engines.vllm.state import StateLayer

# Tokens. A prompt longer than this leaves a state in the cache, which takes the memory of thousands
# of tokens' keys, so a finer unit would spend more than it saves.
MATCH_UNIT = 128


def fit_slots_in_blocks(config: Any) -> None:
    """Grow a page until it holds a slot."""
    cache = config.cache_config
    slot = token = 0  # bytes
    for layer in served_layers(config).values():
        if isinstance(layer, StateLayer):
            slot = max(slot, layer.slot_bytes)
        else:
            spec = layer.get_kv_cache_config(config).spec
            token = max(token, spec.page_size_bytes // spec.block_size)
    if (stages := get_pp_group()).world_size > 1:
        sizes = torch.tensor([slot, token])
        torch.distributed.all_reduce(sizes, torch.distributed.ReduceOp.MAX, stages.cpu_group)
        slot, token = sizes.tolist()
    if not (slot and token):
        return
    least, multiple = math.ceil(slot / token), cache.block_size
    if cache.enable_prefix_caching:
        unit = MATCH_UNIT if least > MATCH_UNIT else 1
        multiple = math.lcm(multiple, cache.prefix_match_unit or unit)
    size = math.ceil(least / multiple) * multiple
    replace_attribute(cache, "block_size", size)
    replace_attribute(cache, "mamba_page_size_padded", size * token)
    if cache.enable_prefix_caching:
        replace_attribute(cache, "mamba_block_size", size)


def whole_pages(caches: Sequence[Tensor]) -> list[Tensor]:
    """Views of the layers' caches that vLLM can copy a block of in a few long runs.

    A hit inside a block copies the block. With axes that are not in memory's order, vLLM launches
    a grid for each token of each head, and takes 10 ms a block. Layers of different groups share
    memory, of which a page of keys spans all and a slot only a part.
    """
    views: dict[object, Tensor] = {}
    for cache in sorted(caches, key=lambda cache: cache[0].nbytes):
        view = cache.permute(0, *sorted(range(1, cache.dim()), key=cache.stride, reverse=True))
        place = view.data_ptr(), view.stride(0) * view.element_size()
        views[place if view[0].is_contiguous() else id(cache)] = view
    return list(views.values())


@extends_vllm
class CacheConfigBuilder(DefaultKVCacheConfigBuilder):
    @override
    def get_kv_cache_groups(self, vllm_config: Any, layer_configs: dict[str, Any]) -> list[Any]:
        """vLLM's own groups. Only here, in the scheduler's process, are all of them known."""
        groups: list[Any] = super().get_kv_cache_groups(vllm_config, layer_configs)
        cache = vllm_config.cache_config
        if cache.enable_prefix_caching and cache.prefix_match_unit is None and _can_match(groups):
            replace_attribute(cache, "prefix_match_unit", MATCH_UNIT)
            replace_attribute(cache, "enable_mamba_shared_prefix_checkpoint", True)
        return groups


def _can_match(groups: list[Any]) -> bool:
    """Whether this is a hybrid with large blocks, in all of which vLLM can match a part."""
    specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
    hybrid = {isinstance(spec, MambaSpec) for spec in specs} == {True, False}
    return hybrid and all(
        group.manager_cls.supports_fine_grained_hash_lookup
        and group.block_size > MATCH_UNIT
        and group.block_size % MATCH_UNIT == 0
        for group in groups
    )
